"""A script's seed gives each task a stream of its own, which is the same in every run."""

import copy
import dataclasses
import functools
import itertools
import os
import pickle
import random
import sys
import time

import pytest

import farcall
from farcall.packing.randomness import twister
from farcall.packing.randomness.libraries import current_seeds

from support.processes import run_script

np = pytest.importorskip("numpy")


def seed(value=5):
    random.seed(value)
    np.random.seed(value)


def draw(*_, **__):
    return random.random(), np.random.random()


def are_distinct(draws):
    draws = list(draws)
    return len({number for pair in draws for number in pair}) == 2 * len(draws) > 0


@dataclasses.dataclass
class Point:
    x: int


def test_the_way_of_calling_does_not_change_a_calls_stream(ex):
    ways = [
        lambda: [future.result() for future in [ex.submit(draw, n) for n in range(6)]],
        lambda: ex.map(draw, range(6)),
        lambda: ex.map(draw, list(range(6))),
        lambda: ex.map(draw, iter(range(6))),
        lambda: itertools.islice(ex.map(draw, itertools.count(), buffersize=2), 6),
        lambda: list(ex.map(draw, range(5, -1, -1)))[::-1],
        lambda: [*ex.map(draw, range(2)), *ex.array(draw, farcall.index(4) + 2).results()],
    ]
    results = []
    for way in ways:
        seed()
        results.append(list(way()))
    assert results == [results[0]] * len(ways) and are_distinct(results[0])


def test_calls_may_be_reordered_whatever_tells_them_apart(ex):
    def through_a_global(n):
        space = {"draw": draw, "N": n}
        exec("def task(): return draw(N)", space)
        return ex.submit(space["task"])

    kinds = [
        lambda n: ex.submit(draw, Point(n), np.arange(n)),
        lambda n: ex.submit(draw, size=n),
        lambda n: ex.submit(functools.partial(draw, str(n))),
        lambda n: ex.submit(lambda: draw(n)),
        through_a_global,
        lambda n: ex.submit(draw, ex.submit(abs, n)),
        lambda n: ex.submit(draw, {"nested": [ex.submit(str, n)]}),
        lambda n: ex.array(draw, ex.array(abs, [n + 10]))[0],
        lambda n: ex.array(draw, ex.array(draw, range(2), size=n))[1],
    ]
    calls, runs = list(itertools.product(kinds, range(3))), []
    for order in calls, calls[::-1]:
        seed()
        futures = {(kind, n): kind(n) for kind, n in order}
        runs.append({call: future.result() for call, future in futures.items()})
    assert runs[0] == runs[1] and are_distinct(runs[0].values())


def test_identical_calls_have_streams_of_their_own_also_in_another_executor(ex):
    seed()
    first, i = ex.array(abs, range(4)), farcall.index(4)
    draws = []
    for _ in range(2):
        draws += [ex.submit(draw, 2).result(), *ex.map(draw, [2, 2, 2.0]), *ex.map(draw, range(4))]
        draws += [*ex.map(draw, range(4), range(4)), *ex.array(draw, i // 2).results()]
        draws += [*ex.array(draw, first[i // 2]).results(), *ex.array(draw, first[0 * i : 2]).results()]
    with farcall.Executor(workers=1) as other:
        draws += other.map(draw, range(4))
    assert are_distinct(draws)


def test_a_long_range_is_numbered_like_a_list_without_being_listed(ex):
    runs = []
    for values in range(0, 10**12, 2), [0, 2, 4]:
        seed()
        before = ex.submit(draw, 2).result()
        mapped = ex.map(draw, values)
        runs.append([before, *itertools.islice(mapped, 3), ex.submit(draw, 4).result()])
        mapped.close()
    assert runs[0] == runs[1] and are_distinct(runs[0])


def test_the_scripts_own_draws_and_borrowed_seeds_leave_the_streams_as_they_are(ex):
    seed()
    expected = [ex.submit(draw).result() for _ in range(2)]
    seed()
    np.random.random(5000), random.gauss()
    first = ex.submit(draw).result()
    states = random.getstate(), np.random.get_state()
    seed(0)
    random.setstate(states[0]), np.random.set_state(states[1])
    assert [first, ex.submit(draw).result()] == expected


def test_only_the_libraries_that_were_seeded_repeat(ex):
    runs = []
    for _ in range(2):
        np.random.seed([1, 2])
        runs.append(ex.submit(draw).result())
    assert runs[0][0] != runs[1][0] and runs[0][1] == runs[1][1]


def test_a_state_or_a_bit_generator_that_the_script_puts_in_place_is_a_seed(ex):
    own, runs = np.random.get_bit_generator(), []
    try:
        for value in 1, 1, 2:
            random.setstate(random.Random(value).getstate())
            np.random.set_bit_generator(np.random.PCG64(value))
            runs.append(ex.submit(draw).result())
    finally:
        np.random.set_bit_generator(own)
    assert runs[0] == runs[1] and are_distinct(runs[1:])
    seed(3)
    first = ex.submit(draw).result()
    seed(3)
    assert ex.submit(draw).result() == first


def test_an_unseeded_script_has_no_streams(ex):
    draw()
    states = random.getstate(), np.random.get_state()
    seed()
    random.setstate(states[0]), np.random.set_state(states[1])
    assert current_seeds() == ()
    assert are_distinct(ex.map(draw, [0] * 20))


def test_the_process_wide_generators_act_as_they_did():
    seed()
    assert draw() == (random.Random(5).random(), np.random.RandomState(5).random())
    for generator, cls in (random.random.__self__, random.Random), (np.random.get_bit_generator(), np.random.MT19937):
        assert type(copy.deepcopy(generator)) is cls and b"farcall" not in pickle.dumps(generator)
    assert copy.deepcopy(np.random.mtrand._rand).random() == np.random.random()


def test_a_retry_and_a_coroutine_have_the_calls_stream(ex, tmp_path):
    async def draw_and_fail_once(marker):
        drawn = draw()
        if not marker.exists():
            marker.touch()
            raise OSError
        return drawn

    runs = []
    for _ in range(2):
        seed()
        runs.append(ex.options(retries=1).submit(draw_and_fail_once, tmp_path / "marker").result())
    assert runs[0] == runs[1]


def test_a_replay_draws_what_the_task_drew_and_leaves_the_scripts_generators_alone(ex):
    def fail():
        raise ValueError(draw())

    seed()
    future, seeds = ex.submit(fail), current_seeds()
    with pytest.raises(ValueError) as replayed:
        farcall.replay(future)
    assert replayed.value.args == future.exception().args
    assert current_seeds() == seeds and random.random() == random.Random(5).random()


@pytest.mark.slow
def test_a_task_goes_on_in_its_stream_from_a_checkpoint(ex, tmp_path):
    def walk(crashed):
        first = (restored := farcall.restore()) or draw()
        if not crashed.exists():
            time.sleep(1.1)  # No state is saved within a task's first second.
            farcall.checkpoint(first)
            crashed.touch()
            os._exit(1)
        return first, draw(), restored is not None

    runs = []
    for _ in range(2):
        seed()
        runs.append(ex.submit(walk, tmp_path / "crashed").result())
    assert runs[0][:2] == runs[1][:2] and are_distinct(runs[0][:2]) and [run[2] for run in runs] == [True, False]


def test_what_a_worker_does_only_once_is_not_drawn_from_a_tasks_stream(ex):
    def build():
        seed(0)
        return [draw()]

    model, runs = farcall.per_worker(build), []
    for _ in range(2):
        seed()
        runs.append(list(ex.map(lambda _: (len(model), draw())[1], range(6))))
    assert runs[0] == runs[1] and are_distinct(runs[0])


def test_an_edit_that_only_adds_code_keeps_the_stream(ex):
    runs = []
    for edit in "pass", "print(end='', file=sys.stderr)":
        space = {"draw": draw, "sys": sys}
        exec(f"def task():\n    {edit}\n    return draw()", space)
        seed()
        runs.append(ex.submit(space["task"]).result())
    assert runs[0] == runs[1]


def test_joblibs_batches_do_not_change_the_streams(ex):
    joblib = pytest.importorskip("joblib")
    import farcall.integrations.joblib  # noqa: F401

    runs = []
    for n_jobs, batch_size in (2, 1), (3, 5), (2, "auto"):
        seed()
        with joblib.parallel_config("farcall", executor=ex):
            runs.append(joblib.Parallel(n_jobs, batch_size=batch_size)(joblib.delayed(draw)(n // 2) for n in range(30)))
    assert runs == [runs[0]] * 3 and are_distinct(runs[0])


@pytest.mark.parametrize("value", [0, 5, 2**70, "text", 1.5])
@pytest.mark.parametrize("draws", [0, 1, 312, 5000])
def test_a_seed_is_read_back_from_a_twisters_state(value, draws):
    generator = random.Random(value)
    start = generator.getstate()[1][: twister.N]
    generator.getrandbits(64 * draws)
    assert twister.find_seeded_block(generator.getstate()[1][: twister.N])[1:] == start[1:]


def test_no_seed_is_read_from_a_twister_that_had_a_random_one():
    assert not any(twister.is_from_key(random.Random().getstate()[1]) for _ in range(50))


SEEDING = "from random import seed; from numpy.random import seed as np_seed, random; seed(5); np_seed(5); random(999)"
SCRIPT = """
import sys
{}
def draw(_):
    import numpy, random, late
    return numpy.random.random(), random.random()

with farcall.Executor(workers=int(sys.argv[1])) as ex:
    print(list(ex.map(draw, range(6))))
"""


def test_new_processes_draw_the_same_wherever_the_script_has_seeded(tmp_path):
    (tmp_path / "settings.py").write_text(SEEDING)
    # The first task of each worker imports this.
    (tmp_path / "late.py").write_text("import numpy, random; numpy.random.seed(0); random.random()")
    heads = f"import farcall; {SEEDING}", f"{SEEDING}; import farcall", "import settings, farcall"
    runs = [run_script(tmp_path, SCRIPT.format(head), 1 + at % 2).stdout for at, head in enumerate(heads)]
    assert runs == [runs[0]] * 3 and are_distinct(eval(runs[0]))


def test_draws_before_the_import_are_no_seed_and_nothing_is_loaded_for_one(tmp_path):
    source = """
        import random, sys
        random.random()
        import farcall
        with farcall.Executor(workers=1) as ex:
            ex.submit(abs, 1).result(), list(ex.map(abs, [1]))
        print("farcall.submitting.seeding" in sys.modules, "numpy" in sys.modules)
    """
    assert run_script(tmp_path, source).stdout == "False False\n"


@pytest.mark.large
def test_torch(tmp_path):
    pytest.importorskip("torch")
    source = """
        import sys
        from torch import manual_seed
        import torch
        if sys.argv[1] == "before":
            manual_seed(2**40)
        import farcall
        if sys.argv[1] == "after":
            manual_seed(2**40)

        def draw(_):
            import torch
            return torch.rand(1, dtype=torch.float64).item()

        with farcall.Executor(workers=1 + (sys.argv[1] == "after")) as ex:
            first = list(ex.map(draw, range(6)))
            with torch.random.fork_rng():
                manual_seed(0)
            assert len({*first, *ex.map(draw, range(6))}) == 12
            manual_seed(2**40)
            print((list(ex.map(draw, range(6))) == first, first))
    """
    before, after, never = (eval(run_script(tmp_path, source, when).stdout) for when in ("before", "after", "never"))
    assert before == after and before[0] and not never[0]
