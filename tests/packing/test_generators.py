import concurrent.futures
import functools
import random
import warnings
import weakref

import pytest

import farcall
from farcall.packing.parts import pack
from farcall.submitting.generators import RepeatedDraws

np = pytest.importorskip("numpy")


def torch_generator():
    torch = pytest.importorskip("torch")
    generator = torch.Generator()
    return generator, lambda: torch.rand(1, generator=generator)


# Each makes a generator, always in one state, and a function that draws from it.
KINDS = {
    "Random": lambda: (generator := random.Random(0), generator.random),
    "Generator": lambda: (generator := np.random.default_rng(0), generator.random),
    "RandomState": lambda: (generator := np.random.RandomState(0), generator.normal),
    "BitGenerator": lambda: (generator := np.random.PCG64(0), generator.random_raw),
}
# torch is too large a download for the everyday test environment.
each_kind = pytest.mark.parametrize(
    "make", [*KINDS.values(), pytest.param(torch_generator, marks=pytest.mark.large)], ids=[*KINDS, "torch"]
)


def send(draws, obj, tasks=1, **options):
    def roots():
        return [("argument job", obj)]

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        draws.note(pack(obj, roots=roots, **options), tasks)
    assert all(warning.category is RuntimeWarning and warning.filename == __file__ for warning in caught)
    return [str(warning.message) for warning in caught]


@each_kind
def test_several_tasks_of_one_call_earn_one_warning_with_the_path(make):
    draws, job = RepeatedDraws(), {"first": concurrent.futures.Future(), "rng": make()[0]}
    [message] = send(draws, job, 5, leave_out=(concurrent.futures.Future,))
    assert "at argument job['rng'] in the same state" in message and "Pass seeds" in message
    assert not send(draws, job["rng"], 5)


@each_kind
def test_across_calls_only_the_same_state_counts(make):
    draws, (generator, draw) = RepeatedDraws(), make()
    for _ in range(4):
        draw()
        assert not send(draws, generator)
    assert [len(send(draws, generator)) for _ in range(3)] == [1, 0, 0]


@each_kind
def test_generators_that_were_seeded_alike_are_not_copies(make):
    draws = RepeatedDraws()
    assert not any(send(draws, make()[0]) for _ in range(30))


def test_each_generator_is_named_however_it_is_held():
    one, other = random.Random(0), np.random.default_rng(0)
    first, second = send(RepeatedDraws(), functools.partial(lambda draw: other.random() + draw(), one.random), 2)
    assert "closure variable other" in first and "argument 0 → self" in second


def test_what_belongs_to_the_process_is_not_noted():
    parts = random.random, random.SystemRandom(), np.random.normal, np.random.get_bit_generator()
    assert pack(parts).generators == ()


@pytest.mark.large
def test_the_default_generator_of_torch_stays_the_workers_own():
    torch = pytest.importorskip("torch")
    assert farcall.loads(farcall.dumps(torch.default_generator)) is torch.default_generator


def test_it_keeps_no_generator_alive_and_is_bounded():
    class Watched(np.random.Generator):
        pass

    draws, generators = RepeatedDraws(), [random.Random(0), Watched(np.random.PCG64(0))]
    references = list(map(weakref.ref, generators))
    assert len(send(draws, generators, 2)) == 2
    del generators
    assert [reference() for reference in references] == [None, None]
    many = [np.random.PCG64(seed) for seed in range(1500)]
    assert not send(draws, many) and len(draws._sent) == 1024
    assert len(send(draws, many, 2)) == 18


def draw(rng, _=None):
    return rng.random()


def draw_by_keyword(_, rng):
    return rng.random()


REPEATS = {
    "submit": lambda ex, rng: [ex.submit(draw, rng) for _ in range(3)],
    "closure": lambda ex, rng: list(ex.map(lambda _: rng.random(), range(3))),
    "stream": lambda ex, rng: list(ex.map(lambda _: rng.random(), range(3), buffersize=2)),
    "column": lambda ex, rng: ex.array(draw, [rng] * 3),
    "keyword": lambda ex, rng: ex.array(draw_by_keyword, range(3), rng=rng),
    "partial": lambda ex, rng: ex.array(functools.partial(draw, rng), range(3)),
    "share": lambda ex, rng: ex.array(draw_by_keyword, range(3), rng=farcall.share(rng)),
    "callback": lambda ex, rng: [ex.submit(lambda f: f() + rng.random(), lambda: rng.random()) for _ in range(3)],
    "whole calls": lambda ex, rng: ex.array(*tied_by_identity([rng] * 3)),
}


def tied_by_identity(generators):
    """A function and columns whose rows travel as whole calls, which shows only after the first column is packed."""
    count = 0

    def bump():
        nonlocal count
        count += 1

    return lambda rng, callback: (callback(), count, rng.random()), generators, [bump] * len(generators)


def test_a_generator_that_only_whole_calls_reach_is_named():
    function, generators, callbacks = tied_by_identity([random.Random(0)] * 3)
    with farcall.Executor(workers=1) as ex, pytest.warns(RuntimeWarning, match="argument rng of task 1") as caught:
        ex.array(lambda callback, rng: function(rng, callback), callbacks, generators)
    assert len(caught) == 1


def test_an_executor_warns_once_however_the_generator_reaches_the_tasks():
    with farcall.Executor(workers=1) as ex:
        for name, run in REPEATS.items():
            with pytest.warns(RuntimeWarning, match="random generator at") as caught:
                run(ex, np.random.default_rng(0))
            assert len(caught) == 1, name


@pytest.mark.filterwarnings("error")
def test_a_generator_for_each_task_earns_no_warning():
    rng = random.Random(0)
    with farcall.Executor(workers=1) as ex:
        assert len(set(ex.map(draw, np.random.default_rng(0).spawn(40)))) == 40
        assert len(set(ex.array(*tied_by_identity(np.random.default_rng(0).spawn(3))).results())) == 3
        assert ex.submit(lambda f: f() != rng.random(), lambda: rng.random()).result()
