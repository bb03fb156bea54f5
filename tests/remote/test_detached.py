"""`farcall run --detach`, `logs` and `cancel` on this machine."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest

from farcall import FarcallError, read_journal
from farcall.cli import main
from farcall.remote import launches
from farcall.remote.addresses import RunAddress

from support.commands import GATED_JOB, farcall, read_until, start_farcall, status_of
from support.processes import wait_until, write_script

AWKWARD = ["two words", "it's", '"q"', "$HOME", "", "--journal", "a\nb", "`x`;*"]


@pytest.fixture
def job(tmp_path):
    write_script(tmp_path, GATED_JOB, "my job.py")
    yield str(tmp_path / "my job.farcall")
    (tmp_path / "go").touch()


@pytest.mark.slow
def test_a_run_outlives_its_session_is_refused_while_it_lives_and_resumes_after_cancel(tmp_path, job):
    words = "run", "--detach", "my job.py", *AWKWARD
    with start_farcall(*words, cwd=tmp_path) as starter:
        assert starter.stdout.read().splitlines()[-1] == job
        os.killpg(starter.pid, signal.SIGHUP)
    wait_until(lambda: "[step#2] working on 2" in farcall("logs", job).stdout)
    assert "is still running" in farcall(*words, cwd=tmp_path, status=2).stderr
    assert farcall("logs", job, "step#1").stdout == "working on 1\n"
    assert "no task 'step#9'" in farcall("logs", job, "step#9", status=2).stderr
    farcall("cancel", job)
    assert status_of(job)["state"] == "interrupted"
    assert "it is interrupted" in farcall("cancel", job, status=2).stderr

    farcall(*words, cwd=tmp_path)
    with start_farcall("logs", "--follow", job) as follower:
        output = read_until(follower.stdout, "working on 2")
        (tmp_path / "go").touch()
        output += follower.stdout.read()
    assert follower.returncode == 0
    assert output.startswith(f"arguments {AWKWARD}\n") and output.endswith("results [0, 1, 4, 9]\n")
    assert (tmp_path / "ran").read_text().split() == list("0123")
    assert dict(read_journal(job)["step"]) == {0: 0, 1: 1, 2: 4, 3: 9}
    assert farcall("logs", job, "step[0]").stdout == "working on 0\n"


@pytest.mark.parametrize(
    ("source", "status", "words"),
    [
        ("import absent_module", 1, "No module named 'absent_module'"),
        pytest.param("import farcall\nfarcall.Executor()\nraise SystemExit(7)", 7, "", marks=pytest.mark.slow),
        pytest.param("import os\nos.abort()", 134, "", marks=pytest.mark.slow),
    ],
)
def test_a_script_that_fails_at_once_is_reported(tmp_path, source, status, words):
    done = farcall("run", "--detach", write_script(tmp_path, source), status=status)
    assert words in done.stderr and not done.stdout
    assert f"status {status}" in farcall("logs", "-f", tmp_path / "script.farcall", status=1).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("last_line", "state", "status"),
    [("import absent_module", "failed", 1), ("os.kill(os.getpid(), 9)", "killed", 137), ("pass", "finished", 0)],
)
def test_status_shows_the_end_of_a_script_that_outlives_its_tasks(tmp_path, job, last_line, state, status):
    source = f"""
    import os, time, farcall
    with farcall.Executor(workers=1) as ex:
        ex.submit(abs, -1).result()
    open("closed", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.05)
    if "FOREGROUND" not in os.environ:
        {last_line}
    """
    farcall("run", "--detach", write_script(tmp_path, source, "my job.py"), cwd=tmp_path)
    wait_until((tmp_path / "closed").exists)
    with start_farcall("status", "--watch", "--json", job) as watcher:
        assert json.loads(watcher.stdout.readline())["state"] == "running"
        (tmp_path / "go").touch()
        last = json.loads(watcher.stdout.readlines()[-1])
    assert (last["state"], last["exit_status"], last["done"], watcher.returncode) == (state, status, 1, bool(status))
    for shown in farcall("status", job).stdout, farcall("report", job, "-o", "-").stdout:
        assert f"{state} {'after' if status else 'in'} " in shown
        assert (f"The script ended with status {status}" in shown) == bool(status)

    farcall("run", "--journal", job, "my job.py", cwd=tmp_path, env={"FOREGROUND": "1"})
    later = status_of(job)
    assert (later["state"], later["exit_status"]) == ("finished", None)


@pytest.mark.parametrize(
    ("words", "site", "message"),
    [
        (["--as-job"], "", "--as-job needs --detach"),
        (["--as-job", "--detach"], "", "--as-job needs a scheduler"),
        (["--as-job", "--detach", "--backend=desk"], "workers = 2", "--as-job needs a scheduler"),
        (["--detach", "--backend=desk"], "as_job = true", 'as_job needs backend = "slurm"'),
        (["--detach", "--backend=desk"], 'as_job = "yes"', "as_job must be true or false"),
    ],
)
def test_a_job_that_cannot_be_is_refused(tmp_path, words, site, message):
    write_script(tmp_path, f"[desk]\n{site}", "farcall.toml")
    assert message in farcall("run", *words, write_script(tmp_path, ""), status=2).stderr
    assert sorted(os.listdir(tmp_path)) == ["farcall.toml", "script.py"]


@pytest.mark.slow
def test_a_dead_client_is_named_and_its_run_resumes(tmp_path, job):
    farcall("run", "--detach", "my job.py", cwd=tmp_path)
    wait_until(lambda: status_of(job)["done"] == 2)
    script = launches.latest_launch(job).pid
    os.kill(os.getsid(script), signal.SIGKILL)
    wait_until(lambda: not launches.latest_launch(job).is_live)
    assert "is still running" in farcall("run", "--detach", "my job.py", cwd=tmp_path, status=2).stderr
    os.kill(script, signal.SIGKILL)
    assert "client is dead" in farcall("logs", "--follow", job, status=1).stderr
    assert "client is dead" in farcall("cancel", job, status=2).stderr
    (tmp_path / "go").touch()
    farcall("run", "--detach", "my job.py", cwd=tmp_path)
    assert farcall("logs", "--follow", job).stdout.endswith("results [0, 1, 4, 9]\n")


@pytest.mark.slow
def test_a_run_in_the_foreground_has_logs_and_can_be_cancelled(tmp_path, job):
    # As after `&` in a shell script, it ignores SIGINT.
    command = ["sh", "-c", 'trap "" INT; exec "$0" "my job.py"', sys.executable]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"FARCALL_JOURNAL": job}, **pipes) as client:
        try:
            wait_until(lambda: os.path.exists(job) and "[step#2] working on 2" in farcall("logs", job).stdout)
            farcall("cancel", job)
            assert "stopped by `farcall cancel`" in client.communicate(timeout=60)[1]
        finally:
            client.kill()
    assert (status_of(job)["state"], status_of(job)["done"]) == ("interrupted", 2)


@pytest.mark.slow
def test_only_the_owner_can_cancel_and_a_script_needs_no_executor(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(launches, "_START_SECONDS", 0)
    journal = str(tmp_path / "script.farcall")
    assert main(["run", "--detach", str(write_script(tmp_path, "import time\ntime.sleep(100)"))]) == 0
    assert "has not opened the journal" in farcall("status", journal, status=2).stderr
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert main(["cancel", journal]) == 2 and "Only its owner" in capsys.readouterr().err
    assert not launches.latest_launch(journal).stop
    farcall("cancel", journal)
    assert launches.latest_launch(journal).status == 130


@pytest.mark.parametrize(
    ("text", "host", "journal"),
    [
        ("job.farcall", None, "job.farcall"),
        ("./a:b", None, "./a:b"),
        ("at-12:30.farcall", None, "at-12:30.farcall"),
        ("site:a b/$c:d", "site", "a b/$c:d"),
        ("me@site.example:~/job", "me@site.example", "~/job"),
        ("me@[::1]:/job", "me@::1", "/job"),
    ],
)
def test_addresses(tmp_path, monkeypatch, text, host, journal):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "at-12:30.farcall").touch()
    assert RunAddress.parse(text) == (host, journal) and str(RunAddress(host, journal)) == text


@pytest.mark.parametrize("text", ["-oOption=x:job", "me@-x:job", "two words:job", "a;b:job", "site:"])
def test_what_is_not_an_address(text):
    with pytest.raises(FarcallError, match=r"is not a host|names no journal"):
        RunAddress.parse(text)


@pytest.mark.large
def test_a_resume_shows_nothing_of_the_earlier_start_and_the_log_tells_the_starts_apart(tmp_path):
    source = """
        import os, sys, time, farcall
        while not os.path.exists(sys.argv[1]):
            time.sleep(0.05)
        with farcall.Executor(workers=1) as ex:
            ex.submit(int, "x").exception()
    """
    write_script(tmp_path, source)
    journal = str(tmp_path / "script.farcall")
    farcall("run", "--detach", "script.py", ".", cwd=tmp_path)
    farcall("logs", "--follow", journal)
    first = status_of(journal)
    assert first["failed"] == 1
    farcall("run", "--detach", "script.py", "never", cwd=tmp_path)
    try:
        second = status_of(journal)
    finally:
        farcall("cancel", journal)
    assert (second["state"], second["failed"], second["failures"]) == ("running", 0, [])
    assert second["started"] > first["updated"] and status_of(journal)["started"] == second["started"]
    assert farcall("runs", journal).stdout.rstrip().endswith("  farcall run script.py .")
    log, when = (tmp_path / "script.farcall.log").read_text(), r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"
    assert len(re.findall(f"^--- {when}: script.py is started$", log, re.MULTILINE)) == 2
    assert re.search(f"^{when} the script was stopped on request$", log, re.MULTILINE) and "Traceback" not in log
