import os
import time

import pytest

import farcall
from farcall.backends.common.gpus import Gpus
from farcall.testing import Conformance


@pytest.fixture
def backend():
    return "local"


@pytest.fixture
def executor_options():
    return {"workers": 2}


class TestLocal(Conformance):
    pass


def busy(_):
    start = time.time()
    time.sleep(0.15)
    return start, time.time(), os.environ["CUDA_VISIBLE_DEVICES"], os.environ["OPENBLAS_NUM_THREADS"]


def most_at_once(spans):
    return max(sum(span[0] <= other[0] < span[1] for span in spans) for other in spans)


@pytest.fixture(scope="module")
def pool():
    totals = {"CPU": 4, "GPU": 2, "memory": "8 GB", "licence": 1}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
        with farcall.Executor("local", workers=4, resources=totals) as ex:
            yield ex


@pytest.mark.parametrize(
    ("request_", "limit"),
    [({"licence": 1}, 1), ({"licence": 0.5}, 2), ({"memory": "3 GB"}, 2), ({"CPU": 3}, 1), ({"GPU": 2}, 1)],
)
def test_no_more_run_at_once_than_fit(pool, request_, limit):
    assert most_at_once(list(pool.options(resources=request_).map(busy, range(5)))) <= limit


def test_gpus_are_handed_out_by_name_and_share(pool):
    halves = list(pool.options(resources={"GPU": 0.5}).map(busy, range(12)))
    assert {span[2] for span in halves} == {"3", "5"}
    assert all(most_at_once([span for span in halves if span[2] == gpu]) <= 2 for gpu in "35")
    assert pool.options(resources={"GPU": 2, "CPU": 2}).submit(busy, 0).result()[2:] == ("3,5", "2")
    assert pool.submit(busy, 0).result()[2:] == ("", "1")


def test_an_impossible_request_shows_the_offer_and_a_near_match(pool):
    with pytest.raises(farcall.ResourceError, match=r"GPU: 2.*Did you mean 'GPU' for 'gpu'"):
        pool.options(resources={"gpu": 1}).submit(abs, 1)
    with pytest.raises(farcall.ResourceError, match="memory: 8 GB"):
        pool.options(resources={"memory": "9 GB"}).submit(abs, 1)


@pytest.mark.parametrize(
    "bad",
    [{"GPU": -1}, {"GPU": float("nan")}, {"GPU": "1"}, {"GPU": 1.5}, {"memory": "lots"}, {"": 1}, ["GPU"]],
)
def test_malformed_resources_are_refused(pool, bad):
    with pytest.raises(farcall.ResourceError):
        pool.options(resources=bad)


def test_a_device_that_the_client_cannot_see_is_never_handed_out(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    with farcall.Executor("local", workers=2, resources={"GPU": 2}) as ex:
        spans = list(ex.options(resources={"GPU": 1}).map(busy, range(3)))
        assert {span[2] for span in spans} == {"3"} and most_at_once(spans) == 1
        with pytest.raises(farcall.ResourceError, match="GPU: 1"):
            ex.options(resources={"GPU": 2}).submit(abs, 1)
    with pytest.raises(farcall.ResourceError, match="only 1 of the 2"), Gpus(2).holding(2):
        pass
