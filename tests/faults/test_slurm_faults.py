"""SLURM jobs that expire, are killed or cancelled, or lose their client or their files."""

import os
import signal
import subprocess
import sys
import time

import pytest

import farcall

from support import slurm
from support.interruptions import kill_client
from support.processes import wait_until, write_script
from support.troubles import Counter, frozen

pytestmark = slurm.MARKS


@pytest.fixture(scope="module", autouse=True)
def shared(tmp_path_factory):
    with slurm.cluster(tmp_path_factory) as folder:
        yield folder


def test_a_checkpointing_task_outlives_its_job_and_one_that_cannot_is_told_why(tmp_path):
    counter = Counter(tmp_path)
    with farcall.Executor("slurm://short", journal=tmp_path / "run.farcall") as ex:
        future, hopeless = ex.submit(counter.task), ex.options(resources={"ssd": 1}).submit(time.sleep, 200)
        wait_until(lambda: len({pid for _, pid in counter.steps()}) > 1, 90)
        assert counter.finish(future) == 0
        words = str(hopeless.exception(120))
    assert "duration=" in words and "checkpoint" in words


@pytest.mark.parametrize("backend", ["slurm", ["local", "slurm"]], ids=["alone", "in a list"])
def test_a_job_killed_for_memory_is_replaced_by_a_larger_one(backend):
    def hungry():
        held = bytearray(b"x") * (400 << 20)
        time.sleep(3)
        return len(held) >> 20, int(os.environ["SLURM_MEM_PER_NODE"])

    with farcall.Executor(backend) as ex:
        used, given = ex.options(resources={"memory": "300 MiB", "ssd": 1}).submit(hungry).result(90)
    assert used == 400 and given >= 600


def test_scancel_moves_a_running_task_without_blame(tmp_path):
    counter = Counter(tmp_path)
    with farcall.Executor("slurm") as ex:
        future = ex.submit(counter.task)
        for number in range(1, 6):
            counter.process(number)
            subprocess.run(["scancel", *slurm.jobs()], check=True)
        counter.process(6)
        assert counter.finish(future) < 10


def test_a_frozen_job_is_replaced(tmp_path, caplog):
    import psutil

    counter = Counter(tmp_path)
    with farcall.Executor("slurm://pair") as ex:
        future = ex.submit(counter.task)
        child = psutil.Process(counter.process(1))
        with frozen(child.pid, child.ppid()):
            counter.process(2)
        counter.finish(future)
    assert "has stopped answering" in caplog.text


@pytest.mark.parametrize(("count", "jobs", "cpus"), [(30, 3, 8), (1, None, 1), (12, 3, 1), (3, 1, 1)])
def test_a_broken_node_fails_no_task(count, jobs, cpus):
    """SLURM fills node "one" first, so small jobs all land there."""

    def needs_a_sound_node(number):
        if os.environ["SLURMD_NODENAME"] == "one":
            os._exit(70)
        time.sleep(0.2)
        return number

    with farcall.Executor("slurm://pair", workers=jobs) as ex:
        tasks = ex.options(resources={"CPU": cpus}).array(needs_a_sound_node, range(count))
        assert list(tasks.results(120)) == [*range(count)]


@pytest.mark.parametrize(
    ("partition", "is_taken", "nodes"),
    [("pair", False, "one one two"), ("pair", True, "one one one"), ("main", False, "one one one")],
)
def test_a_task_that_always_crashes_still_gets_three_tries(tmp_path, monkeypatch, partition, is_taken, nodes):
    def crash(name):
        with open(tmp_path / name, "a") as file:
            print(os.environ["SLURMD_NODENAME"], file=file)
        os._exit(70)

    if is_taken:
        monkeypatch.setattr("farcall.backends.common.pool.planner.DOUBT_SECONDS", 3)
        subprocess.run(["sbatch", "-p", "pair", "-w", "two", "--exclusive", "--wrap", "sleep 600"], check=True)
    try:
        with farcall.Executor(f"slurm://{partition}") as ex:
            for name in "first", "second":
                assert "was lost 3 times" in str(ex.submit(crash, name).exception(60))
    finally:
        subprocess.run(["scancel", "--name=wrap"], check=True)
    assert (tmp_path / "first").read_text().split() == nodes.split()


def test_a_killed_client_without_a_journal_leaves_nothing(tmp_path, shared):
    kill_client("slurm", tmp_path)
    wait_until(lambda: not slurm.jobs() and not os.listdir(shared))


@pytest.mark.parametrize("ending", ["Ctrl-C", "its machine dies"])
def test_jobs_end_with_their_client(tmp_path, ending):
    import psutil

    source = """
        import pathlib, signal, time, farcall
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with farcall.Executor("slurm", shared_folder=".") as ex:
            task = lambda _: pathlib.Path("begun").touch() or time.sleep(600)
            list(ex.options(resources={"CPU": 8}).map(task, range(3)))
    """
    with subprocess.Popen([sys.executable, write_script(tmp_path, source)], cwd=tmp_path) as client:
        wait_until(lambda: (tmp_path / "begun").exists() and len(slurm.jobs()) > 1)
        if ending == "Ctrl-C":
            client.send_signal(signal.SIGINT)
        else:
            for process in [*psutil.Process(client.pid).children(recursive=True), client]:
                process.kill()
    wait_until(lambda: not slurm.jobs(), 0 if ending == "Ctrl-C" else 120)


def hiding(folder, seconds):
    """Shell lines for setup=, after which a job cannot see the run's folder for a while."""
    return f"""
        if [ -z "$HIDDEN" ]; then HIDDEN=1 exec unshare --mount bash "$0" "${{farcall_arguments[@]:1}}"; fi
        mount -t tmpfs none {folder}
        (sleep {seconds}; umount {folder}) &
    """


def test_files_that_reach_a_node_late_are_waited_for(tmp_path):
    with farcall.Executor("slurm", shared_folder=tmp_path, setup=hiding(tmp_path, 4)) as ex:
        assert ex.submit(len, bytes(3 << 20)).result(60) == 3 << 20


def test_a_folder_that_the_nodes_cannot_see_is_named(tmp_path):
    options = {"shared_folder": tmp_path, "setup": hiding(tmp_path, 30), "file_wait": 1}
    with pytest.raises(farcall.BackendError, match=r"shared.folder"), farcall.Executor("slurm", **options) as ex:
        ex.submit(abs, 1).result(90)
