"""Sites: what `farcall.toml` gives to an executor, and what is said of a file that is wrong."""

import os
import re
import sys
import tomllib

import pytest

import farcall
from farcall.backends.sites.files import as_toml, users_file
from farcall.backends.sites.site import find_site

from support.commands import farcall as command
from support.processes import ROOT, run_python, write_script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="moves the user's folder by XDG_CONFIG_HOME")

CLEAN = (
    '[physics]\nbackend = "slurm"\naccount = "ph123"\ntime = "4:00:00"\nsetup = ["module load gcc"]\nworkers = 200\n'
)
SHOW = "import farcall, os; print(farcall.Executor().submit(os.getenv, 'WHERE').result())"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    (tmp_path / "project" / "deep").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def write(text, folder="."):
    os.makedirs(folder, exist_ok=True)
    with open(path := os.path.abspath(f"{folder}/farcall.toml"), "wb") as file:
        file.write(text if isinstance(text, bytes) else text.encode())
    os.chmod(path, 0o644)
    return path


def settings_of(monkeypatch, *args, **keywords):
    """What an executor would open its run with."""

    class Opened(Exception):
        pass

    def refuse(settings):
        raise Opened(settings)

    monkeypatch.setattr(farcall.Executor, "_run_class", staticmethod(refuse))
    with pytest.raises(Opened) as opened:
        farcall.Executor(*args, **keywords)
    return opened.value.args[0]


def test_a_site_gives_the_keywords_that_the_script_leaves_out():
    write('[home]\nworkers = 1\nresources = { gpu = 3 }\nfiles = "a"\nenv = { A = "site", B = "site" }')
    write_script(".", "1", "a"), write_script(".", "2", "b")

    def look():
        return os.environ["A"], os.environ["B"], *(farcall.locate(name).read_text() for name in "ab")

    with farcall.Executor("home", env={"B": "script"}, files=["b"]) as ex:
        assert ex.options(resources={"GPU": 3}).submit(look).result() == ("site", "script", "1", "2")
        assert ex._max_workers == 1


def test_keywords_and_the_journals_variable_win(monkeypatch):
    write(CLEAN + 'journal = "site.farcall"\nreconnect_timeout = "1m"\npackages = "Match"')
    settings = settings_of(monkeypatch, "physics", max_workers=3, account="mine", time=None)
    assert (settings.target, settings.workers, settings.journal) == ("slurm", 3, "site.farcall")
    assert settings.backend_options == {"account": "mine", "time": "4:00:00", "setup": ["module load gcc"]}
    assert (settings.reconnect_timeout, settings.packages) == (60, "match")
    monkeypatch.setenv("FARCALL_JOURNAL", "other.farcall")
    settings = settings_of(monkeypatch, "physics", reconnect_timeout=300)
    assert (settings.journal, settings.reconnect_timeout) == ("other.farcall", 300)


def test_each_site_in_a_list_keeps_its_own_options():
    write("[one]\nworkers = 1\nresources = { ssd = 1 }\n[two]\nworkers = 2\nresources = { memory = '1 GB' }")
    with farcall.Executor(["one", "two"]) as ex:
        one, two = ex._run.engine.workers
    assert (one.slots, one.resources["ssd"], two.slots, two.resources["memory"]) == (1, 1, 2, 1e9)
    assert "ssd" not in two.resources


def test_a_site_may_be_a_list_and_two_may_not_disagree(monkeypatch):
    write('[both]\nbackend = ["local", "slurm"]\naccount = "x"\nprogress = true\n[quiet]\nprogress = false')
    settings = settings_of(monkeypatch, "both")
    assert (settings.target, settings.member_options) == (["local", "slurm"], [{}, {"account": "x"}])
    with pytest.raises(farcall.BackendError, match=r"\[quiet\] and .*\[both\] differ in progress"):
        farcall.Executor(["both", "quiet"])


def test_the_nearest_file_that_has_the_name_wins(project, monkeypatch):
    write("[a]\nworkers = 1\n[b]\nworkers = 1\n[c]\nworkers = 1\nprogress = true", users_file().parent)
    write("[b]\nworkers = 2\n[c]\nworkers = 2")
    write("[c]\nworkers = 3", "scripts")
    monkeypatch.chdir("deep")
    found = [find_site(name, "../scripts/job.py").options for name in "abc"]
    assert found == [{"workers": 1}, {"workers": 2}, {"workers": 3}]
    assert users_file() == project.parent / "config" / "farcall" / "farcall.toml"


@pytest.mark.slow
def test_the_name_works_in_the_variable_the_commands_and_joblib(project):
    write('[home]\nworkers = 1\njournal = "home.farcall"\nenv = { WHERE = "at home" }')
    write_script(project, SHOW, "job.py")
    by_joblib = """
        import os, joblib, farcall.integrations.joblib
        print(*joblib.Parallel(2, backend="farcall")([joblib.delayed(os.getenv)("WHERE")]))
    """
    said = command("doctor", "Home", cwd=project).stdout
    assert f"site home, from {project}/farcall.toml" in said and "1 slot" in said and "at home" not in said
    assert not (project / "home.farcall").exists()
    for script in "job.py", write_script(project, by_joblib, "loop.py"):
        assert run_python(script, cwd=project, env={"FARCALL_BACKEND": "home"}).stdout == "at home\n"
    assert command("run", "--backend=home", "project/job.py", cwd=project.parent).stdout == "at home\n"
    assert command("run", "--detach", "--backend=home", "job.py", cwd=project).stdout == f"{project}/home.farcall\n"
    assert "at home" in command("logs", "--follow", "home.farcall", cwd=project).stdout


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN.replace("physics", "Physics").replace("backend", "BACKEND").replace("slurm", "SLURM"),
        CLEAN.replace('["module load gcc"]', '"module load gcc"').replace('"slurm"', '["slurm"]'),
        CLEAN.replace("workers", "Max-Workers").replace("ph123", " ph123 "),
        b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode(),
    ],
)
def test_a_file_as_people_type_it_means_the_same(typed):
    write(CLEAN)
    clean = find_site("physics", None)
    write(typed)
    assert find_site("PHYSICS", None) == clean


@pytest.mark.parametrize("typed", ['"4h"', '"4H"', '"4:00:00"', "04:00:00", '"240 min"'])
def test_times_mean_the_same_however_they_are_written(typed, monkeypatch):
    write(f"[home]\nreconnect_timeout = {typed}")
    assert settings_of(monkeypatch, "home").reconnect_timeout == 4 * 3600


def test_paths_may_use_the_machines_variables(monkeypatch):
    write('[physics]\nbackend = "slurm"\nshared_folder = "$SCRATCH/${USER}"\nsetup = "echo $SCRATCH"')
    monkeypatch.setenv("USER", "me")
    monkeypatch.delenv("SCRATCH", raising=False)
    with pytest.raises(farcall.BackendError, match=r"shared_folder uses \$SCRATCH, which is not set"):
        farcall.Executor("physics")
    monkeypatch.setenv("SCRATCH", "/scratch")
    options = settings_of(monkeypatch, "physics").backend_options
    assert options == {"shared_folder": "/scratch/me", "setup": ["echo $SCRATCH"]}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CLEAN.replace("account", "acount"), "no key 'acount'. Did you mean 'account'?"),
        (CLEAN.replace("backend", "bakend"), "no key 'bakend'. Did you mean 'backend'?"),
        (CLEAN.replace('backend = "slurm"', ""), "It names no back end"),
        (CLEAN.replace("slurm", "slrum"), "no back end called 'slrum'. Did you mean 'slurm'?"),
        (CLEAN.replace("200", '"200"'), "workers must be a whole number of 1 or more, without quotes, not text"),
        (CLEAN.replace("200", "true"), "workers must be a whole number"),
        (CLEAN.replace('"ph123"', "123"), "account must be text in quotes, not 123"),
        (CLEAN.replace('"4:00:00"', "240"), "time must be a time with its unit"),
        (CLEAN.replace('"4:00:00"', "4h"), 'Write time = "..."'),
        (CLEAN.replace('"ph123"', "\u201cph123\u201d"), "straight quotes"),
        (CLEAN + "Workers = 3", "Workers is given twice"),
        (CLEAN + "[Physics]", "twice, in different letter case"),
        (CLEAN + "env = { N = 4 }", "env must be a table of text"),
        (CLEAN.replace("[physics]", ""), "backend is in no site"),
        (CLEAN.replace("physics", "phisics"), "no such site. Did you mean 'phisics'?"),
        (CLEAN.encode("utf-16"), "save it as UTF-8"),
        ("[physics]\nresources = { GPU = -1 }", "the amount of GPU"),
    ],
)
def test_a_mistake_is_named_with_its_file(text, words):
    path = write(text)
    with pytest.raises(farcall.FarcallError) as error:
        farcall.Executor("physics")
    assert path in str(error.value) and words in str(error.value)


def test_a_value_that_its_keyword_refuses_is_traced_to_the_file():
    path = write(CLEAN.replace("4:00:00", "soon"))
    with pytest.raises(ValueError, match=re.escape(f"{path}, [physics]: cannot read time='soon'")):
        farcall.Executor("physics")


def test_a_site_with_a_back_ends_name_is_not_silently_ignored(monkeypatch):
    write("no TOML")
    assert settings_of(monkeypatch, "slurm").target == "slurm"
    write(CLEAN.replace("physics", "slurm"))
    with pytest.raises(farcall.BackendError, match=r"\[slurm\] is the name of a back end"):
        farcall.Executor("slurm")


@pytest.mark.parametrize("how", ["anyone", *(pytest.param(how, marks=pytest.mark.root) for how in ("group", "owner"))])
def test_a_file_that_another_user_can_write_is_refused(how):
    path = write("[home]")
    os.chmod(path, {"anyone": 0o646, "group": 0o664, "owner": 0o644}[how])
    if how != "anyone":
        os.chown(path, 54321 if how == "owner" else -1, 54321)
    with pytest.raises(farcall.BackendError, match=f"another user can write {re.escape(path)}"):
        farcall.Executor("home")
    if how != "owner":
        os.chmod(path, os.stat(path).st_mode & ~0o022)
        assert find_site("home", None)


def test_what_is_sent_to_a_host_reads_back_the_same():
    tables = {"a.b": {"setup": ['"\\\n\t\x7f\x01 \U0001f600$'], "env": {"A B": ""}, "n": 1, "f": 1e-9, "on": True}}
    assert tomllib.loads(as_toml(tables)) == tables


def test_the_manuals_file_is_valid():
    for text in re.findall(r"```toml\n(.*?)```", (ROOT / "docs" / "sites.md").read_text(), re.DOTALL):
        write(text)
        assert all(find_site(name, None).backends for name in tomllib.loads(text))
    assert text
