"""A list of back ends."""

import os
import time

import pytest

import farcall
from farcall.backends import Settings
from farcall.backends.several.backend import _divide
from farcall.testing import Conformance

from support import dask
from support.interruptions import Gate

pytest.importorskip("distributed")
pytestmark = [pytest.mark.engine, pytest.mark.slow]

FAR = {"env": {"PLACE": "far"}, "resources": "licence=1"}


@pytest.fixture(scope="module")
def backend():
    with dask.cluster(0) as cluster:
        cluster.add_worker(**FAR)
        cluster.wait_for_workers()
        yield ["local", cluster.url]


@pytest.fixture
def executor_options():
    return {"workers": 1}


class TestConformance(Conformance):
    pass


def place(seconds=0):
    time.sleep(seconds)
    return os.environ.get("PLACE", "here")


def test_the_first_member_goes_first_and_the_second_takes_the_overflow(backend):
    with farcall.Executor(backend, workers=1) as ex:
        assert {ex.submit(place).result() for _ in range(5)} == {"here"}
        assert set(ex.array(place, [0.3] * 12).results()) == {"here", "far"}


def test_values_cross_in_both_directions(backend):
    data = os.urandom(3 << 20)
    with farcall.Executor(backend, workers=1, resources={"desk": 1}) as ex:
        here, far = (ex.options(resources={name: 1}) for name in ("desk", "licence"))
        value = here.submit(lambda: [data, place()])
        for member in far, here:
            value = member.submit(lambda earlier: [*earlier, place()], value)
        assert value.result(60) == [data, "here", "far", "here"]


def test_losing_a_member_moves_its_work(tmp_path, caplog):
    gate = Gate(tmp_path)
    with dask.cluster(1) as cluster, farcall.Executor(["local", cluster.url], workers=1, reconnect_timeout=1) as ex:
        array = ex.array(gate.task, range(6))
        gate.entries(2)
        cluster.stop()
        gate.open()
        assert list(array.results(90)) == [n * n for n in range(6)]
    assert "dask" in caplog.text


def test_an_option_goes_to_every_member_that_takes_it(tmp_path):
    settings = Settings(["local", "slurm", "dispy://a"], "run", tmp_path, 3, {}, {"secret": "s"})
    assert [(own.workers, own.options) for own in _divide(settings)] == [(3, {}), (3, {}), (None, {"secret": "s"})]


def test_bad_lists():
    with pytest.raises(TypeError, match="'partition'"):
        farcall.Executor(["local", "local"], partition="main")
    with pytest.raises(farcall.BackendError, match="empty"):
        farcall.Executor([])
    with farcall.Executor(["local", "local"], workers=1) as ex, pytest.raises(farcall.ResourceError, match="tape"):
        ex.options(resources={"tape": 1}).submit(abs, 1).result(20)
