"""Concurrent tasks are spread over the workers that there are, and go round those that are busy."""

import collections
import os

import pytest

import farcall
from farcall.backends.common.spool import exchange
from farcall.testing.base import gated

from support import dask, slurm
from support.processes import wait_until

pytestmark = [pytest.mark.engine, pytest.mark.large]


@pytest.fixture(params=["dask", "list", pytest.param("slurm", marks=slurm.MARKS)])
def two_workers(request, tmp_path_factory, monkeypatch):
    if request.param == "slurm":
        monkeypatch.setattr(exchange, "SHARING_SECONDS", 60)  # A job that stalls still gets its share.
        with slurm.cluster(tmp_path_factory), farcall.Executor("slurm", workers=2) as ex:
            yield ex
    elif request.param == "dask":
        with dask.cluster(2) as cluster, farcall.Executor(cluster.url) as ex:
            yield ex
    else:
        with dask.cluster(1) as cluster, farcall.Executor(["local", cluster.url], workers=1) as ex:
            yield ex


def meet(_, folder, company):
    (folder / os.urandom(8).hex()).touch()
    wait_until(lambda: len(os.listdir(folder)) >= company, 60)
    return os.getppid()


def test_each_worker_gets_its_share_and_a_busy_one_holds_none_up(two_workers, tmp_path_factory):
    def meeting(ex, company):
        places = ex.array(meet, range(company), folder=tmp_path_factory.mktemp("meeting"), company=company)
        return collections.Counter(places.results(90))

    assert len(meeting(two_workers, 2)) == 2
    limited = two_workers.options(concurrency=20)
    assert list(meeting(limited, 20).values()) == [10, 10]

    gate = tmp_path_factory.mktemp("gate") / "open"
    busy = two_workers.submit(gated(gate), "done")
    wait_until(gate.with_suffix(".pid").exists)
    assert meeting(limited, 20).total() == 20
    gate.touch()
    assert busy.result() == "done"


@pytest.mark.root
def test_a_job_whose_slot_is_taken_runs_concurrent_tasks(tmp_path_factory, tmp_path):
    with slurm.cluster(tmp_path_factory), farcall.Executor("slurm", workers=1) as ex:
        gate = tmp_path / "open"
        busy = [ex.submit(gated(gate), number) for number in range(2)]
        wait_until(gate.with_suffix(".pid").exists)
        assert list(ex.options(concurrency=3).map(abs, [-1, -2, -3], timeout=60)) == [1, 2, 3]
        gate.touch()
        assert [task.result() for task in busy] == [0, 1]
