"""Grid Engine's jobs that expire, are killed, deleted or suspended, or lose their client."""

import contextlib
import os
import re
import shutil
import signal
import time
from pathlib import Path

import pytest

import farcall

from support import gridengine
from support.commands import status_of
from support.gridengine import ask
from support.interruptions import kill_client
from support.outliving import Study, check_adoption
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


def test_a_killed_client_without_a_journal_leaves_nothing(tmp_path, shared):
    kill_client("gridengine", tmp_path)
    wait_until(lambda: not gridengine.jobs() and not os.listdir(shared))


def test_the_next_run_adopts_the_tasks_of_a_killed_client(tmp_path, shared):
    with contextlib.closing(Study(tmp_path, "gridengine://?workers=2")) as study:
        check_adoption(study)
    assert not gridengine.jobs() and not os.listdir(shared)


def test_a_job_that_is_warned_for_its_memory_is_replaced_by_a_larger_one():
    def hungry():
        if (given := gridengine.own_requests()["mem_free"]) == "300M":
            os.kill(os.getppid(), signal.SIGXCPU)  # As Grid Engine does at s_vmem.
            time.sleep(60)
        return int(given.removesuffix("M"))

    with farcall.Executor("gridengine") as ex:
        assert ex.options(resources={"memory": "300 MiB"}).submit(hungry).result(60) >= 600


def test_jobs_in_an_error_state_are_explained_and_deleted():
    options = {"qsub": "-i /no/such/input", "file_wait": 1}
    with pytest.raises(farcall.BackendError, match="/no/such/input"), farcall.Executor("gridengine", **options) as ex:
        ex.submit(abs, 1).result(90)
    assert not gridengine.jobs()


def test_shapes_take_turns_where_a_user_may_have_one_job(tmp_path):
    def allow(count):
        (tmp_path / "global").write_text(re.sub(r"max_u_jobs .*", f"max_u_jobs {count}", ask("qconf", "-sconf")))
        ask("qconf", "-Mconf", tmp_path / "global")

    allow(1)
    try:
        with farcall.Executor("gridengine") as ex:
            first = ex.array(abs, [-1, -2])
            assert list(ex.options(resources={"CPU": 2}).array(str, first).results(50)) == ["1", "2"]
    finally:
        allow(0)
