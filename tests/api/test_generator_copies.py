"""The second task that draws from copies of one generator fails. Tasks that only hold one do not."""

import copy
import functools
import gc
import random
import time
import weakref

import pytest

import farcall

from support.processes import run_script

np = pytest.importorskip("numpy")


def torch_kind():
    torch = pytest.importorskip("torch")
    return torch.Generator().manual_seed(0), lambda rng: torch.rand(1, generator=rng).item()


class OwnRandom(random.Random):
    pass


# Each makes a generator, and a function that draws from one.
KINDS = {
    "Random": lambda: (random.Random(0), lambda rng: rng.random()),
    "subclass": lambda: (OwnRandom(0), lambda rng: rng.gauss()),
    "Generator": lambda: (np.random.default_rng(0), lambda rng: rng.random()),
    "spawning": lambda: (np.random.default_rng(0), lambda rng: rng.spawn(1)[0].random()),
    "RandomState": lambda: (np.random.RandomState(0), lambda rng: rng.normal(size=2000)[-1]),
    "BitGenerator": lambda: (np.random.Philox(0), lambda rng: rng.random_raw()),
}
# torch is too large a download for the everyday test environment.
each_kind = pytest.mark.parametrize(
    "make", [*KINDS.values(), pytest.param(torch_kind, marks=pytest.mark.large)], ids=[*KINDS, "torch"]
)


@pytest.fixture
def lenient(ex):
    return ex.options(return_exceptions=True)


def draw(rng, _=None):
    return rng.random()


def draw_by_keyword(_, rng):
    return rng.random()


def refusals(outcomes):
    return [str(outcome) for outcome in outcomes if isinstance(outcome, farcall.FarcallError)]


@each_kind
def test_the_second_task_fails_with_the_generators_name(ex, make):
    rng, draw = make()

    def task(job):
        return draw(job["rng"])

    assert ex.submit(task, {"rng": rng}).result() == draw(copy.deepcopy(rng))
    with pytest.raises(farcall.FarcallError, match=r"(?s)#\d+ and task#\d+ .* at task → argument job\['rng'\].*spawn"):
        ex.options(retries=2).submit(task, {"rng": rng}).result()


@each_kind
def test_a_deepcopy_for_each_task_gives_common_random_numbers(ex, make):
    rng, draw = make()
    assert list(ex.map(draw, [copy.deepcopy(rng) for _ in range(4)])) == [draw(copy.deepcopy(rng))] * 4
    assert len(set(ex.map(lambda held: draw(copy.deepcopy(held)), [rng] * 4))) == 1


@each_kind
def test_a_generator_that_has_moved_on_may_be_sent_again(ex, make):
    rng, draw = make()
    for _ in range(3):
        assert ex.submit(draw, rng).result() == draw(rng)


def tied_by_identity(generators):
    """A function and columns whose rows travel as whole calls, which shows only after the first column is packed."""
    count = 0

    def bump():
        nonlocal count
        count += 1

    return lambda rng, callback: (callback(), count, rng.random()), generators, [bump] * len(generators)


def in_a_class(ex, rng):
    class Model:
        source = rng

    return ex.map(lambda model: model.source.random(), [Model() for _ in range(3)])


REPEATS = {
    "submit": lambda ex, rng: [future.result() for future in [ex.submit(draw, rng) for _ in range(3)]],
    "closure": lambda ex, rng: ex.map(lambda _: rng.random(), range(3)),
    "stream": lambda ex, rng: ex.map(lambda _: rng.random(), range(3), buffersize=2),
    "column": lambda ex, rng: ex.map(draw, [rng] * 3),
    "keyword": lambda ex, rng: ex.array(draw_by_keyword, range(3), rng=rng).results(),
    "partial": lambda ex, rng: ex.map(functools.partial(draw, rng), range(3)),
    "method": lambda ex, rng: ex.map(rng.normal, range(3)),
    "share": lambda ex, rng: ex.array(draw_by_keyword, range(3), rng=farcall.share(rng)).results(),
    "callback": lambda ex, rng: [ex.submit(lambda f: f() + rng.random(), lambda: rng.random()).result() for _ in "abc"],
    "whole calls": lambda ex, rng: ex.array(*tied_by_identity([rng] * 3)).results(),
    "class": in_a_class,
}


@pytest.mark.parametrize("way", REPEATS)
def test_one_task_of_three_succeeds_however_the_generator_reaches_them(lenient, way):
    rng = np.random.default_rng(list(REPEATS).index(way))
    assert len(refusals(REPEATS[way](lenient, rng))) == 2


def test_a_generator_that_a_task_returns_counts_as_one_and_may_be_handed_along(ex, lenient):
    def step(rng):
        rng.random()
        return rng

    made = ex.submit(np.random.default_rng, 0)
    errors = refusals([future.result() for future in [lenient.submit(draw, made) for _ in range(3)]])
    assert len(errors) == 2 and "that an earlier task has returned" in errors[0]
    assert len(set(ex.array(draw, ex.array(random.Random, [0] * 3)).results())) == 1
    chain = functools.reduce(lambda rng, _: ex.submit(step, rng), range(5), random.Random(0))
    assert chain.result().random() == functools.reduce(lambda rng, _: step(rng), range(5), random.Random(0)).random()


def test_the_script_need_not_keep_the_generator(lenient):
    gate = lenient.submit(time.sleep, 0.1)
    draws = lenient.options(after=gate).array(draw, [random.Random(0)] * 3)
    gc.collect()
    assert len(refusals(draws.results())) == 2


def test_another_executor_may_not_repeat_the_draws_and_neither_may_an_initializers_generator(ex):
    def keep(rng):
        rng.random()
        random.kept = rng

    rng = random.Random(0)
    ex.submit(draw, rng).result()
    with farcall.Executor(workers=1, initializer=keep, initargs=(random.Random(1),)) as other:
        lenient = other.options(return_exceptions=True)
        assert len(refusals([lenient.submit(draw, rng).result()])) == 1
        assert len(refusals(lenient.map(lambda _: random.kept.random(), range(3)))) == 2


def test_what_needs_a_refused_result_fails_and_the_rest_of_its_batch_does_not(ex):
    list(ex.map(abs, range(50))), [ex.submit(draw, random.Random()).result() for _ in range(5)]
    rng = random.Random(0)
    ex.submit(draw, rng).result()
    held = ex.options(after=ex.submit(time.sleep, 0.1))
    chains = [(ex.submit(abs, held.submit(draw, rng)), held.submit(abs, -n)) for n in range(20)]
    assert all(isinstance(dependent.exception(), farcall.DependencyFailed) for dependent, _ in chains)
    assert [other.result() for _, other in chains] == list(range(20))


def test_a_slow_task_in_the_batch_lets_no_repeated_draw_through(lenient):
    def task(number, rng):
        time.sleep(0.5 if number == 30 else 0)
        return rng.random() if number > 20 else None

    assert len(refusals(lenient.array(task, range(60), rng=random.Random(0)).results())) == 38


def test_a_task_that_runs_again_is_not_a_second_task(ex, tmp_path):
    def fail_once(rng):
        value = rng.random()
        if not (tmp_path / "marker").exists():
            (tmp_path / "marker").touch()
            raise OSError
        return value

    rng = random.Random(0)
    assert ex.options(retries=1).submit(fail_once, rng).result() == rng.random()


def test_generators_that_are_spawned_only_held_or_seeded_anew_raise_no_alarm(ex):
    def seed_and_draw(number, rng):
        rng.seed(number + 1)
        return [rng.random() for _ in range(1000)][-1]

    rng = np.random.default_rng(0)
    assert len(set(ex.map(draw, rng.spawn(40)))) == 40
    assert len(set(ex.array(*tied_by_identity(rng.spawn(3))).results())) == 3
    assert list(ex.map(lambda number: number or rng.random() > 2, range(5))) == [False, 1, 2, 3, 4]
    for rng in random.Random(0), np.random.RandomState(0):
        assert list(ex.array(seed_and_draw, range(4), rng=rng).results()) == [seed_and_draw(n, rng) for n in range(4)]


def test_each_worker_may_build_the_same_object_from_a_generator(ex):
    weights = farcall.per_worker(lambda rng: [rng.random()], rng := random.Random(0))
    assert set(ex.options(fresh=True).map(lambda _: weights[0], range(2))) == {rng.random()}


@pytest.mark.slow
def test_joblibs_calls_are_told_apart_within_a_batch_and_cloned_estimators_raise_no_alarm(ex):
    joblib, ensemble = pytest.importorskip("joblib"), pytest.importorskip("sklearn.ensemble")
    from sklearn.model_selection import cross_val_score

    import farcall.integrations.joblib

    rng, X = random.Random(0), np.random.default_rng(0).random((30, 2))
    forest = ensemble.RandomForestRegressor(3, random_state=np.random.RandomState(0))
    with joblib.parallel_config("farcall", executor=ex):
        with pytest.raises(farcall.FarcallError, match="random generator"):
            joblib.Parallel(2, batch_size=10)([joblib.delayed(draw)(rng)] * 2 + [joblib.delayed(abs)(0)] * 40)
        scores = cross_val_score(forest, X, X[:, 0], cv=3, n_jobs=2)
    assert list(scores) == list(cross_val_score(forest, X, X[:, 0], cv=3))


def test_a_generator_that_a_module_makes_with_a_fixed_seed_is_refused_on_a_second_worker(tmp_path):
    module = "from random import Random\nfixed, free = Random(1), Random()\ndef draw(x): return globals()[x].random()"
    (tmp_path / "model.py").write_text(module)
    source = """
        import farcall, model
        with farcall.Executor(workers=1) as ex:
            print(len(set(ex.map(model.draw, ["fixed"] * 4))))
            print(len(set(ex.options(fresh=True).map(model.draw, ["free"] * 2))))
            print(ex.options(fresh=True).submit(model.draw, "fixed").exception())
    """
    in_turn, unseeded, refusal, _ = run_script(tmp_path, source).stdout.splitlines()
    assert (in_turn, unseeded) == ("4", "2") and "random generator model.fixed" in refusal


@pytest.mark.slow
def test_so_is_one_that_the_module_keeps_inside_another_object(tmp_path):
    module = """if True:
        import functools, random, types, numpy
        class Model: rng = numpy.random.default_rng(0)
        uniform, box = numpy.random.default_rng(1).random, types.SimpleNamespace(all=[random.Random(2)])
        def default(rng=random.Random(3)): return rng.random()
        sequence = numpy.random.SeedSequence(4)
        def draw(): return Model.rng.random(), uniform(), box.all[0].random(), default(), sequence.spawn(1)
    """
    (tmp_path / "model.py").write_text(module)
    source = """
        import farcall, model
        draws = {
            "within model.Model": lambda: model.Model.rng.random(),
            "within model.uniform": lambda: model.uniform(),
            "within model.box": lambda: model.box.all[0].random(),
            "within model.default": model.default,
            "model.sequence": lambda: model.sequence.spawn(1),
        }
        with farcall.Executor(workers=1) as ex:
            ex.submit(model.draw).result()
            for name, draw in draws.items():
                assert f"generator {name}," in str(ex.options(fresh=True).submit(draw).exception()), name
    """
    run_script(tmp_path, source)


def test_a_seed_sequence_is_refused_only_if_several_tasks_spawn_from_it(ex):
    def draw(seed):
        return np.random.default_rng(seed).random()

    def spawn(sequence):
        return draw(sequence.spawn(1)[0])

    sequence = np.random.SeedSequence(1)
    assert list(ex.map(draw, [sequence] * 3)) == [draw(sequence)] * 3
    assert len(set(ex.map(spawn, sequence.spawn(3)))) == 3
    with pytest.raises(farcall.FarcallError, match="drew from copies"):
        list(ex.map(spawn, [sequence] * 3))


def test_neither_side_keeps_a_generator_alive():
    def count_held(_):
        return sum(type(obj).__name__ == "_HeldCopy" for obj in gc.get_objects())

    rng = random.Random(0)
    reference = weakref.ref(rng)
    with farcall.Executor(workers=1) as ex:
        list(ex.map(lambda held: None, [rng] * 50))
        del rng
        assert list(ex.map(count_held, range(3)))[-1] == 0
    gc.collect()
    assert reference() is None


def test_a_stored_payload_holds_no_mark(ex):
    rng = random.Random(0)
    assert b"farcall" not in farcall.dumps(rng)
    assert ex.submit(lambda held: held, rng).result().random() == rng.random()
