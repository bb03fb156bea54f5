"""What a seeded script's workers draw once and keep is the same on each of them, or is refused."""

import pytest

from support.processes import run_script

pytest.importorskip("numpy")
pytestmark = pytest.mark.slow

LAB = """
    import farcall, functools, random
    import numpy as np
    from numpy.random import normal
    def noise(size=2): return normal(size=size).tolist()
    cached, handle = functools.cache(noise), farcall.per_worker(noise)
    @functools.lru_cache
    def fixed():
        np.random.seed(0)
        return np.random.random()
    _lazy, TABLE, _plain, TIMES = None, {}, None, {}
    def lazy():
        global _lazy
        if _lazy is None:
            _lazy = noise()
        return _lazy
    def tabled(): return TABLE.setdefault("x", random.random())
    def keyed(key=0):
        if key not in TABLE:
            TABLE[key] = np.random.random()
        return TABLE[key]
    def harmless(key):
        global _plain
        if _plain is None:
            _plain = np.arange(3)
        TIMES[key] = value = random.random()
        return value
"""


def test_all_workers_keep_the_same_numbers_and_no_tasks_stream_is_touched(project):
    source = """
        import farcall, functools, lab, numpy as np
        own = functools.cache(lambda: np.random.random())
        def start():
            global STARTED
            STARTED = np.random.random()
        def run(seed, **options):
            np.random.seed(seed)
            first, second = farcall.per_worker(lab.noise), farcall.per_worker(lab.noise)
            def task(_):
                import late
                kept = [*first, *second, *lab.handle, *lab.cached(), *lab.cached(1), own(), late.DRAWN, STARTED]
                local = functools.cache(lambda: np.random.random())
                return (*kept, lab.fixed()), local()
            return list(ex.options(**options).map(task, range(3)))
        with farcall.Executor(workers=1, initializer=start) as ex:
            ex.submit(lab.cached).result()
            together, other, apart = run(1), run(2), run(1, fresh=True)
        assert together == apart
        (kept,) = {kept for kept, _ in together}
        assert len({*kept, *other[0][0], *(drawn for _, drawn in together)}) == 2 * 12 + 1 + 3
        assert kept[-1] == np.random.RandomState(0).random()
    """
    run_script(project(lab=LAB, late="import numpy\nDRAWN = numpy.random.random()"), source)


def test_a_cache_that_is_written_by_hand_is_refused_if_a_task_fills_it_with_draws(project):
    source = """
        import farcall, lab, random, numpy as np
        random.seed(1), np.random.seed(1)
        MINE = {}
        def mine():
            if not MINE:
                MINE[0] = random.random()
            return MINE[0]
        with farcall.Executor(workers=1) as ex:
            for task, name in (lab.lazy, "lab._lazy"), (lab.tabled, "lab.TABLE"), (lab.keyed, "TABLE"), (mine, "MINE"):
                for _ in range(2):
                    assert f"{name}, so each worker" in str(ex.submit(task).exception()), name
            assert len(set(ex.map(lab.harmless, range(4)))) == 4
            assert lab.lazy() == ex.submit(lab.lazy).result()
    """
    run_script(project(lab=LAB), source)


def test_a_generator_that_every_worker_makes_alike_is_refused_on_the_second(tmp_path):
    source = """
        import farcall, random
        random.seed(1)
        made = farcall.per_worker(lambda: [random.Random(random.random())])
        with farcall.Executor(workers=1) as ex:
            first, second = (ex.options(fresh=True).submit(lambda: made[0].random()).exception() for _ in range(2))
        assert first is None and "generator within per_worker(" in str(second), second
    """
    run_script(tmp_path, source)


def test_a_cached_generator_is_watched_and_a_cache_that_a_coroutine_makes_is_its_own(tmp_path):
    source = """
        import farcall, functools, random
        random.seed(1)
        async def own(_): return functools.cache(lambda: random.random())()
        @functools.cache
        def generator(): return random.Random(0)
        with farcall.Executor(workers=1) as ex:
            assert len(set(ex.map(own, range(3)))) == 3
            first, second = (ex.options(fresh=True).submit(lambda: generator().random()).exception() for _ in range(2))
        assert first is None and "generator __main__.generator()" in str(second), second
    """
    run_script(tmp_path, source)


def test_a_module_that_only_tasks_import_does_not_make_workers_draw_alike(project):
    source = """
        import farcall
        def draw(name):
            import late
            return late.DRAWN, getattr(late, name).random()
        with farcall.Executor(workers=1) as ex:
            first, second = ex.options(fresh=True).map(draw, ["random"] * 2)
            assert first[0] == second[0] and first[1] != second[1]
            first, second = (ex.options(fresh=True).submit(draw, "own").exception() for _ in range(2))
            assert first is None and "late.own" in str(second)
    """
    run_script(project(late="import random\nrandom.seed(0)\nDRAWN, own = random.random(), random.Random(1)"), source)


@pytest.mark.parametrize("task", ["cached", "lazy"])
def test_a_generator_that_is_made_on_first_use_is_refused_on_a_second_worker(tmp_path, task):
    source = f"""
        import farcall, functools, numpy as np
        RNG, get_rng = None, functools.cache(lambda: np.random.default_rng(1))
        def cached(size): return get_rng().random(size)
        def lazy(size):
            global RNG
            RNG = RNG or np.random.default_rng(1)
            return RNG.random(size)
        def anew(size):
            global RNG
            RNG = np.random.default_rng(1)
            return RNG.random(size)
        with farcall.Executor(workers=1, max_tasks_per_child=2) as ex:
            errors = [ex.submit({task}, size).exception() for size in range(1, 5)]
            assert errors[:3] == [None] * 3 and "which each worker has made" in str(errors[3]), errors
            assert not any(ex.submit(anew, 1).exception() for _ in range(4))
    """
    run_script(tmp_path, source)


def test_numbas_generator_has_the_tasks_stream_whatever_a_module_has_seeded(project):
    pytest.importorskip("numba")
    kernels = """
        import numba, numpy as np
        draw = numba.njit(lambda: np.random.random())
        numba.njit(lambda: np.random.seed(42))()
        def replicate(_): return draw()
    """
    source = """
        import farcall, kernels, numpy as np
        with farcall.Executor(workers=1) as ex:
            runs = [list(ex.options(fresh=True).map(kernels.replicate, range(2)))]
            for _ in range(2):
                np.random.seed(1)
                runs.append(list(ex.map(kernels.replicate, range(2))))
        assert runs[1] == runs[2] and len({*runs[0], *runs[1]}) == 4
    """
    run_script(project(kernels=kernels), source)


def test_a_cache_that_never_draws_recurses_as_deeply_as_in_a_plain_call(tmp_path):
    source = """
        import farcall, functools, random
        random.seed(1)
        @functools.cache
        def count(n): return n and count(n - 1) + 1
        with farcall.Executor(workers=1) as ex:
            assert ex.submit(count, 450).result() == 450
    """
    run_script(tmp_path, source)


def test_a_cache_that_begins_to_draw_after_many_entries_is_refused(tmp_path):
    source = """
        import farcall, functools, random
        random.seed(1)
        late = functools.cache(lambda n: random.random() if n == 500 else 0)
        with farcall.Executor(workers=1) as ex:
            assert "has begun to draw" in str(ex.submit(lambda: [late(n) for n in range(501)]).exception())
    """
    run_script(tmp_path, source)
