"""The Dask back end on a scheduler and two workers of one thread, none of which has farcall."""

import os
import time

import pytest

import farcall
from farcall.testing import Conformance

from support import dask as engine
from support.processes import PEAK_BYTES, run_script, wait_until

pytest.importorskip("distributed")
pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def cluster():
    with engine.cluster(2, without_farcall=True) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def client(cluster):
    with cluster.client() as client:
        yield client


@pytest.fixture(scope="module")
def backend(cluster):
    return cluster.url


class TestConformance(Conformance):
    pass


def held_parts(client):
    return [key for keys in client.has_what().values() for key in keys if key[0] == "farcall-blob"]


def held_results(client):
    return [key for key in held_parts(client) if key[1].split("/")[1].startswith("r")]


def test_large_results_go_from_worker_to_worker_and_are_freed(cluster, client, monkeypatch):
    from farcall.backends.dask.backend import DaskBackend

    fetched, fetch = [], DaskBackend.fetch
    monkeypatch.setattr(DaskBackend, "fetch", lambda *args: (fetched.append(args), fetch(*args))[1])
    with farcall.Executor(cluster.url) as ex:
        large = ex.submit(lambda: bytes(range(256)) * 80_000)
        readers = [ex.submit(lambda data: (time.sleep(0.3), len(data), os.getppid()), large) for _ in range(4)]
        assert {reader.result()[1:] for reader in readers} == {(20_480_000, w.pid) for w in cluster.workers}
        assert not fetched
        assert len(held_results(client)) == 3
        assert large.result() == bytes(range(256)) * 80_000
        del large, readers
        wait_until(lambda: not held_results(client))
    assert engine.remains(client) == cluster.leftovers() == []


@pytest.mark.slow
def test_an_argument_crosses_the_wire_once_per_worker_however_long_it_rests(cluster, client):
    def sent():
        return sum(client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values())

    def use(data):
        time.sleep(0.3)
        return len(data), os.getppid()

    before, size = sent(), 30_000_000
    with farcall.Executor(cluster.url) as ex:
        data = farcall.share(os.urandom(size))
        assert {f.result() for f in [ex.submit(use, data) for _ in range(4)]} == {
            (size, worker.pid) for worker in cluster.workers
        }
        time.sleep(7)  # Longer than a cached file is kept for its own sake.
        assert all(ex.options(fresh=True).map(use, [data] * 4))
        assert size <= sent() - before < 1.1 * size


@pytest.mark.slow
def test_a_killed_client_leaves_nothing_and_its_journal_resumes(cluster, client, tmp_path):
    script = """
        import os, signal, sys, time
        import farcall

        def work(i, folder):
            with open(f"{folder}/ran", "a") as log:
                log.write(f"{i}\\n")
            while i >= 6 and not os.path.exists(f"{folder}/go"):
                time.sleep(0.01)
            time.sleep(0.3)
            return bytes([i]) * 2_000_000

        with farcall.Executor(sys.argv[1], journal="run.farcall") as ex:
            for i, value in enumerate(ex.array(work, range(8), folder=os.getcwd()).results()):
                assert value == bytes([i]) * 2_000_000
                if i == 5 and not os.path.exists("go"):
                    os.kill(os.getpid(), signal.SIGKILL)
    """
    killed = run_script(tmp_path, script, cluster.url, check=False)
    assert killed.returncode == -9, killed.stderr
    wait_until(lambda: engine.remains(client) == cluster.leftovers() == [])
    (tmp_path / "ran").unlink()
    (tmp_path / "go").touch()
    run_script(tmp_path, script, cluster.url)
    assert sorted((tmp_path / "ran").read_text().split()) == ["6", "7"]


@pytest.mark.large
def test_an_argument_larger_than_a_workers_memory(tmp_path):
    script = f"""
        import sys
        import numpy, farcall

        data = numpy.arange(2_500_000_000 // 8)
        with farcall.Executor(sys.argv[1]) as ex:
            assert ex.submit(numpy.sum, data).result() == data.sum()
        print({PEAK_BYTES} - data.nbytes)
    """
    with engine.cluster(2, memory="1GB") as small:
        assert int(run_script(tmp_path, script, small.url).stdout) < 400e6


def test_the_scheduler_keeps_nothing_for_each_batch(cluster, client):
    def kept(dask_scheduler):
        spans = dask_scheduler.extensions["spans"].spans.values()
        return sum(1 + len(span.groups) + len((span.metadata or {}).get("collections", ())) for span in spans)

    with farcall.Executor(cluster.url) as ex:
        before = client.run_on_scheduler(kept)
        assert [ex.submit(abs, -n).result() for n in range(20)] == list(range(20))
        wait_until(lambda: client.run_on_scheduler(kept) <= before + 3, 10)
