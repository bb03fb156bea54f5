"""`farcall run --on` and `HOST:JOURNAL`, through a real sshd, on a host with nothing but Python."""

import os
import shutil
import signal
import sys

import pytest

from farcall import read_journal

from support import packages, sshd
from support.commands import GATED_JOB, farcall, read_until, start_farcall, status_of
from support.processes import write_script
from support.terminals import Terminal

pytestmark = sshd.MARKS

AWKWARD = ["two words", "it's", '"q"', "$HOME", "", "--on", "a\nb", "`x`;*!", "\\"]


def at_login(home, **variables):
    (home / ".profile").write_text("".join(f"export {name}='{value}'\n" for name, value in variables.items()))


def test_code_files_arguments_output_and_status_arrive_and_then_only_what_changed(tmp_path, home):
    folder = tmp_path / "it's a $dir"
    source = """
        import sys, lab.model, shared
        print(sys.argv, lab.model.value(), shared.NAME, open("../in put/$a").read(), open(".env").read())
        print("to stderr", file=sys.stderr)
        sys.exit(5)
    """
    files = {
        "code/my job.py": source,
        "code/unused.py": "",
        "code/lab/__init__.py": "",
        "code/lab/model.py": "def value():\n  try: from .old import n\n  except ImportError: n = 0\n  return n + 10",
        "code/lab/old.py": "n = 1",
        "code/lab/api_token.txt": "secret",
        "code/lab/.netrc": "secret",
        "../library/shared.py": "NAME = 'shared'",
        "../in put/$a": "data",
        "../in put/id_rsa": "secret",
        "../in put/.hidden": "secret",
        ".env": "listed",
    }
    for name, text in files.items():
        write_script(folder, text, name)

    def run(value):
        words = "run", "--on", "site", "--file", "../in put", "--file=.env", "code/my job.py", *AWKWARD
        before = sshd.logins(home)
        done = farcall(*words, cwd=folder, status=5, env={"PYTHONPATH": str(tmp_path / "library")})
        assert done.stdout == f"{['code/my job.py', *AWKWARD]} {value} shared data listed\n"
        assert done.stderr.endswith("to stderr\n") and sshd.logins(home) == before + 1
        return done.stderr

    assert "Sending 7 files" in (said := run(11)) and "api_token.txt, which may be a secret" in said
    sent = [path for path in sshd.mirror_of(tmp_path, home).rglob("*") if path.is_file()]
    assert not [path for path in sent if path.read_bytes() == b"secret" or path.name == "unused.py"]
    (folder / "code/lab/old.py").unlink()
    write_script(folder, files["code/lab/model.py"].replace("10", "20"), "code/lab/model.py")
    assert "Sending 1 file " in (said := run(20)) and "Copying" not in said and "Building" not in said


def test_a_dropped_connection_leaves_the_run_going_for_every_command(tmp_path, home):
    write_script(tmp_path, GATED_JOB.replace("return n * n", "return bytes(n * 10**6)").replace(", results)", ")"))
    with start_farcall("run", "--on", "site", "--journal", "a $run.farcall", "script.py", cwd=tmp_path) as client:
        read_until(client.stdout, "working on 2")
        sshd.kill_connection(client)
        assert "farcall logs --follow 'site:a $run.farcall'" in client.stderr.read()
    assert client.returncode == 255
    address, copy = "site:a $run.farcall", tmp_path / "a $run.farcall"
    assert (status_of(address)["state"], farcall("logs", address, "step#1").stdout) == ("running", "working on 1\n")
    again = "run", "--on=site", "--detach", "--journal=~/a $run.farcall", "script.py"
    assert "is still running" in farcall(*again, cwd=tmp_path, status=2).stderr
    farcall("fetch", address, cwd=tmp_path)
    assert dict(read_journal(copy)["step"]) == {0: b"", 1: bytes(10**6)}
    farcall("cancel", address)
    (sshd.mirror_of(tmp_path, home) / "go").touch()
    assert farcall(*again, cwd=tmp_path).stdout == "site:~/a $run.farcall\n"
    assert "finished" in farcall("status", "--watch", address).stdout
    farcall("report", address, cwd=tmp_path)
    assert "script.py" in (tmp_path / "a $run.farcall.html").read_text()
    farcall("export", address, "step", "-o", "step.csv", "--run", 2, cwd=tmp_path)
    assert '"step#3","done",3,' in (tmp_path / "step.csv").read_text()
    assert "no stage 'other'" in farcall("export", address, "other", "-o", "other.csv", cwd=tmp_path, status=2).stderr
    assert not (tmp_path / "other.csv").exists() and "script.py" in farcall("runs", address, 2).stdout
    with Terminal("-m", "farcall", "prune", address) as terminal:
        terminal.read_until("[y/N]")
        terminal.type("n\n")
        assert terminal.process.wait(30) == 1
    farcall("fetch", address, cwd=tmp_path)
    assert [len(value) for value in read_journal(copy)["step"].values()] == [0, 10**6, 2 * 10**6, 3 * 10**6]
    assert "working on 3" in farcall("logs", copy).stdout
    assert not [
        path for path in tmp_path.glob("a $run.farcall*") if path.suffix != ".html" and path.stat().st_mode & 0o77
    ]

    (tmp_path / "go").touch()
    farcall("run", "--journal", copy, "script.py", cwd=tmp_path)
    before = farcall("runs", copy).stdout
    assert "has all the results already" in farcall("fetch", address, cwd=tmp_path).stderr
    assert farcall("runs", copy).stdout == before


def test_ctrl_c_stops_the_script(tmp_path, home):
    write_script(tmp_path, "import time\nprint('begun')\ntime.sleep(100)")
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with start_farcall("run", "--on", "site", "script.py", cwd=tmp_path) as client:
        signal.signal(signal.SIGINT, handler)
        read_until(client.stdout, "begun")
        os.killpg(client.pid, signal.SIGINT)
        assert "KeyboardInterrupt" in client.stderr.read()
    assert client.returncode == 130


def test_packages_come_from_the_index_else_from_the_client_or_are_refused_by_name(tmp_path, home):
    client = tmp_path / "site-packages"
    packages.install(client, "far-model", "1.0", requires=["far-base", "far-kept"], source="import far_base")
    packages.install(client, "far-base", "2.0", source=packages.SAYS_WHERE)
    packages.install(client, "far-kept", "3.0", source="WHERE = 'client'")
    packages.install(client, "far-mac", "1.0", tag="cp311-cp311-macosx_14_0_arm64")
    packages.install(home / "own", "far-base", "1.0")
    packages.install(home / "own", "far-kept", "3.0", source="WHERE = 'host'")
    source = "import far_model, far_kept\nprint(far_model.far_base.VERSION, far_model.far_base.WHERE, far_kept.WHERE)"
    with packages.serving(tmp_path / "index") as index:
        index.add("far-base", "2.0", source=packages.SAYS_WHERE)
        index.add("far-base", "2.1")
        at_login(home, PYTHONPATH=home / "own", **index.variables)
        env = {"PYTHONPATH": str(client)}
        done = farcall("run", "--on", "site", write_script(tmp_path, source), env=env)
        assert done.stdout == "2.0 index host\n" and index.downloads == ["far_base-2.0"]
        said = farcall("run", "--on", "site", write_script(tmp_path, "import far_mac"), env=env, status=2).stderr
    assert "far-mac 1.0 cannot be installed" in said and "macosx_14_0_arm64" in said


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["run", "--on", "nowhere", "script.py"], "Connection refused"),
        (["status", "nowhere:job.farcall"], "Connection refused"),
        (["run", "--on", "stranger", "script.py"], "Permission denied"),
        (["fetch", "impostor:job.farcall"], "Host key verification failed"),
        (["run", "--on=-V", "script.py"], "is not a host"),
        (["run", "--on", "site", "--file", "absent", "script.py"], "no file or folder 'absent'"),
        (["run", "--on", "site", "absent.py"], "cannot open the script"),
        (["logs", "site:absent.farcall"], "No such file"),
        (["fetch", "site:absent.farcall"], "No such file"),
    ],
)
def test_bad_input(tmp_path, home, words, cause):
    write_script(tmp_path, "")
    assert cause in farcall(*words, cwd=tmp_path, status=2).stderr
    assert os.listdir(tmp_path) == ["script.py"]


@pytest.mark.parametrize("name", [".cache/farcall", "farcall-runs"])
def test_a_folder_that_others_can_write_is_refused(tmp_path, home, name):
    words = "run", "--on", "site", write_script(tmp_path, "print('ran')")
    assert farcall(*words).stdout == "ran\n"
    (home / name).chmod(0o777)
    try:
        done = farcall(*words, status=2)
    finally:
        (home / name).chmod(0o700)
    assert not done.stdout and f"other users can write in {home / name}" in done.stderr


def test_a_detached_script_that_fails_at_once_is_reported(tmp_path, home):
    done = farcall("run", "--on", "site", "--detach", write_script(tmp_path, "1 / 0"), status=1)
    assert "ZeroDivisionError" in done.stderr and not done.stdout


@pytest.mark.parametrize("full", ["cache", "files"])
def test_a_full_disk(tmp_path, home, full):
    (tmp_path / "large").write_bytes(bytes(20 << 20))
    if full == "cache":
        at_login(home, XDG_CACHE_HOME=home / "small")
    else:
        sshd.mirror_of(tmp_path, home).parent.mkdir(parents=True, exist_ok=True)
        sshd.mirror_of(tmp_path, home).symlink_to(home / "small")
    words = "run", "--on", "site", "--file", "large", write_script(tmp_path, "")
    assert "No space left on device" in farcall(*words, cwd=tmp_path, status=2).stderr


def test_another_python_is_found_with_uv_or_the_user_is_told_what_to_do(tmp_path, home):
    programs, minor = home / "programs", "{}.{}".format(*sys.version_info)
    programs.mkdir()
    (programs / "sh").symlink_to(shutil.which("sh"))
    at_login(home, PATH=programs)
    words = "run", "--on", "site", write_script(tmp_path, "print('ran')")
    assert f"site has no Python {minor}" in farcall(*words, status=2).stderr
    write_script(programs, '#!/bin/sh\n[ "$1" = -V ] && echo Python 3.6.8', "python3").chmod(0o755)
    assert f"has Python 3.6.8, but no Python {minor}" in farcall(*words, status=2).stderr
    # It stands in for a uv that can download.
    uv = f"""\
        #!/bin/sh
        [ "$*" = "python install {minor}" ] && : > ~/installed && exit
        [ "$2" = find ] && [ -e ~/installed ] && echo /usr/bin/python3
    """
    write_script(programs, uv, "uv").chmod(0o755)
    done = farcall(*words)
    assert done.stdout == "ran\n" and f"Installing Python {minor} on site" in done.stderr
