"""Tasks that are killed for memory. The kills are the tests' own, so that the machine's memory is left alone."""

import os
import subprocess
import sys
import time

import pytest

import farcall
from farcall.planning.losses import larger_request
from farcall.system import processes

from support import fleet

MB = 1 << 20


@pytest.mark.parametrize(
    ("request_", "peak", "offer", "obtainable", "expected"),
    [
        ({"CPU": 1, "memory": 100}, 90, {"CPU": 4, "memory": 1000}, 0, {"CPU": 1, "memory": 200}),
        ({"CPU": 1, "memory": 300}, 320, {"CPU": 4, "memory": 9000}, 0, {"CPU": 1, "memory": 600}),
        ({"CPU": 1, "memory": 300}, 800, {"CPU": 4, "memory": 9000}, 0, {"CPU": 1, "memory": 2048}),
        ({"CPU": 1}, 150, {"CPU": 4, "memory": 1000}, 0, {"CPU": 1, "memory": 256}),
        ({"CPU": 1, "memory": 600}, 500, {"CPU": 4, "memory": 1000}, 0, {"CPU": 4, "memory": 1000}),
        ({"CPU": 4, "memory": 1000}, 999, {"CPU": 4, "memory": 1000}, 0, None),
        ({"CPU": 1}, 0, {"CPU": 4}, 0, {"CPU": 2}),
        ({"CPU": 1}, 150, {"CPU": 4}, 0, {"CPU": 2}),
        ({"CPU": 1, "memory": 100}, 100, {"CPU": 1, "memory": 100}, 150, {"CPU": 1, "memory": 150}),
    ],
)
def test_what_is_asked_for_next(request_, peak, offer, obtainable, expected):
    assert larger_request(tuple(request_.items()), peak, [offer], obtainable) == (expected and tuple(expected.items()))


@pytest.mark.slow
def test_a_task_and_its_stage_get_more_until_it_is_enough(monkeypatch, tmp_path):
    opened = fleet.use(monkeypatch, ["a"], slots=4, totals={"CPU": 4, "memory": 1000 * MB})

    def hungry(n):
        held = b"x" * (150 * MB)
        time.sleep(0.3)
        if n == 0 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), 9)
        return len(held) // MB, os.environ["OMP_NUM_THREADS"]

    with farcall.Executor() as ex:
        modest = ex.options(resources={"memory": 100 * MB})
        assert list(modest.map(hungry, range(12))) == [(150, "1")] * 12
        assert opened[0].batches[-1].resources == {"CPU": 1, "memory": 256 * MB}
        assert modest.submit(abs, -1).result() == 1
        assert opened[0].batches[-1].resources["memory"] == 100 * MB


@pytest.mark.slow
def test_the_last_error_says_that_it_was_memory_and_how_much(monkeypatch, tmp_path):
    kills = tmp_path / "kills"
    kills.touch()
    monkeypatch.setattr(processes, "memory_kills", lambda: len(kills.read_text().split()))

    def hungry():
        held = b"x" * (200 * MB)
        time.sleep(0.3)
        with kills.open("a") as file:
            print(os.environ["OMP_NUM_THREADS"], file=file)
        os.kill(os.getpid(), 9)
        return held

    with farcall.Executor(workers=2, resources={"memory": "1 GB"}) as ex:
        error = ex.submit(hungry).exception(60)
        assert ex.submit(abs, -1).result(60) == 1
    assert isinstance(error, farcall.WorkerLost)
    assert "memory ran out (it had reached 0.2" in str(error) and "memory: 1 GB" in str(error)
    assert set(kills.read_text().split()) == {"1"}


@pytest.mark.slow
def test_a_stage_has_the_peak_of_its_own_tasks_and_their_children():
    def with_program(_):
        held = b"x" * (100 * MB)
        subprocess.run([sys.executable, "-c", f"import time; held = b'x' * {100 * MB}; time.sleep(1.5)"], check=True)
        return len(held)

    with farcall.Executor(workers=1) as ex:
        arrays = []
        for task in with_program, lambda _: len(b"x" * (80 * MB)), lambda _: time.sleep(0.05):
            arrays.append(ex.array(task, [1]))
            assert not arrays[-1].failures()
    both, brief, small = (array._stage.tally for array in arrays)
    assert 200 * MB < both.peak_memory < 300 * MB and both.longest >= 1.5
    assert 80 * MB < brief.peak_memory < 150 * MB and small.peak_memory < 60 * MB
