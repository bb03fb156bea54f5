"""A new seed runs the recorded tasks that drew again, and no others."""

import copy
import functools
import os
import random
import time

import pytest

import farcall

np = pytest.importorskip("numpy")
pytestmark = pytest.mark.slow


def task(kind, _=None):
    """Its second value is new each time that it runs."""
    draws = {"random": random.random, "numpy": np.random.random, "none": float, "borrowed": borrow}
    return draws[kind](), os.urandom(8)


def borrow():
    state = random.getstate()
    value = random.random()
    random.setstate(state)
    return value


@pytest.fixture
def run(tmp_path):
    def run(body, python_seed=None, numpy_seed=None, journal="run.farcall"):
        random.seed(python_seed), np.random.seed(numpy_seed)
        with farcall.Executor(workers=1, journal=journal and tmp_path / journal) as ex:
            return body(ex)

    return run


def reran(before, after):
    return [old[1] != new[1] for old, new in zip(before, after, strict=True)]


def draws(results):
    return [value for value, _ in results]


def plain(_=None):
    return 0, os.urandom(8)


def of_numpy(_):
    return task("numpy")


FUNCTIONS = [lambda _: task("random"), plain, of_numpy, plain, lambda _: task("borrowed")]
WAYS = {
    "map": lambda ex: [result for function in FUNCTIONS for result in ex.map(function, [0])],
    "submit": lambda ex: [future.result() for future in [ex.submit(function, 0) for function in FUNCTIONS]],
}


@pytest.mark.parametrize("body", WAYS.values(), ids=WAYS)
def test_a_new_seed_runs_what_drew_from_that_library(run, body):
    first = run(body, 1, 1)
    assert run(body, 1, 1) == first
    second = run(body, 1, 2)
    assert reran(first, second) == [False, False, True, False, False]
    third = run(body, 2, 2)
    assert reran(second, third) == [True, False, False, False, True]
    assert draws(third) == draws(run(body, 2, 2, journal=None))


@pytest.mark.parametrize("keeper", ["cache", "per_worker"])
def test_a_new_seed_runs_the_tasks_that_use_what_their_process_had_drawn(run, keeper):
    def body(ex):
        cached, model = functools.cache(lambda: random.random()), farcall.per_worker(lambda: [random.random()])
        if keeper == "cache":
            return list(ex.map(lambda _: time.sleep(0.05) or cached(), range(3)))
        return [ex.submit(lambda: model[0]).result(), ex.submit(lambda: +model[0]).result()]

    assert set(run(body, 1)).isdisjoint(run(body, 2))


def test_an_equal_result_spares_no_task_that_would_draw_other_numbers(run):
    def body(number):
        def calls(ex):
            one, many = ex.submit(round, number), ex.array(round, [number])
            spared = [ex.submit(plain, one).result(), *ex.array(plain, many).results()]
            return [*spared, ex.submit(task, "random", one).result(), *ex.array(task, ["random"], many).results()]

        return calls

    first, second = run(body(1.1), 1), run(body(1.2), 1)
    assert reran(first, second) == [False, False, True, True]
    assert draws(second) == draws(run(body(1.2), 1, journal=None))
    assert (run(body(1.2), 1), run(body(1.1), 1)) == (second, first)


def test_an_unseeded_script_resumes_until_it_sets_a_seed(run):
    def body(ex):
        return [ex.submit(task, kind).result() for kind in ("numpy", "none", "random")]

    first = run(body)
    assert run(body) == first
    assert reran(first, run(body, python_seed=1)) == [False, False, True]


def test_a_checkpoint_is_gone_on_from_only_with_the_seed_that_it_drew_from(run):
    def walk():
        restored = farcall.restore()
        if restored is None:
            time.sleep(1.1)  # No state is saved within a task's first second.
            farcall.checkpoint(random.random())
        raise ValueError(restored is not None, random.random())

    first, again, other = (run(lambda ex: ex.submit(walk).exception().args, seed) for seed in (1, 1, 2))
    assert again == (True, first[1]) and not first[0] and not other[0] and other[1] != first[1]


def test_no_call_repeats_the_recorded_draws_of_an_identical_one(run):
    def body(before, replicates):
        return lambda ex: list(ex.map(task, ["none"] * before + ["random"] * replicates))[before:]

    run(body(4, 2), 1)
    assert draws(run(body(3, 3), 1)) == draws(run(body(0, 3), 1, journal=None))


def test_an_executor_that_opens_the_same_journal_again_resumes_without_a_new_seed(tmp_path):
    random.seed(1)
    runs = []
    for journal, size in ("one", 2), ("one", 3), ("other", 3):
        with farcall.Executor(workers=1, journal=tmp_path / journal) as ex:
            runs.append(list(ex.map(task, ["random"] * size)))
    assert runs[1][:2] == runs[0] and len(set(draws(runs[1] + runs[2]))) == 6


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_running_the_script_again_lets_no_second_task_draw_from_a_generator(run, order):
    def draw(_, rng):
        return rng.random()

    def body(ex, numbers=(0, 1)):
        lenient, rng = ex.options(return_exceptions=True), random.Random(0)
        return [type(lenient.submit(draw, number, rng).result()) for number in numbers]

    assert [run(body), run(lambda ex: body(ex, order))] == [[float, farcall.FarcallError]] * 2


def test_copies_for_common_random_numbers_may_be_added_to_recorded_ones(run):
    def body(size):
        copies = list(map(copy.deepcopy, [random.Random(0)] * size))
        return lambda ex: list(ex.map(lambda _, own: own.random(), range(size), copies))

    assert run(body(2)) + run(body(4)) == [random.Random(0).random()] * 6


def test_tasks_with_generators_of_their_own_resume(run):
    def draw(own, held):
        return own.random(), task("none")[1]

    def body(ex):
        rng = np.random.default_rng(0)
        return list(ex.array(draw, rng.spawn(3), held=rng).results())

    assert run(body) == run(body)
