"""The client is killed or interrupted, on the local back end."""

import os
import random
import re
import signal
import time

import pytest

import farcall

from support.interruptions import is_running
from support.processes import run_script, wait_until
from support.resuming import Job

pytestmark = pytest.mark.slow

WORKERS = 2

SEARCH = """
    import itertools

    def draw(kind, x):
        ran(kind, x)
        time.sleep(0.06)  # Longer than a batch may take, so each task goes alone.
        return noise(), bytes(2 << 20 if x == 3 else 0)

    def twin(*_):
        ran("twin")
        time.sleep(0.06)
        return (noise(),)

    def follow(x, drawn):
        return drawn[0] + draw("follow", x)[0],

    def see(name, value):
        os.write(1, f"{name} {value[0]}\\n".encode())

    with farcall.Executor(workers=2, journal="run.farcall") as ex:
        first = ex.array(draw, ["array"] * 8, range(8))
        futures = [*first, *ex.array(follow, range(8), first), *ex.array(twin, [0] * 6), *ex.array(twin, [0] * 6)]
        futures += [ex.submit(twin) for _ in range(6)]
        futures += [ex.submit(follow, x, ex.submit(draw, "submit", x)) for x in range(8, 12)]
        for number, future in enumerate(futures):
            future.add_done_callback(lambda future, number=number: see(number, future.result()))
        for x, value in enumerate(ex.map(draw, itertools.repeat("stream"), range(8), buffersize=3)):
            see(f"stream{x}", value)
"""
TASKS, SEEN = 50, 46


@pytest.mark.parametrize("seed", range(4))
def test_after_each_kill_only_tasks_in_flight_run_again(tmp_path, seed):
    job, rng = Job(tmp_path), random.Random(seed)
    seen, starts, kills = {}, 0, 4
    for attempt in range(kills + 1):
        with job.start(SEARCH) as client:
            if attempt == 0:
                wait_until((tmp_path / "run.farcall.values").exists)
            elif attempt < kills:
                enough = rng.randrange(3, 12)
                wait_until(lambda: len(job.ran()) >= enough or client.poll() is not None)  # noqa: B023
            if attempt < kills:
                time.sleep(rng.uniform(0, 0.06))
                client.kill()
            stdout, stderr = client.communicate(timeout=60)
        assert "farcall" not in re.sub("`farcall keep .*`", "", stderr)
        for name, value in map(str.split, stdout.splitlines()):
            assert seen.setdefault(name, value) == value, name
        wait_until(lambda: not os.listdir(tmp_path / ".scratch"))
        starts += len(job.ran())
    assert client.returncode == 0, stderr
    assert len(set(seen.values())) == len(stdout.splitlines()) == SEEN
    assert TASKS <= starts <= TASKS + (kills - 1) * 2 * WORKERS
    assert sum(map(len, farcall.read_journal(job.journal).values())) == TASKS


def test_an_unfinished_call_does_not_take_its_twins_result(tmp_path):
    source = """
        def draw(_):
            try:
                os.close(os.open("slow", os.O_CREAT | os.O_EXCL))
            except FileExistsError:
                return noise()
            ran("stuck")
            time.sleep(600)

        with farcall.Executor(workers=2, journal="run.farcall") as ex:
            first = ex.array(draw, [0])
            while not os.path.exists("slow"):
                time.sleep(0.01)
            print(repr(ex.array(draw, [0])[0].result()), flush=True)
    """
    job = Job(tmp_path)
    with job.start(source) as client:
        before = client.stdout.readline()
    assert job.run(source).value == before.strip("'\n")


STUCK = """
    import ctypes, signal, subprocess

    def quick(x): ran("quick"); return x

    def stuck():
        if not os.path.exists("open"):
            ran("pids", os.getpid(), subprocess.Popen(["sleep", "600"]).pid)
            ctypes.PyDLL(None).sleep(600)
        return "through"

    def submit(ex):
        assert list(ex.map(quick, range(3))) == [0, 1, 2]
        future = ex.submit(stuck)
        future.add_done_callback(lambda future: future.cancelled() or print(repr(future.result())))
        ran("waiting")
        return future

    signal.signal(signal.SIGINT, signal.default_int_handler)
    ex = farcall.Executor(workers=1, journal="run.farcall")
"""
MOMENTS = {
    "result in a block": "with ex: submit(ex).result()",
    "end of a block": "with ex: submit(ex)",
    "result": "submit(ex).result()",
    "shutdown": "submit(ex); ex.shutdown()",
    "exit": "submit(ex)",
}


@pytest.mark.parametrize(
    ("number", "moment"),
    [
        *((signal.SIGINT, moment) for moment in MOMENTS),
        (signal.SIGKILL, "result"),
        (signal.SIGTERM, "result in a block"),
        *((signal.SIGTERM, moment) for moment in list(MOMENTS)[1:]),
    ],
)
def test_a_signal_stops_everything_and_the_run_resumes(tmp_path, number, moment):
    job, source = Job(tmp_path), f"{STUCK}    {MOMENTS[moment]}"
    with job.start(source) as client:
        wait_until(lambda: len(job.ran()) == 5)
        pids = job.ran()[0].split()[1:]
        assert all(map(is_running, pids))
        client.send_signal(number)
        # Python ignores the interruption of an exit handler when it sets the status.
        assert client.wait(5) == -number or moment == "exit"
    wait_until(lambda: not any(map(is_running, pids)) and not os.listdir(tmp_path / ".scratch"), 5)
    (tmp_path / "open").touch()
    assert job.run(source) == ("through", ["waiting"], "")


def test_a_frozen_janitor_does_not_hold_up_the_end(tmp_path):
    source = """
    import os, psutil, farcall
    with farcall.Executor(workers=1) as ex:
        janitor = next(each for each in psutil.Process().children() if os.path.isdir(each.cmdline()[-1]))
        folder = janitor.cmdline()[-1]
        janitor.suspend()
    print(janitor.is_running(), os.path.exists(folder))
    """
    assert run_script(tmp_path, source).stdout.split() == ["False", "False"]
