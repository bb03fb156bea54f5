"""`farcall run --detach --as-job`, on real SLURM and Grid Engine. test_journey.py has it through `--on`."""

import fcntl
import json
import os
import re
import shlex
import signal
import subprocess

import pytest

from farcall.remote import launches

from support import gridengine, slurm
from support.commands import farcall, start_farcall, status_of
from support.processes import ROOT, wait_until, write_script

# Each task needs the one before it, and waits at a gate of its own: a lock, since a file that appears would count as a
# changed input. The script notes each start, and fails if another copy of it lives.
CHAIN = """
    import fcntl, os, farcall

    def step(n, before):
        with open("started", "a") as file:
            file.write(f"{n} ")
        with open(f"gate{n}") as gate:
            fcntl.flock(gate, fcntl.LOCK_SH)
        return before + n

    fcntl.flock(starts := open("starts", "a"), fcntl.LOCK_EX | fcntl.LOCK_NB)
    print(os.getpid(), file=starts, flush=True)
    with farcall.Executor(%r, workers=1) as ex:
        total = ex.submit(step, 3, ex.submit(step, 2, ex.submit(step, 1, 100))).result()
    print("total", total)
"""
NO_TASKS = """
    import os, time
    with open("starts", "a") as file:
        print(os.getpid(), file=file)
    time.sleep(300)
"""


class Job:
    """A script in a folder, with the commands that take its address."""

    def __init__(self, folder, scheduler, shared):
        self.folder, self.scheduler, self.shared = folder, scheduler, shared
        self.journal = str(folder / "job.farcall")
        self._gates = {n: open(folder / f"gate{n}", "w") for n in (1, 2, 3)}  # noqa: SIM115
        for gate in self._gates.values():
            fcntl.flock(gate, fcntl.LOCK_EX)

    def launch(self, source, backend, **options):
        write_script(self.folder, source, "job.py")
        return farcall("run", "--detach", "--as-job", "--backend", backend, "job.py", cwd=self.folder, **options)

    def noted(self, name):
        return (self.folder / name).read_text().split() if (self.folder / name).exists() else []

    def await_start(self, count, seconds=30):
        """Gives the script's process."""
        wait_until(lambda: len(self.noted("starts")) == count, seconds)
        return int(self.noted("starts")[-1])

    def allow(self, *steps):
        for n in steps:
            self._gates[n].close()

    def running(self):
        return launches.read_launch(self.journal).job

    def output(self, status=0):
        done = farcall("logs", "--follow", self.journal, status=status)
        return done.stdout + done.stderr

    def assert_nothing_is_left(self):
        wait_until(lambda: not self.scheduler.jobs() and not list(self.shared.glob("farcall-*")))


def ask(*command):
    return subprocess.check_output(command, text=True)


class OnAnyScheduler:
    @pytest.fixture(scope="class")
    @classmethod
    def shared(cls, tmp_path_factory):
        with cls.scheduler.cluster(tmp_path_factory) as folder:
            yield folder

    @pytest.fixture
    def job(self, tmp_path, shared):
        (folder := tmp_path / "it's a $study").mkdir()
        yield (job := Job(folder, self.scheduler, shared))
        if launches.is_live(job.journal):
            farcall("cancel", job.journal)
        job.allow(1, 2, 3)

    def test_a_killed_job_is_renewed_and_cancel_leaves_no_job(self, job):
        job.launch(CHAIN % None, self.name)
        wait_until(lambda: job.noted("started") == ["1"])
        os.kill(launches.read_launch(job.journal).pid, signal.SIGKILL)
        script = job.await_start(2)
        os.kill(int(ask("ps", "-o", "ppid=", "-p", str(script))), signal.SIGKILL)  # Its keeper.
        job.await_start(3)
        job.allow(1)
        wait_until(lambda: job.noted("started") == ["1", "2"], 60)
        assert "is still running" in job.launch(CHAIN % None, self.name, status=2).stderr
        farcall("cancel", job.journal)
        assert not self.scheduler.jobs()
        job.assert_nothing_is_left()
        assert (status_of(job.journal)["state"], len(job.noted("starts"))) == ("interrupted", 3)

    def test_a_script_that_fails_is_not_renewed(self, job):
        job.launch(CHAIN.replace('print("total", total)', "raise SystemExit(100)") % None, self.name)
        job.allow(1, 2, 3)
        assert "ended with status 100" in job.output(status=1)
        job.assert_nothing_is_left()
        status = status_of(job.journal)
        assert (status["state"], status["exit_status"], status["done"]) == ("failed", 100, 3)
        assert len(job.noted("starts")) == 1

    def test_a_job_that_is_cancelled_in_the_scheduler_is_not_renewed(self, job):
        job.launch(NO_TASKS, self.name)
        job.await_start(1)
        ask(self.cancel, job.running())
        assert "was cancelled, so it is not renewed" in job.output(status=1)
        job.assert_nothing_is_left()
        assert len(job.noted("starts")) == 1

    def test_the_sites_options_hold_and_its_jobs_variables_stay_out_of_the_tasks(self, job):
        site = f"""
        [physics]
        backend = "{self.name}"
        as_job = true
        account = "ph123"
        setup = ['export SETUPS="$SETUPS+"', 'export FIRST_JOB="${{FIRST_JOB:-$SLURM_JOB_ID$JOB_ID}}"']
        {self.further}
        """
        source = f"""
        import os, subprocess, farcall

        def look():
            job = os.environ.get("SLURM_JOB_ID") or os.environ["JOB_ID"]
            shown = subprocess.check_output([*{self.show!r}, job], text=True)
            variables = subprocess.check_output("echo $SETUPS $FIRST_JOB $FROM_THE_SHELL", shell=True, text=True)
            return "ph123" in shown, "hello" in shown, variables.split() == ["+", job, "yes"]

        with farcall.Executor() as ex:
            print("looks", look(), ex.submit(look).result())
        """
        write_script(job.folder, site, "farcall.toml")
        write_script(job.folder, source, "job.py")
        farcall("run", "--detach", "--backend=physics", "job.py", cwd=job.folder, env={"FROM_THE_SHELL": "yes"})
        assert "looks (True, True, True) (True, True, True)" in job.output()
        job.assert_nothing_is_left()


class TestSlurm(OnAnyScheduler):
    pytestmark = slurm.MARKS
    scheduler, name, cancel = slurm, "slurm", "scancel"
    show, further = ("scontrol", "show", "job"), 'sbatch = ["--comment=hello"]'

    def test_a_chain_finishes_on_one_minute_jobs_and_each_task_starts_once(self, job):
        job.launch(CHAIN % "slurm://main", "slurm://short")
        for turn in 1, 2:
            job.await_start(turn)
            earlier = job.running()
            job.await_start(turn + 1, seconds=75)
            assert job.noted("started") == ["1", "2"][:turn]
            assert "JobState=COMPLETED" in ask("scontrol", "show", "job", earlier)  # It did not wait for the limit.
            job.allow(turn)
        job.allow(3)
        assert "total 106" in job.output()
        assert job.noted("started") == ["1", "2", "3"]
        job.assert_nothing_is_left()
        assert status_of(job.journal)["state"] == "finished"

    def test_the_manuals_command_waits_in_the_queue_and_between_jobs(self, job, monkeypatch):
        (command,) = re.findall(r"(?m)^farcall (run .*--as-job.*)", (ROOT / "docs" / "remote.md").read_text())
        write_script(job.folder, CHAIN % None, "job.py")

        def assert_is_queued():
            status = status_of(job.journal)
            assert status["state"] == "queued" and re.match(r"The script's job \d+ is ", status["waiting"])
            assert "job.py" in farcall("status", job.journal).stdout.splitlines()[0]
            assert "is still running" in farcall("run", "--detach", "job.py", cwd=job.folder, status=2).stderr

        ask("scontrol", "update", "PartitionName=main", "State=DOWN")
        farcall(*shlex.split(command), cwd=job.folder)
        assert_is_queued()
        with start_farcall("status", "--watch", "--json", job.journal) as watcher:
            assert json.loads(watcher.stdout.readline())["state"] == "queued"
            ask("scontrol", "update", "PartitionName=main", "State=UP")
            wait_until(lambda: job.noted("started"))
            ask("scontrol", "update", "PartitionName=main", "State=DOWN")
            os.kill(job.await_start(1), signal.SIGKILL)
            wait_until(lambda: not launches.read_launch(job.journal).is_live)
            assert_is_queued()
            with monkeypatch.context() as patch:
                patch.setattr("socket.gethostname", lambda: "another-login-node")
                assert launches.latest_launch(job.journal).awaited and not launches.has_client(job.journal)
            farcall("cancel", job.journal)
            assert json.loads(watcher.stdout.readlines()[-1])["state"] == "interrupted"
        ask("scontrol", "update", "PartitionName=main", "State=UP")
        assert watcher.returncode == 1 and not slurm.jobs()
        job.assert_nothing_is_left()

    def test_a_script_goes_on_after_its_node_fails_and_stops_if_it_achieves_nothing(self, job):
        job.launch(NO_TASKS, "slurm://pair")
        job.await_start(1)
        node = ask("squeue", "--noheader", f"--jobs={job.running()}", "--format=%N").strip()
        ask("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")
        wait_until(lambda: not launches.read_launch(job.journal).is_live)
        # SLURM holds the job back for two minutes. A node refuses it only in the second in which it was stopped.
        ask("scontrol", "update", f"JobId={job.running()}", "StartTime=now+2")
        job.await_start(2)
        # The node may have come back by itself.
        subprocess.run(["scontrol", "update", f"NodeName={node}", "State=RESUME"], capture_output=True)
        os.kill(job.await_start(2), signal.SIGKILL)
        assert "no task has finished, run or been queued" in job.output(status=1)
        assert "no task has finished" in farcall("status", job.journal).stdout
        job.assert_nothing_is_left()
        assert len(job.noted("starts")) == 2

    @pytest.mark.parametrize(
        ("key", "message"),
        [
            ('partition = "absent"', "invalid partition"),
            ('partition = "short"\ntime = "1h"', "never start a job of 60 min"),
            ('setup = "echo no such module; false"', "no such module"),
        ],
    )
    def test_a_job_that_cannot_start_the_script_says_why(self, job, key, message):
        write_script(job.folder, f'[physics]\nbackend = "slurm"\n{key}', "farcall.toml")
        assert message in job.launch("", "physics", status=2).stderr
        assert message in farcall("status", job.journal).stdout
        farcall("cancel", job.journal, status=2)
        job.assert_nothing_is_left()


class TestGridEngine(OnAnyScheduler):
    pytestmark = gridengine.MARKS
    scheduler, name, cancel = gridengine, "gridengine", "qdel"
    show, further = ("qstat", "-j"), 'qsub = ["-ac note=hello"]'
