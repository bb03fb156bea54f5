"""Dask workers that are broken, frozen, busy with somebody else's task, or leaving."""

import asyncio
import ctypes
import os
import time

import pytest

import farcall

from support import dask as engine
from support.processes import wait_until
from support.troubles import BROKEN, Counter, crashes_on_a_broken_node, frozen, losses

psutil = pytest.importorskip("psutil")
pytest.importorskip("distributed")
pytestmark = [pytest.mark.engine, pytest.mark.slow]

from farcall.backends.dask import internals  # noqa: E402
from farcall.backends.dask.backend import DaskBackend  # noqa: E402
from farcall.backends.dask.connection import DaskConnection  # noqa: E402

SIZE = 3_000_000


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("farcall.backends.dask.connection.SILENCE_SECONDS", 3)


@pytest.fixture(scope="module")
def scheduler():
    with engine.cluster(0, env={"DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "0"}) as cluster:
        yield cluster


@pytest.fixture
def cluster(scheduler):
    """Without workers. They are killed after the test."""
    yield scheduler
    while scheduler.workers:
        scheduler.kill(scheduler.workers.pop())


def start(cluster, *workers):
    started = [cluster.add_worker(**worker) for worker in workers]
    cluster.wait_for_workers()
    return started


def worker_of(cluster, pid):
    ancestors = {parent.pid for parent in psutil.Process(pid).parents()}
    return next(worker for worker in cluster.workers if worker.pid in ancestors)


def test_a_broken_worker_is_set_aside(cluster, tmp_path, caplog):
    _, broken = start(cluster, {}, {"env": BROKEN})
    with farcall.Executor(cluster.url) as ex:
        assert list(ex.array(crashes_on_a_broken_node(tmp_path), range(30)).results()) == list(range(30))
    assert 0 < len(os.listdir(tmp_path)) < 15
    assert cluster.address_of(broken) in caplog.text


def test_batches_go_round_the_workers_that_they_must_avoid(monkeypatch):
    submit, avoided = DaskBackend.submit, []

    def avoiding(backend, batch):
        batch.avoid = avoided
        return submit(backend, batch)

    monkeypatch.setattr(DaskBackend, "submit", avoiding)
    with engine.local_cluster(n_workers=2, threads_per_worker=1) as local, farcall.Executor(local) as ex:
        bad, good = local.workers.values()
        avoided.append(bad.address)
        futures = [ex.submit(time.sleep, 0.3) for _ in range(4)]
        farcall.wait(futures)
        assert (bad.state.executed_count, good.state.executed_count > 1) == (0, True)
        # It must not wait for ever once only the avoided worker is left.
        local.sync(good.close)
        assert ex.submit(abs, -1).result(30) == 1


def test_a_frozen_worker_loses_its_batches_and_results_and_is_tidied_when_it_wakes(
    cluster, tmp_path, impatient, monkeypatch, caplog
):
    def make(i):
        time.sleep(0.2)
        return bytes([i]) * SIZE

    stopped, _ = start(cluster, {}, {})
    lost = losses(monkeypatch, DaskBackend)
    with cluster.client() as client:
        ex = farcall.Executor(cluster.url)
        made = ex.array(make, range(6))
        farcall.wait([made])
        assert client.has_what()[cluster.address_of(stopped)]
        with frozen(stopped.pid):
            waits = [ex.submit(time.sleep, 0.2) for _ in range(3)]
            wait_until(lambda: any(future.done() for future in waits))
            used = ex.array(lambda data, given: (time.sleep(0.2), data[-1] + len(given))[1], made, given=bytes(SIZE))
            assert [data[0] for data in made.results()] == list(range(6))
            assert list(used.results()) == [SIZE + i for i in range(6)]
            assert [future.result(30) for future in waits] == [None] * 3
            began = time.monotonic()
            ex.shutdown()
            assert time.monotonic() - began < 15
        assert f"{cluster.address_of(stopped)} has not answered" in caplog.text
        assert cluster.address_of(stopped) in {error.worker for error in lost}
        assert all(error.blameless or error.missing for error in lost)
        wait_until(lambda: engine.remains(client) == cluster.leftovers() == [])


def test_the_only_worker_keeps_its_task_while_frozen_and_is_used_again(cluster, tmp_path, impatient, caplog):
    (worker,) = start(cluster, {})
    counter = Counter(tmp_path)
    with farcall.Executor(cluster.url) as ex:
        future = ex.submit(counter.task)
        counter.process(1)
        with frozen(worker.pid):
            wait_until(lambda: "has not answered" in caplog.text)
            later = ex.submit(abs, -1)
        wait_until(lambda: "answers again" in caplog.text)
        assert (counter.finish(future), later.result(30)) == (0, 1)
    assert len({pid for _, pid in counter.steps()}) == 1


def test_a_dask_task_that_holds_the_gil_costs_no_work(cluster, tmp_path, impatient, caplog):
    def hold_the_gil():
        return ctypes.PyDLL(None).sleep(8)

    start(cluster, {"threads": 3, "resources": "nanny=2", "options": ()}, {"threads": 3, "resources": "none=2"})
    counters = []
    with farcall.Executor(cluster.url) as ex, cluster.client() as client:
        for name in "nanny", "none":
            (tmp_path / name).mkdir()
            counter = Counter(tmp_path / name)
            counters.append((counter, ex.options(resources={name: 1}).submit(counter.task)))
            counter.process(1)
        start(cluster, {"threads": 3, "resources": "nanny=2,none=2"})
        busy = list(map(cluster.address_of, cluster.workers[:2]))
        own = ex.submit(hold_the_gil)
        assert client.gather([client.submit(hold_the_gil, workers=[one], pure=False) for one in busy]) == [0, 0]
        assert all(f"{one} has not answered" in caplog.text for one in busy)
        assert own.result(30) == 0
        for counter, future in counters:
            assert counter.finish(future) == 0
            assert len({pid for _, pid in counter.steps()}) == 1
    assert f"{cluster.address_of(cluster.workers[2])} has not answered" not in caplog.text


def test_farcalls_own_cluster_is_frozen(impatient):
    with farcall.Executor("dask", workers=1) as ex:
        pool = ex.submit(os.getppid).result()
        with frozen(pool):
            assert ex.submit(os.getppid).result(60) != pool


def test_a_task_outlives_any_number_of_retirements(tmp_path):
    def work(folder):
        open(f"{folder}/{os.getpid()}", "w").close()
        while len(os.listdir(folder)) < 6:
            time.sleep(0.05)
        return "finished"

    with engine.local_cluster(n_workers=6, threads_per_worker=1) as local, farcall.Executor(local) as ex:
        future = ex.submit(work, str(tmp_path))
        for retired in range(5):
            wait_until(lambda retired=retired: len(os.listdir(tmp_path)) > retired)
            busy = [address for address, worker in local.scheduler.workers.items() if worker.processing]
            assert local.sync(local.scheduler.retire_workers, busy, close_workers=True)
        assert future.result(30) == "finished"


def test_a_task_saves_and_moves_whenever_its_worker_leaves(cluster, tmp_path):
    """Its state takes several reports of the largest size."""
    start(cluster, {})
    counter = Counter(tmp_path, ballast=10 << 20)
    with farcall.Executor(cluster.url) as ex, cluster.client() as client:
        future = ex.submit(counter.task)
        # The first is retired. The second gets SIGTERM, and so does the nanny of the third.
        for number, successor in enumerate([{}, {"options": ()}, {}], 1):
            worker = worker_of(cluster, counter.process(number))
            start(cluster, successor)
            client.retire_workers([cluster.address_of(worker)]) if number == 1 else worker.terminate()
        counter.process(4)
        assert counter.finish(future) == 0
        for worker in cluster.workers[:3]:
            worker.wait(30)
    assert cluster.leftovers() == []


def test_a_last_checkpoint_counts_when_dask_reports_the_loss_first(cluster, tmp_path, monkeypatch):
    poll, result_if_kept, first = DaskConnection._poll, internals.result_if_kept, {}

    async def late_poll(connection):
        await asyncio.sleep(0.5)
        await poll(connection)

    async def result_unless_gone(client, key):
        return await result_if_kept(client, key) if first.setdefault("key", key) != key else None

    monkeypatch.setattr(DaskConnection, "_poll", late_poll)
    monkeypatch.setattr(internals, "result_if_kept", result_unless_gone)
    start(cluster, {}, {})
    counter = Counter(tmp_path)
    with farcall.Executor(cluster.url) as ex:
        future = ex.submit(counter.task)
        worker_of(cluster, counter.process(1)).terminate()
        counter.process(2)
        assert counter.finish(future) == 0


def test_sigterm_to_every_process_takes_no_blame_and_leaves_no_files(cluster, tmp_path, caplog):
    (worker,) = start(cluster, {"options": ()})
    counter = Counter(tmp_path)
    with farcall.Executor(cluster.url) as ex:
        future = ex.submit(counter.task)
        counter.process(1)
        for process in [*psutil.Process(worker.pid).children(recursive=True), worker]:
            process.terminate()
        cluster.add_worker()
        counter.process(2)
        counter.finish(future)
        worker.wait(30)
    assert "SIGTERM" not in caplog.text
    assert cluster.leftovers() == []


def test_a_task_longer_than_any_workers_lifetime_is_refused():
    with (
        engine.local_cluster(n_workers=1, threads_per_worker=1, lifetime="10m") as local,
        farcall.Executor(local) as ex,
    ):
        assert "duration=" in str(ex.options(duration="1h").submit(int).exception(30))


def test_a_workers_lifetime_is_known_beforehand(tmp_path):
    counter = Counter(tmp_path)
    with engine.local_cluster(n_workers=1, threads_per_worker=1, lifetime="6s") as local, farcall.Executor(local) as ex:
        future = ex.submit(counter.task)
        counter.process(1)
        local.new_spec = {**local.new_spec, "options": {**local.new_spec["options"], "lifetime": None}}
        local.scale(2)
        counter.process(2)
        assert counter.finish(future) == 0


@pytest.mark.large
def test_a_frozen_worker_is_noticed_within_a_minute(cluster, tmp_path):
    start(cluster, {"options": ()}, {"options": ()})
    counter = Counter(tmp_path)
    with farcall.Executor(cluster.url) as ex:
        future = ex.submit(counter.task)
        node = psutil.Process(worker_of(cluster, counter.process(1)).pid)
        with frozen(node.pid, *(process.pid for process in node.children(recursive=True))):
            frozen_at = time.monotonic()
            counter.process(2)
            assert time.monotonic() - frozen_at < 60
            counter.finish(future)
