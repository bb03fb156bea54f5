"""Tasks on a real SLURM go on when their script dies, and the next run adopts them."""

import contextlib
import random
import signal
import subprocess
import time

import pytest

import farcall

from support import slurm
from support.outliving import Study, check_adoption
from support.processes import wait_until

pytestmark = slurm.MARKS


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with slurm.cluster(tmp_path_factory) as folder:
        yield folder


@pytest.fixture
def study(shared, tmp_path):
    with contextlib.closing(Study(tmp_path, "slurm://?workers=2")) as made:
        yield made
    assert (slurm.jobs(), list(shared.iterdir())) == ([], [])


def test_the_next_run_waits_for_running_tasks_and_uses_their_jobs(study, tmp_path, monkeypatch):
    submissions = slurm.intercept(monkeypatch, tmp_path, "sbatch")

    def look_without_a_script():
        assert "2 running, 1 queued" in study.command("status").stdout
        # A stack is a moment old, so the first may show the task being loaded.
        wait_until(lambda: "in begin" in study.command("stack", "solve[1]").stdout, 60)
        assert study.command("logs", "solve[1]").stdout == "solving 1\n"
        assert "not collected" in study.command("forget", "solve", status=2).stderr
        before.extend(submissions())

    before = []
    check_adoption(study, between=look_without_a_script)
    assert submissions() == before


@pytest.mark.large
def test_concurrent_tasks_are_adopted_and_count_against_their_limit(study):
    body = """
    with executor() as ex:
        print(json.dumps(list(ex.options(concurrency=5).map(solve, range(8)))), file=open("answer.log", "w"))
    """
    study.killed_after(5, body)
    study.wait_for(running=5, queued=0, ended=0)
    script = study.start(body)
    study.wait_until_adopted(5)
    assert study.starts() == list("01234") and len(slurm.jobs()) == 1
    study.open_gate()
    assert study.answer(script) == [10 * number for number in range(8)]
    assert study.starts() == list("01234567")


def test_a_job_that_was_queued_is_used_and_one_of_other_variables_is_not(study):
    body = """
    def where():
        return os.environ["SLURM_JOB_ID"], os.environ["MODE"]

    with executor() as ex:
        print(json.dumps(ex.options(reuse=False).submit(where).result()), file=open("answer.log", "w"))
    """
    for mode, is_used in ("old", True), ("new", False):
        subprocess.run(["scontrol", "update", "PartitionName=main", "State=DOWN"], check=True)
        first = study.start(body, env={"MODE": "old"})
        wait_until(lambda: slurm.jobs() and "is pending" in study.status()["waiting"])
        study.kill(first, with_helpers=True)
        (queued,) = slurm.jobs()
        second = study.start(body, env={"MODE": mode, "SSH_TTY": "/dev/pts/9"})
        wait_until(lambda: "is pending" in study.status()["waiting"])
        subprocess.run(["scontrol", "update", "PartitionName=main", "State=UP"], check=True)
        job, seen = study.answer(second)
        assert (job == queued, seen) == (is_used, mode)


def test_every_task_starts_once_through_kills_at_random_moments(study):
    body = """
    def prepare(n):
        with begin(f"prepare {n}", gate=None):
            time.sleep(2.5)
            pathlib.Path(f"deck{n}.txt").write_text(str(n))
        return pathlib.Path(f"deck{n}.txt")

    def simulate(deck):
        n = int(deck.read_text())
        with begin(f"simulate {n}", gate=None):
            time.sleep(2.5)
        return bytes([n]) * 2_000_000

    def total(fields):
        with begin("total", gate=None):
            return [field[-1] for field in fields]

    with executor() as ex:
        answer = ex.submit(total, ex.array(simulate, ex.array(prepare, range(6)))).result()
        print(json.dumps(answer), file=open("answer.log", "w"))
    """
    rng, kills = random.Random(26), 0
    while True:
        script = study.start(body)
        with contextlib.suppress(subprocess.TimeoutExpired):
            script.wait(rng.uniform(0.5, 4 + kills / 4))
            break
        study.kill(script, with_helpers=rng.random() < 0.5)
        kills += 1
        time.sleep(rng.choice([0, 0, 3]))
    assert study.answer(script) == list(range(6))
    assert study.starts() == [f"{name} {n}" for name in ("prepare", "simulate") for n in range(6)] + ["total"]
    assert kills >= 3


def test_a_task_that_an_edit_replaces_is_stopped_before_its_replacement_starts(study):
    study.killed_after(2)
    script = study.start(edit=("return n * factor", "return n * factor + 1"))
    wait_until(lambda: len(study.starts()) == 4)
    study.open_gate()
    assert study.answer(script) == [1, 11, 21]
    assert study.starts() == ["0", "0", "1", "1", "2"]
    assert "solve[0] of an earlier run is stopped" in study.output()


def test_cancel_records_what_has_finished_and_leaves_nothing(study, shared):
    body = """
    def work(n):
        with begin(n, gate="gate" if n < 2 else None):
            time.sleep(600 if n == 2 else 0)
            return n

    with executor() as ex:
        list(ex.map(work, range(3)))
    """
    study.killed_after(2, body, queued=1)
    study.open_gate()
    study.wait_for(running=1, queued=0, ended=2)
    assert "recorded 2 results" in study.command("cancel").stderr
    assert (slurm.jobs(), list(shared.iterdir())) == ([], [])
    assert dict(farcall.read_journal(study.folder / "run.farcall")["work"]) == {0: 0, 1: 1}
    assert study.status()["done"] == 2


def test_a_crash_stops_nothing_but_an_interrupt_stops_all(study):
    study.killed_after(2, queued=1)
    for typo in "ex.mapp", "sys.exit(1) or ex.map":
        assert study.start(edit=("ex.map", typo)).wait(60) == 1
        study.wait_for(running=2, queued=1)
    script = study.start()
    study.wait_until_adopted(2)
    script.send_signal(signal.SIGINT)
    assert script.wait(60) == -signal.SIGINT
    assert study.starts() == ["0", "1"]
    assert slurm.jobs() == []


def test_a_task_goes_on_from_the_checkpoint_that_it_saved_without_a_script(study, shared):
    body = """
    def train():
        if state := farcall.restore():
            return state
        with begin("train"):
            while True:
                farcall.checkpoint("after the kill")
                time.sleep(0.1)

    with executor() as ex:
        print(json.dumps(ex.submit(train).result()), file=open("answer.log", "w"))
    """
    study.killed_after(1, body)
    study.open_gate()
    wait_until(lambda: any(b"c1" in path.read_bytes() for path in shared.glob("*/progress/*[0-9]")))
    subprocess.run(["scancel", "--signal=KILL", "--full", *slurm.jobs()], check=True)
    assert study.answer(study.start(body)) == "after the kill"


def test_a_new_journal_at_the_same_path_first_stops_the_tasks_of_the_deleted_one(study):
    study.killed_after(2)
    subprocess.run("rm -r run.farcall*", shell=True, cwd=study.folder, check=True)
    script = study.start()
    wait_until(lambda: len(study.starts()) == 4)
    study.open_gate()
    assert study.answer(script) == [0, 10, 20]
    assert study.starts() == ["0", "0", "1", "1", "2"]
