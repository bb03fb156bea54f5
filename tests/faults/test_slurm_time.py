"""How SLURM's jobs spend their time: in a pause, suspended, near their end, and too short for their task."""

import os
import subprocess
import time

import pytest

import farcall
from farcall.backends.common.pool import sizing

from support import slurm
from support.processes import wait_until

pytestmark = slurm.MARKS


@pytest.fixture(scope="module", autouse=True)
def shared(tmp_path_factory):
    with slurm.cluster(tmp_path_factory) as folder:
        yield folder


def job_id(*_):
    return os.environ["SLURM_JOB_ID"]


def test_a_job_waits_through_a_pause_for_as_long_as_idle_says():
    with farcall.Executor("slurm") as patient, farcall.Executor("slurm", idle="2s") as hasty:
        first, gone = patient.submit(job_id).result(60), hasty.submit(job_id).result(60)
        time.sleep(25)  # The script's serial step.
        assert slurm.jobs() == [first]
        assert patient.submit(job_id).result(60) == first and hasty.submit(job_id).result(60) != gone


def test_an_idle_job_makes_way_for_one_that_waits_for_its_node():
    with farcall.Executor("slurm", idle="10m") as ex:
        ex.options(resources={"CPU": 8}).submit(abs, 1).result(60)
        assert ex.options(resources={"CPU": 7}).submit(abs, -1).result(45) == 1


def test_a_successor_is_queued_in_time_for_the_next_round(tmp_path, monkeypatch):
    slurm.intercept(monkeypatch, tmp_path, "sbatch", 'set -- --begin=now+10 "$@"')
    with farcall.Executor("slurm://short") as ex:
        first, rounds = ex.submit(job_id).result(60), []
        while not rounds or rounds[-1][0] == first:
            time.sleep(1)
            began = time.monotonic()
            rounds.append((ex.submit(job_id).result(60), time.monotonic() - began))
    assert max(seconds for _, seconds in rounds) < 7


def test_a_suspended_job_keeps_its_task_and_its_time(tmp_path):
    """It is suspended for longer than a job may be silent, than its own clock has left, and than the timeout."""

    def task():
        with open(tmp_path / "starts", "a") as file:
            file.write("start\n")
        while not (tmp_path / "resumed").exists():
            time.sleep(0.1)
        time.sleep(2)

    with farcall.Executor("slurm://short") as ex:
        future = ex.options(timeout=30).submit(task)
        wait_until((tmp_path / "starts").exists)
        subprocess.run(["scontrol", "suspend", *(jobs := slurm.jobs())], check=True)
        time.sleep(58)
        subprocess.run(["scontrol", "resume", *jobs], check=True)
        (tmp_path / "resumed").touch()
        future.result(60)
    assert (tmp_path / "starts").read_text() == "start\n"


def test_after_a_task_is_cut_off_its_stage_asks_for_the_longest_time(monkeypatch):
    for name, seconds in {"DEFAULT_TIME": 60, "_SHORTEST_TIME": 60, "_START_AND_END": 0}.items():
        monkeypatch.setattr(sizing, name, seconds)
    slurm.configure("PartitionName=days Nodes=one MaxTime=2-0")

    def task():
        if (limit := slurm.own_limit()) == "1:00":
            time.sleep(600)
        return limit

    with farcall.Executor("slurm://days") as ex:
        assert ex.submit(task).result(120) == "2-00:00:00"
