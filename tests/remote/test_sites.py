"""A site of `farcall.toml` on a real sshd and a real SLURM: `--on`, addresses and `doctor`."""

import shutil

import pytest

from support import slurm, sshd
from support.commands import farcall, status_of
from support.processes import write_script

pytestmark = [*sshd.MARKS, slurm.MARKS[-1]]

SITES = """
    [physics]
    host = "site"
    backend = "slurm"
    time = "0:05:00"
    shared_folder = "$HOME/jobs"
    setup = "export WHERE='in a job'"

    [login]
    host = "site"
    workers = 1

    [lab]
    backend = "local"
    env = { TOKEN = "not for the host" }
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    with sshd.site(tmp_path_factory, "with_slurm.py") as home:
        yield home


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    write_script(tmp_path, SITES, "config/farcall/farcall.toml").chmod(0o644)
    source = "import farcall, os; print(farcall.Executor().submit(os.getenv, 'WHERE').result())"
    return write_script(tmp_path, source, "project/job.py").parent


def test_a_plain_script_runs_at_home_and_on_a_site_that_only_the_client_knows(project, home):
    assert farcall("run", "job.py", cwd=project).stdout == "None\n"
    assert farcall("run", "--on", "Physics", "--journal", "j.farcall", "job.py", cwd=project).stdout == "in a job\n"
    assert status_of("physics:j.farcall")["backend"] == "slurm"
    assert (home / "jobs").is_dir()
    assert "not for the host" not in (sshd.mirror_of(project, home) / "farcall.toml").read_text()


def test_doctor_goes_to_the_host_when_the_scheduler_is_not_here(project, home, tmp_path):
    (programs := tmp_path / "programs").mkdir()
    for name in "ssh", "sh":
        (programs / name).symlink_to(shutil.which(name))
    said = farcall("doctor", "physics", cwd=project, env={"PATH": str(programs)}).stdout
    assert "checked on site" in said and "a task ran in" in said and "job " in said
    assert not list((home / "farcall-runs").glob("doctor-*"))
