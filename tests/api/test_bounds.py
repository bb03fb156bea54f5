"""Batching, sending once, and freeing."""

import collections
import os
import pickle
import time

import pytest

import farcall
from farcall.backends.local import LocalBackend
from farcall.protocol.batches import MAX_PAYLOAD, Order
from farcall.protocol.requests import Request

from support.processes import PEAK_BYTES, run_script, wait_until


@pytest.fixture
def batches(monkeypatch):
    """Every batch that reaches the back end."""
    seen, submit = [], LocalBackend.submit
    monkeypatch.setattr(LocalBackend, "submit", lambda self, batch: seen.append(batch) or submit(self, batch))
    return seen


def task_counts(batches):
    return [Request.decode(Order.decode(batch.payload).request).size for batch in batches]


def result_files(ex):
    return [path for path in ex._run.store.folder.iterdir() if path.name.startswith("r")]


def test_small_tasks_are_batched_and_long_ones_go_alone(ex, batches):
    assert sum(ex.map(abs, range(200_000))) == sum(range(200_000))
    assert len(batches) < 200
    batches.clear()
    assert [future.result() for future in [ex.submit(abs, n) for n in range(5000)]] == list(range(5000))
    assert len(batches) < 1000
    batches.clear()
    farcall.wait([ex.array(time.sleep, [0.1] * 4), *[ex.submit(time.sleep, 0.1) for _ in range(4)]])
    assert task_counts(batches) == [1] * 8


def test_slow_tasks_behind_quick_ones_spread_out(ex):
    def task(n):
        if n >= 20_000:
            time.sleep(0.3)
        return os.getpid()

    assert sorted(collections.Counter(list(ex.map(task, range(20_006)))[-6:]).values()) in ([3, 3], [2, 4])


def test_a_function_that_was_quick_in_one_map_is_batched_in_the_next_and_may_turn_out_slow(ex, batches, tmp_path):
    def task(n, folder):
        if n < 2 and folder:  # These two go in one batch, and neither can end before the other has begun.
            (folder / str(n)).touch()
            wait_until((folder / str(n ^ 1)).exists)
        return n

    def is_batched():
        batches.clear()
        assert list(ex.map(task, range(4), [None] * 4)) == [0, 1, 2, 3]
        return task_counts(batches) == [2, 2]

    assert not is_batched()
    wait_until(is_batched)
    assert list(ex.map(task, range(4), [tmp_path] * 4, timeout=60)) == [0, 1, 2, 3]


def test_the_tasks_of_a_new_map_are_followed_one_by_one_however_quick_the_last_was(ex, batches):
    assert sum(ex.map(abs, range(200_000))) == sum(range(200_000))
    batches.clear()
    assert list(ex.map(abs, [-1, -2])) == [1, 2]
    assert Request.decode(Order.decode(batches[0].payload).request).tracked


def test_equal_content_is_one_blob_whatever_surrounds_it(ex, batches):
    table, words = os.urandom(1 << 20), [str(n) for n in range(50_000)]
    weights = os.urandom(100_000)
    for n in range(5):
        sizes = ex.submit(
            lambda *args: [len(weights), *map(len, args)], {"n": n, "t": table[:-1] + table[-1:]}, [n], list(words)
        )
        assert sizes.result() == [100_000, 2, 1, 50_000]
    of_the_world = {blob.name for blob in ex._run.packer.world.current().blobs}
    assert len({name for batch in batches for name in batch.blobs} - of_the_world) <= 4
    assert max(len(batch.payload) for batch in batches) < 10_000


def test_messages_stay_bounded(ex, batches):
    parts = ex.array(bytes, [900_000] * 30)
    assert ex.submit(lambda all_parts: sum(map(len, all_parts)), parts[:]).result() == 27_000_000
    assert sum(ex.map(len, parts)) == 27_000_000
    assert [n.bit_length() for n in ex.map(lambda n: 1 << n, [3, 10**8, 4])] == [4, 10**8 + 1, 5]
    assert max(len(batch.payload) for batch in batches) <= MAX_PAYLOAD


def test_a_large_array_is_mapped_and_private_to_each_task(ex):
    numpy = pytest.importorskip("numpy")

    def spoil(_, data):
        before, base = data[0], data
        data[0] += 1
        while (parent := getattr(base, "base", getattr(base, "obj", None))) is not None:
            base = parent
        return before, type(base).__name__

    data = numpy.zeros(1_000_000)
    array, future = ex.array(spoil, range(10), data=data), ex.submit(spoil, 0, data)
    data[0] = 7
    assert {*array.results(), future.result()} == {(0, "mmap")}


def test_results_that_nobody_can_reach_are_freed(ex):
    future = ex.submit(bytes, 2 << 20)
    following = ex.submit(len, ex.submit(bytes, 2 << 20))
    lengths = ex.array(len, ex.array(bytes, [2 << 20] * 20))
    assert farcall.wait([future, following, lengths], 60).not_done == set()
    wait_until(lambda: len(result_files(ex)) == 1)
    del future
    wait_until(lambda: not result_files(ex))
    assert set(lengths.results()) == {following.result()}


MEMORY = f"""
    import farcall, os, itertools
    def megabytes():
        return {PEAK_BYTES} / 2**20
"""


def test_kept_results_spill_past_the_budget(tmp_path):
    source = f"""{MEMORY}
    with farcall.Executor(workers=2) as ex:
        array = ex.array(lambda n: bytes([n % 256]) * 100_000, range(2000))
        futures = [ex.submit(lambda n: bytes([n % 256]) * 100_000, n) for n in range(2000)]
    for values in array.results(), (future.result() for future in futures):
        assert all(value == bytes([n % 256]) * 100_000 for n, value in enumerate(values))
    print(megabytes())
    """
    assert float(run_script(tmp_path, source, env={"FARCALL_MEMORY_BUDGET": "10 MB"}).stdout) < 200


def test_an_endless_map_runs_in_constant_memory(tmp_path):
    source = f"""{MEMORY}
    with farcall.Executor(workers=2, progress=False) as ex:
        results = ex.map(str, itertools.count(), buffersize=5000)
        for _ in range(2):
            assert sum(1 for _ in itertools.islice(results, 300_000)) == 300_000
            print(megabytes())
    """
    first, second = map(float, run_script(tmp_path, source).stdout.split())
    assert second - first < 3


def test_a_large_result_is_private_to_each_reader(ex):
    numpy = pytest.importorskip("numpy")
    ranges = ex.array(numpy.arange, [1 << 20])
    (first,), (second,) = ranges.results(), ranges.results()
    first += 1
    assert (second == numpy.arange(1 << 20)).all() and (first == second + 1).all()
    assert ex.submit(numpy.sum, first).result() == first.sum()
    buffer = ex.submit(lambda: pickle.PickleBuffer(numpy.arange(1 << 20))).result()
    assert type(buffer) is bytearray and buffer == second.tobytes()
