"""Tasks that save their state, on local processes and on workers that end."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

import pytest

import farcall
from farcall.backends import BatchLost

from support import fleet
from support.processes import wait_until

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def ex():
    with farcall.Executor(workers=2) as ex:
        yield ex


def noting(path):
    def note(value):
        with open(path, "a") as file:
            print(value, file=file)

    return note


def noted(path):
    return path.read_text().split() if path.exists() else []


def counter(path, steps):
    """A task of 20 ms steps. It notes the step that it starts from, and returns the sum of all steps."""
    note = noting(path)

    def count(_=None):
        step, total = farcall.restore((0, 0))
        note(step)
        while step < steps:
            time.sleep(0.02)
            step, total = step + 1, total + step
            farcall.checkpoint((step, total))
        return total

    return count


def test_outside_a_task_they_do_nothing():
    assert farcall.checkpoint(socket) is None and farcall.restore() is None and farcall.restore(default=3) == 3


def test_a_state_that_cannot_be_packed_raises_there(ex):
    def task(_):
        with pytest.raises(farcall.PackError, match=r"the checkpoint\['rows'\]"):
            farcall.checkpoint({"rows": (row for row in [1])})
        return "went on"

    assert list(ex.map(task, range(5))) == ["went on"] * 5


def test_short_tasks_save_nothing(ex):
    class Counted:
        packed = 0

        def __reduce__(self):
            Counted.packed += 1
            return int, ()

    def task():
        state, began = Counted(), time.monotonic()
        for _ in range(1000):
            farcall.checkpoint(state)
        return Counted.packed, time.monotonic() - began

    packed, seconds = ex.submit(task).result()
    assert packed == 1 or seconds > 1


@slow
def test_progress_resets_blame_and_the_checkpoint_goes_with_success(ex):
    def task():
        lives = farcall.restore(0)
        if lives < 5:
            time.sleep(1.05)
            farcall.checkpoint(lives + 1)
            os._exit(1)
        return lives

    assert ex.submit(task).result(60) == 5
    wait_until(lambda: not list(ex._run.store.folder.glob("r*-c*")))


@slow
@pytest.mark.parametrize("restores", [True, False])
def test_saving_the_same_state_again_is_not_progress(ex, restores):
    def task():
        state = farcall.restore(set("abcdefgh")) if restores else os.urandom(8)
        time.sleep(1.05)
        farcall.checkpoint(state)
        os._exit(1)

    assert isinstance(ex.submit(task).exception(60), farcall.WorkerLost)


@slow
def test_a_retry_goes_on_too_and_rows_have_their_own(ex):
    def task(row):
        if (state := farcall.restore()) is None:
            time.sleep(1.05)
            farcall.checkpoint(-row)
            raise OSError
        return state

    assert list(ex.options(retries=1).map(task, range(1, 4), timeout=60)) == [-1, -2, -3]


@slow
def test_cheap_states_are_saved_every_second_and_dear_ones_within_their_share(ex):
    def task(cost, seconds):
        times = []

        class State:
            def __reduce__(self):
                times.append(time.monotonic())
                time.sleep(cost)
                return int, (len(times),)

        began = time.monotonic()
        while time.monotonic() < began + seconds:
            farcall.checkpoint(State())
            time.sleep(0.005)
        return len(times) - 1

    cheap, dear = ex.submit(task, 0, 6.5), ex.submit(task, 0.1, 6.5)
    assert 3 <= cheap.result() <= 6 and 1 <= dear.result() <= 2


def test_sigterm_makes_it_save_and_move_without_blame(ex, tmp_path):
    note = noting(tmp_path / "starts")

    def task():
        note(step := farcall.restore(0))
        farcall.checkpoint(step)
        if step < 6:
            os.kill(os.getpid(), signal.SIGTERM)
            farcall.checkpoint(step + 1)
            note("went on")
        return step

    assert ex.submit(task).result(60) == 6
    assert noted(tmp_path / "starts") == list("0123456")


@slow
def test_a_task_longer_than_any_worker_lives_finishes(monkeypatch, tmp_path):
    fleet.use(monkeypatch, ["a"], lifetime=2)
    with farcall.Executor() as ex:
        assert ex.submit(counter(tmp_path / "starts", 250)).result(120) == sum(range(250))
    starts = list(map(int, noted(tmp_path / "starts")))
    assert len(starts) >= 3 and starts == sorted(starts)


@slow
def test_a_task_that_can_never_fit_says_so(monkeypatch, tmp_path):
    fleet.use(monkeypatch, ["a"], lifetime=2)
    note = noting(tmp_path / "starts")
    with farcall.Executor() as ex:
        with pytest.raises(farcall.WorkerLost, match=r"time limit of 2 s.*never finish.*duration=.*checkpoint"):
            ex.submit(lambda: note(1) or time.sleep(60)).result(120)
        assert len(noted(tmp_path / "starts")) <= 4
        with pytest.raises(farcall.ResourceError, match=r"3600 s, but workers end after 2 s"):
            ex.options(duration="1h").submit(abs, 1).result(60)
        assert ex.options(duration=1).submit(abs, -1).result(60) == 1


@slow
def test_a_large_state_outlives_a_worker_that_vanishes(monkeypatch):
    workers = fleet.use(monkeypatch, ["a", "b"])

    def task():
        if (state := farcall.restore()) is not None:
            return state == bytes(range(256)) * 40_000
        while True:
            farcall.checkpoint(bytes(range(256)) * 40_000)
            time.sleep(0.01)

    with farcall.Executor() as ex:
        future = ex.submit(task)
        wait_until(lambda: future._need.checkpoints)
        workers[0].lose_all(BatchLost("it vanished", worker="a"))
        assert future.result(60) is True


SCRIPT = """
import enum, os, sys, time, dataclasses, farcall

class Phase(enum.Enum):
    WARM, HOT = 1, 2

@dataclasses.dataclass
class State:
    phase: Phase

def simulate(case):
    state = farcall.restore()
    while state is None and "GO_TOKEN" not in os.environ:
        farcall.checkpoint(State(Phase.HOT))
        time.sleep(0.01)
    return state == State(Phase.HOT), case

with farcall.Executor(journal="run.farcall", workers=1) as ex:
    array = ex.array(simulate, sys.argv[1:])
    while not array._stage.checkpoints and not array._stage.finished:
        time.sleep(0.01)
    if not array._stage.finished and not os.path.exists("resuming"):
        time.sleep(1.5)
        print("saved", flush=True)
    print(*array.results())
"""


@slow
@pytest.mark.parametrize(("case", "expected"), [("same", "(True, 'same')"), ("other", "(False, 'other')")])
def test_after_a_killed_client_it_goes_on_with_the_scripts_own_classes_unless_its_key_changed(tmp_path, case, expected):
    (tmp_path / "job.py").write_text(SCRIPT)
    command = [sys.executable, "job.py"]
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(subprocess.Popen([*command, "same"], cwd=tmp_path, stdout=subprocess.PIPE))
        stack.callback(client.kill)
        assert client.stdout.readline() == b"saved\n"
    (tmp_path / "resuming").touch()
    printed = subprocess.check_output([*command, case], cwd=tmp_path, env={**os.environ, "GO_TOKEN": "1"}, timeout=60)
    assert printed.decode().strip() == expected


@slow
@pytest.mark.parametrize("ending", ["raises", "returns", "saves"])
def test_nothing_counts_that_comes_of_a_program_which_the_jobs_sigterm_has_stopped(ex, tmp_path, ending):
    def solve(is_cancelled):
        legs = farcall.restore([])
        farcall.checkpoint(legs)
        while len(legs) < (2 if ending == "saves" else 1):
            program = "echo whole"
            if is_cancelled and not (tmp_path / "cancelled").exists():
                (tmp_path / "cancelled").touch()
                handler = "" if ending == "raises" else "trap 'echo half; exit 0' TERM;"
                program = f"{handler} kill {os.getpid()} $$; {program}"
            legs.append(subprocess.check_output(["sh", "-c", program]))
            if ending == "saves":
                farcall.checkpoint(legs)
        return legs

    assert ex.submit(solve, True).result(60) == solve(False)
    assert (tmp_path / "cancelled").exists()
