"""The client's time and memory grow with the job, and what nobody can reach is freed."""

import gc
import os
import time
import weakref

import pytest

import farcall
from farcall.driver import retention
from farcall.journal.result_index import ResultIndex

from support import remote
from support.processes import PEAK_BYTES, run_script, wait_until

pytestmark = pytest.mark.slow

WORKLOADS = {
    "arrays": """
        arrays = [ex.array(abs, range(n, n + 5)) for n in range(count)]
        assert all(list(array.results()) == list(range(n, n + 5)) for n, array in enumerate(arrays))
    """,
    "requests": """
        futures = [ex.options(resources={"memory": 10**6 + n}).submit(abs, n) for n in range(count)]
        assert [future.result() for future in futures] == list(range(count))
    """,
    "failures": """
        array = ex.array(abs, ex.array(int, ["1", "x", "x"] * 3 * count))
        farcall.wait(array)
    """,
}


@pytest.mark.parametrize("journal", [None, "run.farcall"])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_ten_times_the_work_takes_the_driver_ten_times_the_steps(tmp_path, workload, journal):
    """Lines are counted, because time is not steady on a shared machine."""
    source = f"""
    import sys, threading, farcall
    def count_lines(frame, event, _):
        global lines
        lines += 1
        return count_lines
    threading.settrace(count_lines)
    for count in 60, 600:
      lines = 0
      with farcall.Executor(workers=1, progress=False, journal={journal!r} and f"{{count}}.farcall") as ex:
        {WORKLOADS[workload]}
      print(lines)
    """
    small, large = map(int, run_script(tmp_path, source).stdout.split())
    assert large < 14 * small


def test_tasks_with_distinct_requests_wait_their_turn_and_can_be_cancelled(tmp_path):
    with farcall.Executor(workers=1, progress=False) as ex:
        futures = [ex.options(resources={"memory": 3 * 10**n}).submit(time.sleep, 0.5) for n in range(3, 9)]
        futures += [ex.options(resources={"memory": 10**6 + n}).submit(abs, n) for n in range(500)]
        wait_until(futures[0].running)
        assert sum(not future.cancel() for future in futures) <= 2


@pytest.mark.parametrize("count", [30_000, pytest.param(1_000_000, marks=pytest.mark.large)])
def test_failed_tasks_keep_their_own_errors_in_little_memory(tmp_path, count):
    source = f"""
        import farcall
        def reject(n):
            raise ValueError(n)
        with farcall.Executor(workers=2, progress=False) as ex:
            farcall.wait(ex.array(reject, range(1000)))
            before = {PEAK_BYTES}
            array = ex.array(reject, range({count}))
            later = ex.array(abs, ex.array(abs, array))
            farcall.wait(later)
        for n in 0, 12_345, {count} - 1:
            assert array[n].exception().args == (n,) and later[n].exception().__cause__ is array[n].exception()
            assert str(later[n].exception()).endswith(f"because reject[{{n}}] failed: ValueError: {{n}}")
        print({PEAK_BYTES} - before)
    """
    done = run_script(tmp_path, source, env={"FARCALL_MEMORY_BUDGET": "1 MB"}, timeout=900)
    assert int(done.stdout) < 20e6


@pytest.mark.parametrize("journal", [False, True])
def test_objects_whose_code_was_submitted_are_freed(tmp_path, journal):
    class Model:
        def predict(self):
            return 1

    def use(as_closure):
        model = Model()
        assert ex.submit((lambda: model.predict()) if as_closure else model.predict).result() == 1
        return weakref.ref(model)

    with farcall.Executor(workers=1, journal=tmp_path / "run" if journal else None) as ex:
        references = [use(n % 2) for n in range(20)]
        wait_until(lambda: gc.collect() >= 0 and not any(reference() for reference in references))


@pytest.mark.parametrize("in_closure", [False, True])
def test_workers_free_the_residents_that_the_client_has_dropped(in_closure):
    def alive():
        import gc

        return sorted(obj["mark"] for obj in gc.get_objects() if type(obj) is dict and "tells it apart" in obj)

    def use(handle):
        ex.submit(*([lambda: len(handle)] if in_closure else [len, handle])).result()
        return handle

    def marked(mark):
        return {"mark": mark, "tells it apart": []}

    with farcall.Executor(workers=1) as ex:
        kept = [use(farcall.share(marked("kept"))), use(farcall.per_worker(marked, "kept too"))]
        for n in range(100):
            use(farcall.share(marked(f"dropped {n}")))
            use(farcall.per_worker(marked, "dropped"))
        wait_until(lambda: ex.submit(alive).result() == ["kept", "kept too"])
        assert len(kept) == 2


def test_a_shared_object_stays_while_tasks_may_use_it():
    with farcall.Executor(workers=1) as ex:
        counts = ex.array(
            lambda _, seen: time.sleep(0.1) or seen.append(1) or len(seen), range(10), seen=farcall.share([])
        )
        assert sorted(counts.results()) == list(range(1, 11))


@pytest.mark.parametrize("result_bytes", [10, 1_100_000])
def test_a_chain_on_a_remote_engine_does_not_keep_every_input(monkeypatch, result_bytes):
    monkeypatch.setattr(retention, "_MOST_LINEAGE", 1 << 20)
    monkeypatch.setattr("farcall.blobs.store._RECENT_COUNT", 1)
    remote.use(monkeypatch)

    def step(state, data):
        return bytes([state[0] + 1]) * result_bytes

    with farcall.Executor() as ex:
        array, future = ex.array(bytes, [1]), ex.submit(bytes, 1)
        for _ in range(30):
            array, future = (
                ex.array(step, array, data=os.urandom(1 << 20)),
                ex.submit(step, future, os.urandom(1 << 20)),
            )
        farcall.wait([array, future])
        wait_until(lambda: gc.collect() >= 0 and len(ex._run.engine.backend.stored) <= 12)
        assert array[0].result() == future.result() == bytes([30]) * result_bytes


def test_reopening_a_journal_keeps_no_old_keys(tmp_path):
    arrays = []
    for start in range(4):
        with farcall.Executor(workers=1, journal=tmp_path / "run") as ex:
            arrays.append(ex.array(abs, range(100 * start, 100 * start + 200)))
    gc.collect()
    assert not [obj for obj in gc.get_objects() if type(obj) is ResultIndex]
    assert list(arrays[-1].results()) == list(range(300, 500))
