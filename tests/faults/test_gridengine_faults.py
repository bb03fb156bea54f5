"""Grid Engine's jobs that expire, are killed, deleted or suspended, or lose their client."""

import os
import shutil
import signal
import time
from pathlib import Path

import pytest

import farcall

from support import gridengine
from support.commands import status_of
from support.gridengine import ask
from support.interruptions import kill_client_and_resume
from support.processes import wait_until
from support.slurm import intercept
from support.troubles import Counter

pytestmark = gridengine.MARKS


@pytest.fixture(scope="module", autouse=True)
def shared(tmp_path_factory):
    with gridengine.cluster(tmp_path_factory) as folder:
        yield folder


def test_a_checkpointing_task_outlives_its_job_and_one_that_cannot_is_told_why(tmp_path):
    counter = Counter(tmp_path)
    with farcall.Executor("gridengine", time=20, journal=tmp_path / "run.farcall") as ex:
        future, hopeless = ex.submit(counter.task), ex.options(resources={"GPU": 1}).submit(time.sleep, 200)
        wait_until(lambda: len({pid for _, pid in counter.steps()}) > 1, 60)
        assert counter.finish(future) == 0
        words = str(hopeless.exception(120))
    assert "duration=" in words and "checkpoint" in words


def test_a_task_whose_job_is_killed_at_its_time_limit_runs_again(tmp_path, caplog):
    def stop_the_first_jobs_clock():
        if not (tmp_path / "first").exists():
            (tmp_path / "first").write_text(os.environ["JOB_ID"])
            os.kill(os.getppid(), signal.SIGSTOP)
            time.sleep(600)
        return os.environ["JOB_ID"]

    with farcall.Executor("gridengine", time=15) as ex:
        assert ex.submit(stop_the_first_jobs_clock).result(90) != (tmp_path / "first").read_text()
    (messages,) = Path(os.environ["SGE_ROOT"]).glob("execd/*/messages")
    assert "exceeded hard wallclock time" in messages.read_text() and "time limit of 15 s" in caplog.text


def test_no_task_starts_in_a_job_that_the_site_has_made_too_short(tmp_path, monkeypatch):
    shorten = f"""exec bash -c 'exec {shutil.which("qsub")} "${{@/h_rt=*/h_rt=600}}"' qsub "$@" """
    intercept(monkeypatch, tmp_path, "qsub", shorten)
    with farcall.Executor("gridengine") as ex:
        error = ex.options(duration="2h").submit((tmp_path / "ran").touch).exception(60)
    assert "can never fit a job of 600 s" in str(error) and not (tmp_path / "ran").exists()


def test_qdel_moves_a_running_task_without_blame(tmp_path):
    counter = Counter(tmp_path)
    with farcall.Executor("gridengine") as ex:
        future = ex.submit(counter.task)
        for number in range(1, 5):
            counter.process(number)
            ask("qdel", *gridengine.jobs())
        counter.process(5)
        assert counter.finish(future) < 10


def test_a_suspended_job_goes_on_with_its_task(tmp_path):
    counter = Counter(tmp_path)
    with farcall.Executor("gridengine", journal=tmp_path / "run.farcall") as ex:
        future = ex.submit(counter.task)
        counter.process(1)
        ask("qmod", "-sj", *gridengine.jobs())
        wait_until(lambda: "is suspended" in str(status_of(tmp_path / "run.farcall")))
        ask("qmod", "-usj", *gridengine.jobs())
        assert counter.finish(future) == 0
    assert len({pid for _, pid in counter.steps()}) == 1


def test_a_task_that_always_crashes_gets_three_tries_on_the_only_node():
    with farcall.Executor("gridengine") as ex:
        assert "was lost 3 times" in str(ex.submit(os._exit, 70).exception(50))


def test_a_killed_client_leaves_nothing_and_resumes(tmp_path, shared):
    def leaves_nothing():
        wait_until(lambda: not gridengine.jobs() and not os.listdir(shared))

    kill_client_and_resume("gridengine", tmp_path, after_kill=leaves_nothing)
