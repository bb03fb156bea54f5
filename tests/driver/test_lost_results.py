"""Large results that an engine keeps, and loses, at moments that no real fault can be timed to hit."""

import gc
import os
from random import Random

import pytest

import farcall
from farcall.backends import BatchLost, Disconnected
from farcall.driver import building

from support import remote
from support.processes import wait_until

pytestmark = pytest.mark.slow


class Forgetful(remote.Remote):
    """A store that drops blobs, and a connection that drops everything."""

    def __init__(self, settings):
        super().__init__(settings._replace(workers=2))
        self.random, self.loss, self.fetched = Random(settings.options["seed"]), settings.options["loss"], 0

    def require(self, names):
        if self.random.random() < self.loss / 100:
            self.stored.clear()
            raise Disconnected("cut off")
        self.stored -= {name for name in sorted(names) if self.random.random() < self.loss / len(names)}
        if missing := set(names) - self.stored:
            raise BatchLost("dropped", list(missing))

    def fetch(self, reference, path):
        self.require([reference])
        self.fetched += 1
        super().fetch(reference, path)

    def submit(self, batch):
        self.require(batch.blobs)
        return super().submit(batch)


@pytest.fixture(autouse=True)
def forgetful(monkeypatch):
    remote.use(monkeypatch, Forgetful)
    monkeypatch.setattr(building, "_INLINE_RESULT", 1000)


def mixer():
    def mix(n, *inputs, extra=b""):
        import hashlib

        return hashlib.sha1(repr((n, inputs, extra)).encode()).digest() * (1 if n % 3 == 0 else 5000)

    return mix


@pytest.mark.parametrize("seed", range(6))
def test_lost_results_are_computed_again_even_if_their_inputs_were_freed(seed):
    random, mix, i = Random(seed), mixer(), farcall.index(4)
    with farcall.Executor("forgetful", seed=seed, loss=0.12, progress=False) as ex:
        future, value = ex.submit(mix, 1), mix(1)
        array, values = ex.array(mix, i), [mix(k) for k in range(4)]
        for n in range(10):
            form = random.randrange(5)
            if form == 0:
                future, value = ex.submit(mix, n, ex.submit(mix, n + 1, future)), mix(n, mix(n + 1, value))
            elif form == 1:
                future, value = ex.submit(mix, n, array[:2], future), mix(n, values[:2], value)
            elif form == 2:
                array = ex.array(mix, i + n, array[3 - i], extra=future)
                values = [mix(k + n, values[3 - k], extra=value) for k in range(4)]
            elif form == 3:
                array = ex.array(mix, i, array[i : i + 2], [future, 0, 0, 0])
                values = [mix(k, values[k : k + 2], 0 if k else value) for k in range(4)]
            else:
                assert array[1].result(60) == values[1]
        assert future.result(60) == value
    assert list(array.results()) == values


def test_a_result_that_only_feeds_another_task_stays_on_the_engine_and_is_freed_there():
    mix = mixer()
    with farcall.Executor("forgetful", seed=0, loss=0) as ex:
        backend = ex._run.engine.backend
        last = ex.submit(mix, 1, ex.submit(mix, 1, ex.array(mix, [1, 2])))
        assert ex.submit(len, last).result(60) == 100_000
        wait_until(lambda: sum(name.startswith("r") for name in list(backend.stored)) == 1)
        del last
        wait_until(lambda: not any(name.startswith("r") for name in list(backend.stored)))
    assert backend.fetched == 0


def test_a_large_exception_outlives_the_executor():
    def fail(size):
        raise ValueError(os.urandom(size))

    with farcall.Executor("forgetful", seed=0, loss=0) as ex:
        array = ex.array(fail, [200_000])
    gc.collect()
    assert len(array.failures()[0].args[0]) == 200_000


@pytest.mark.parametrize("as_array", [False, True])
@pytest.mark.parametrize("used", [False, True])
def test_a_random_result_that_is_lost_keeps_one_value(used, as_array):
    def head(data):
        return data[:8]

    with farcall.Executor("forgetful", seed=0, loss=0) as ex:
        sample = ex.array(os.urandom, [200_000])[0] if as_array else ex.submit(os.urandom, 200_000)
        for _ in range(5):  # Both become known as quick, and so could share a batch.
            ex.submit(head, ex.submit(os.urandom, 8)).result()
        farcall.wait(ex.submit(head, sample) if used else sample)
        ex._run.engine.backend.stored.clear()
        later = ex.submit(head, sample)
        if used:
            assert "journal" in str(later.exception(60)) and "journal" in str(sample.exception())
        else:
            assert later.result(60) == sample.result()[:8]


def test_a_small_random_input_of_a_lost_result_is_not_drawn_again():
    with farcall.Executor("forgetful", seed=0, loss=0) as ex:
        large = ex.array(lambda seed: seed * 20_000, ex.array(os.urandom, [8] * 3))
        heads = list(ex.map(lambda data: data[:8], large))
        ex._run.engine.backend.stored.clear()
        assert [data[:8] for data in large.results(60)] == heads
