"""A study moves between the client and a real sshd's host, with its results, inputs and outputs."""

import contextlib
import os
import shutil
import signal
import sqlite3
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from farcall import FarcallError, read_journal
from farcall.remote import lacking, ssh

from support import packages, sshd
from support.commands import GATED_JOB, farcall, start_farcall
from support.processes import ROOT, run_python, wait_until, write_script

pytestmark = sshd.MARKS

STUDY = """
    import sys, farcall
    from pathlib import Path

    def solve(n):
        import colorsys  # An import looks through folders that only one of the machines has.
        print("computing solve", n)
        (output := Path("out", f"{n}.txt")).parent.mkdir(exist_ok=True)
        output.write_text(str(n * int(Path("factor.txt").read_text())))
        return output

    def analyse(output):
        print("computing analyse", output.stem)
        return int(output.read_text())

    with farcall.Executor(workers=1, journal="study.farcall", progress=False) as ex:
        total = sum(ex.array(analyse, ex.array(solve, range(int(sys.argv[1])))).results())
    Path("total.txt").write_text(str(total))
"""


def computed(done):
    return sorted(line.partition("computing ")[2] for line in done.stdout.splitlines() if "computing" in line)


def both_stages(*numbers):
    return [f"{stage} {n}" for stage in ("analyse", "solve") for n in numbers]


class Study:
    def __init__(self, folder, home, *options, env=None):
        self.folder, self.mirror, self._options, self._env = folder, sshd.mirror_of(folder, home), options, env
        self.address = f"site:{self.mirror / 'study.farcall'}"
        write_script(folder, STUDY, "job.py")
        (folder / "factor.txt").write_text("10")

    def at_home(self, count):
        return computed(run_python("job.py", count, cwd=self.folder, env=self._env))

    def on_host(self, count, *options):
        self.done = farcall("run", "--on", "site", *self._options, *options, "job.py", count, cwd=self.folder)
        return computed(self.done)

    def fetch(self, *options):
        return farcall("fetch", *options, self.address, cwd=self.folder).stderr


def test_home_cluster_home_cluster_computes_no_task_twice(tmp_path, home):
    study = Study(tmp_path, home)
    assert study.at_home(2) == both_stages(0, 1)
    assert study.on_host(4, "--file", "factor.txt") == both_stages(2, 3)
    assert "Add --outputs" in study.fetch() and not (tmp_path / "out/3.txt").exists()
    said = study.fetch("--outputs")
    assert "Fetched 3 output files" in said and (tmp_path / "total.txt").read_text() == "60"
    assert [path.read_text() for path in tmp_path.glob("*.values/replaced/*/total.txt")] == ["10"]
    assert study.at_home(5) == both_stages(4)
    assert study.on_host(6) == both_stages(5)
    assert "Sending 2 files" in study.done.stderr and "Added 2 results" in study.done.stderr

    # An input changes, and is not listed again. The outputs that came from home give way, unless they were edited.
    (tmp_path / "factor.txt").write_text("20")
    (tmp_path / "out/2.txt").write_text("7")
    assert study.on_host(3) == ["analyse 1", "analyse 2", "solve 0", "solve 1", "solve 2"]
    assert "Not sending out/2.txt, changed since a task wrote it" in study.done.stderr
    (tmp_path / "total.txt").write_text("my notes")
    farcall("prune", study.address)
    assert "Not replacing out/2.txt, total.txt, changed here" in study.fetch("--outputs")
    assert [(tmp_path / f"out/{n}.txt").read_text() for n in (1, 2, 5)] == ["20", "7", "50"]
    assert study.at_home(3) == ["solve 2"]
    ours = {"job.py", "factor.txt", "out", "total.txt", "study.farcall", "study.farcall.values"}
    assert set(os.listdir(tmp_path)) == ours

    (other := tmp_path / "elsewhere").mkdir()
    farcall("fetch", "--outputs", study.address, cwd=other)
    assert set(os.listdir(other)) == ours - {"job.py", "factor.txt"}
    assert dict(read_journal(other / "study.farcall")["analyse"]) == {0: 0, 1: 20, 2: 40}


@pytest.mark.large
def test_results_that_were_not_watched_move_too_and_not_past_an_edit(tmp_path, home):
    study = Study(tmp_path, home, "--journal", "study.farcall", env={"FARCALL_WATCH": "python"})
    study.address = "site:study.farcall"
    (tmp_path / "unsent.dat").write_text("1")
    assert study.at_home(1) == both_stages(0)
    (tmp_path / "total.txt").unlink()
    assert study.at_home(1) == both_stages(0)
    assert study.on_host(2, "--file", "factor.txt") == both_stages(1)
    study.fetch("--outputs")
    assert study.at_home(2) == []
    (tmp_path / "unsent.dat").write_text("2")
    assert "solve 0" in study.on_host(2) and "unsent.dat has changed" in study.done.stderr


PARTS = """
    import os, shutil, sys, farcall
    from pathlib import Path

    def make(count):
        print("computing", count)
        shutil.rmtree("out", ignore_errors=True)
        for n in range(count):
            os.makedirs(f"out/{n}")
            Path(f"out/{n}/part").write_text(f"{n} of {count}")

    with farcall.Executor(workers=1, journal="study.farcall", progress=False) as ex:
        ex.submit(make, int(sys.argv[1])).result()
"""


@pytest.mark.large
def test_outputs_that_a_task_has_removed_go_on_both_sides_unless_they_were_edited(tmp_path, home):
    study = Study(tmp_path, home)
    write_script(tmp_path, PARTS, "job.py")
    study.at_home(5)
    assert study.on_host(3) == ["3"]
    (tmp_path / "out/4/part").write_text("edited")
    study.fetch("--outputs")
    assert sorted(os.listdir(tmp_path / "out")) == ["0", "1", "2", "4"]
    study.at_home(2)
    assert study.on_host(2) == [] and sorted(os.listdir(study.mirror / "out")) == ["0", "1"]


def test_a_folder_that_a_task_has_made_holds_nothing_from_before(tmp_path, home):
    study = Study(tmp_path, home)
    write_script(tmp_path, PARTS, "job.py")
    write_script(tmp_path, "of a try without a journal", "out/0/old")
    assert study.on_host(2) == ["2"]
    assert "Files from before lie in out, out/0 here" in study.fetch("--outputs")
    assert study.at_home(2) == ["2"] and os.listdir(tmp_path / "out/0") == ["part"]


@pytest.mark.large
def test_outputs_that_both_sides_have_made_stay_and_are_named_in_both_directions(tmp_path, home):
    study = Study(tmp_path, home)
    (tmp_path / "out").mkdir()
    (study.mirror / "out").mkdir(parents=True)
    study.on_host(2, "--file", "factor.txt")
    (tmp_path / "factor.txt").write_text("20")
    study.at_home(2)
    assert "Not replacing out/1.txt" in study.fetch("--outputs") and study.at_home(2) == []
    study.on_host(2)
    assert "Not replacing out/1.txt" in study.done.stderr and (study.mirror / "total.txt").read_text() == "20"


@pytest.mark.large
def test_removed_outputs_do_not_come_back_and_a_log_is_continued(tmp_path, home):
    study = Study(tmp_path, home)
    write_script(tmp_path, PARTS, "job.py")
    study.at_home(3)
    assert study.on_host(1) == ["1"]
    assert study.on_host(1) == [] and os.listdir(study.mirror / "out") == ["0"]
    for text in "first", "first, second", "other":
        (study.mirror / "study.farcall.log").write_text(text)
        study.fetch()
        assert (tmp_path / "study.farcall.log").read_text() == text


@pytest.mark.large
def test_a_file_of_the_users_that_the_run_overwrites_is_kept(tmp_path, home):
    study = Study(tmp_path, home)
    (tmp_path / "total.txt").write_text("my notes")
    study.on_host(2, "--file", ".")
    assert "Replacing total.txt" in study.fetch("--outputs") and (tmp_path / "total.txt").read_text() == "10"
    study.on_host(3)
    assert "Replacing" not in study.fetch("--outputs") and (tmp_path / "total.txt").read_text() == "30"
    assert [path.read_text() for path in tmp_path.glob("*.values/replaced/*/*")] == ["my notes"]


COUNTING = """
    import subprocess, sys, farcall

    def count(n):
        print("computing", n)
        return n * len(subprocess.check_output("cat data.txt in/*", shell=True))

    with farcall.Executor(workers=1, journal="study.farcall", progress=False) as ex:
        print("total", sum(ex.map(count, range(1, int(sys.argv[1]) + 1))))
"""


@pytest.mark.large
@pytest.mark.parametrize("difference", ["data", "new input"])
def test_a_result_that_was_not_watched_holds_only_where_the_files_are_the_same(tmp_path, home, difference):
    with (home / ".profile").open("a") as profile:
        profile.write("export FARCALL_WATCH=python\n")
    study, unwatched = Study(tmp_path, home), {"FARCALL_WATCH": "python"}
    write_script(tmp_path, COUNTING, "job.py")
    write_script(tmp_path, "1", "in/a")
    write_script(tmp_path, "1", "data.txt")

    def at_home(count):
        return run_python("job.py", count, cwd=tmp_path, env=unwatched).stdout.splitlines()[-1]

    assert at_home(1) == "total 2"
    # The host has the full data, and the laptop a sample under the same name.
    write_script(study.mirror, "full data" if difference == "data" else "1", "data.txt")
    if difference == "data":
        assert study.on_host(2, "--file", "in") == ["1", "2"] and "total 30" in study.done.stdout
    else:
        assert study.on_host(2, "--file", "in") == ["2"]
        write_script(tmp_path, "1", "in/b")
    study.fetch()
    assert at_home(2) == ("total 6" if difference == "data" else "total 9")
    if difference == "data":
        study.on_host(2)
        assert "total 30" in study.done.stdout


def test_a_file_that_has_crossed_is_kept_up_to_date_and_no_edit_on_the_host_is_lost(tmp_path, home):
    write_script(tmp_path, "print(1)", "first.py")
    write_script(
        tmp_path, "import runpy\nrunpy.run_path('../first.py')\nprint(open('../in.txt').read())", "sub/second.py"
    )
    write_script(tmp_path, "old", "in.txt")
    farcall("run", "--on", "site", "--file", "in.txt", "first.py", cwd=tmp_path)
    write_script(tmp_path, "print(2)", "first.py")
    write_script(tmp_path, "new", "in.txt")
    assert farcall("run", "--on", "site", "second.py", cwd=tmp_path / "sub").stdout == "2\nnew\n"

    for name in "first.py", "in.txt":
        write_script(sshd.mirror_of(tmp_path, home), f"'{name} of the host'", name)
    write_script(tmp_path, "newer", "in.txt")
    done = farcall("run", "--on", "site", "first.py", cwd=tmp_path)
    assert done.stdout == "2\n" and "Replacing first.py, in.txt, changed on the host" in done.stderr
    saved = home.glob(f"farcall-runs/.replaced/*{tmp_path}/*")
    assert sorted(path.read_text() for path in saved) == ["'first.py of the host'", "'in.txt of the host'"]


@pytest.mark.large
def test_a_run_is_refused_once_if_the_host_has_results_that_forget_did_not_see(tmp_path, home):
    study = Study(tmp_path, home)
    study.at_home(1)
    assert study.on_host(2, "--file", "factor.txt") == both_stages(1)
    with contextlib.closing(sqlite3.connect(study.mirror / "study.farcall")) as database:
        (last,) = database.execute("SELECT max(id + count) FROM calls").fetchone()
    wait_until(lambda: time.time_ns() > last)  # A run's ids start up to a few seconds ahead of the clock.
    farcall("forget", "study.farcall", "solve", cwd=tmp_path)
    refused = farcall("run", "--on", "site", "job.py", 2, cwd=tmp_path, status=2)
    assert "`farcall forget` was given solve" in refused.stderr and not computed(refused)
    assert study.on_host(2) == both_stages(0)


def test_a_listed_journal_is_merged_and_never_copied(tmp_path, home):
    source = """
        import sys, farcall
        with farcall.Executor(workers=1, progress=False) as ex:
            list(ex.map(print, ["computing"] * len(sys.argv[1:]), sys.argv[1:]))
    """
    write_script(tmp_path, source, "job.py")
    assert computed(farcall("run", "--on", "site", "job.py", 1, 2, cwd=tmp_path)) == ["1", "2"]
    farcall("run", "--journal", "job.farcall", "job.py", 3, cwd=tmp_path)
    listed = [f"--file={name}" for name in ("job.farcall", "job.farcall.values", ".")]
    assert computed(farcall("run", "--on", "site", *listed, "job.py", 1, 2, 3, 4, cwd=tmp_path)) == ["4"]
    shutil.rmtree(tmp_path / "job.farcall.values")
    (tmp_path / "job.farcall").write_text("notes")
    refused = farcall("run", "--on", "site", "--file=job.farcall", "job.py", cwd=tmp_path, status=2)
    assert "would replace a file of the journal" in refused.stderr
    assert len(read_journal(sshd.mirror_of(tmp_path, home) / "job.farcall")["print"]) == 4


LARGE = """
    import os, sys, farcall
    from pathlib import Path

    def make(n):
        print("computing", n)
        Path(f"{n}.bin").write_bytes(bytes([n]) * (20 << 20))
        return bytes([n]) * (20 << 20)

    with farcall.Executor(workers=1, journal="job.farcall", progress=False) as ex:
        for n, value in enumerate(ex.map(make, range(int(sys.argv[1])))):
            assert value == Path(f"{n}.bin").read_bytes() == bytes([n]) * (20 << 20)
"""


def kill_when(is_under_way, words, cwd, victim):
    """Kill a command, or its connection, as soon as it is seen to be under way."""
    with start_farcall(*words, cwd=cwd) as client:
        while not is_under_way():
            assert client.poll() is None, client.stderr.read()
        (connection,) = psutil.Process(client.pid).children()
        connection.suspend()
        victim(client, connection).send_signal(signal.SIGKILL)
        connection.kill()
    assert client.returncode


@pytest.mark.large
def test_kills_in_the_middle_lose_nothing(tmp_path, home):
    write_script(tmp_path, LARGE, "job.py")
    mirror = sshd.mirror_of(tmp_path, home)
    assert computed(run_python("job.py", 2, cwd=tmp_path)) == ["0", "1"]
    run, fetch = ("run", "--on", "site", "job.py", 4), ("fetch", "--outputs", f"site:{mirror / 'job.farcall'}")

    def interrupt(words, folder, victim):
        for pattern in "job.farcall.values/arriving", ".*.part":
            kill_when(lambda: any(folder.glob(pattern)), words, tmp_path, victim)  # noqa: B023
            wait_until(lambda: not [each for each in psutil.process_iter(["cmdline"]) if is_an_agent(each, home)])

    interrupt(run, mirror, lambda client, connection: connection)
    assert computed(farcall(*run, cwd=tmp_path)) == ["2", "3"]
    interrupt(fetch, tmp_path, lambda client, connection: client)
    assert "has all the results already" in farcall(*fetch, cwd=tmp_path).stderr
    assert computed(run_python("job.py", 4, cwd=tmp_path)) == [] == list(tmp_path.glob(".*.part"))


def is_an_agent(process, home):
    try:
        return "farcall.remote.agent" in " ".join(process.info["cmdline"] or ()) and process.cwd() == str(home)
    except psutil.Error:
        return False


def test_listed_files_stay_up_to_date_for_every_script_and_never_change_under_a_live_run(tmp_path, home):
    write_script(tmp_path, GATED_JOB, "long.py")
    write_script(tmp_path, "import glob\nprint([open(name).read() for name in sorted(glob.glob('in/*'))])", "show.py")
    write_script(tmp_path, "1", "in/a")
    mirror = sshd.mirror_of(tmp_path, home)

    def show(status=0):
        return farcall("run", "--on", "site", "show.py", cwd=tmp_path, status=status)

    address = farcall("run", "--on", "site", "--detach", "--file", "in", "long.py", cwd=tmp_path).stdout.strip()
    write_script(tmp_path, "2", "in/b")
    write_script(tmp_path, "# edited", "long.py")
    done = show()
    assert done.stdout == "['1', '2']\n" and f"Not updating long.py, which {address} uses" in done.stderr
    write_script(tmp_path, "3", "in/a")
    assert f"this would change in/a under {address}" in show(status=2).stderr
    (tmp_path / "in/a").unlink()
    assert "this would change in/a" in show(status=2).stderr and (mirror / "in/a").read_text() == "1"
    farcall("cancel", address)
    (mirror / "in/b").write_text("the host's")
    done = show()
    assert done.stdout == '["the host\'s"]\n' and "Not replacing in/b" in done.stderr
    assert "Removing in/a" in done.stderr and list(home.glob(f"farcall-runs/.replaced/*{tmp_path}/in/a"))
    (tmp_path / "in/b").unlink()
    assert "Not deleting in/b" in show().stderr
    write_script(tmp_path, "4", "in/c")
    shutil.rmtree(mirror / "in")
    assert show().stdout == "[]\n"


def test_a_package_that_a_library_imports_late_is_named_and_can_be_added(tmp_path, home, monkeypatch):
    client = tmp_path / "site-packages"
    packages.install(client, "far-table", "1.0", source="def grid(): return __import__('far_' + 'grid').WHERE")
    packages.install(client, "far-grid", "2.0", source="WHERE = 'sent'")
    script = write_script(tmp_path, "import far_table\nprint(far_table.grid())")
    env = {"PYTHONPATH": f"{client}:{ROOT / 'src'}"}
    assert "Add --package far-grid to" in farcall("run", "--on", "site", script, env=env, status=1).stderr
    assert farcall("run", "--on", "site", "--package", "far_grid>=2", script, env=env).stdout == "sent\n"
    assert farcall("run", "--on", "site", script, env=env).stdout == "sent\n"
    packages.install(client, "python-far-dates", "1.0", module="far_dates")
    monkeypatch.syspath_prepend(client)
    assert lacking.checked_packages(["far_dates"]) == ["python-far-dates"]
    for words, cause in ("far-grid>2", "has far-grid 2.0"), ("far-none", "not installed"), ("a b", "a requirement"):
        with pytest.raises(FarcallError, match=cause):
            lacking.checked_packages([words])


def test_a_scheduler_that_only_a_login_shell_has_is_found_with_its_variables(tmp_path, home):
    for name in "sh", "python3":
        (home / "plain").mkdir(exist_ok=True)
        (home / "plain" / name).symlink_to(shutil.which(name, path="/usr/bin"))
    write_script(home, '#!/bin/sh\necho "$SITE_CONF"', "scheduler/sbatch").chmod(0o755)
    (home / ".profile").write_text(f"export PATH={home}/plain SHELL=/bin/bash\n")
    (home / ".bash_profile").write_text(f"echo hello; read; export PATH={home}/scheduler SITE_CONF=found\n")
    script = write_script(tmp_path, "import subprocess\nsubprocess.run(['sbatch'])")
    assert farcall("run", "--on", "site", script).stdout == "found\n"


def test_the_users_own_time_limits_hold(home, monkeypatch):
    config = Path(shutil.which("ssh")).parents[1] / "config"
    plain = config.read_text()
    # The second factor is given after the time for a login that farcall allows by itself.
    monkeypatch.setattr(ssh, "_LOGIN_SECONDS", 0.2)
    monkeypatch.setattr(ssh, "_PROMPT_SECONDS", 0.2)
    config.write_text(plain + "    ConnectTimeout 300\n    ServerAliveInterval 77\n")
    (home / ".profile").write_text("sleep 1\n")
    try:
        with ssh.connect("site", same_python=False):
            words = next(each.cmdline() for each in psutil.Process().children() if each.name() == "ssh")
        effective = subprocess.run([words[0], "-G", *words[1:]], capture_output=True, text=True).stdout.splitlines()
    finally:
        config.write_text(plain)
    assert {"connecttimeout 300", "serveraliveinterval 77"} <= set(effective)
