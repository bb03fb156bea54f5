"""What tasks keep in a worker lasts for as long as the script changes nothing that it may have come from."""

import pytest

from support.processes import run_script

LAB = """
    import config, functools, os
    _lazy, TABLE, CALLS = None, {}, []
    @functools.lru_cache
    def cached(): return config.SCALE
    def lazy():
        global _lazy
        _lazy = _lazy or config.SCALE
        return _lazy
    def tabled(): return TABLE.setdefault("scale", config.SCALE)
    class Net:
        @functools.cached_property
        def scale(self): return config.SCALE
    NET = Net()
    def held(): return NET.scale
    exec('''class Memo:
        def __init__(self, function): self.results = functools.update_wrapper(self, function) and {}
        def __call__(self): return self.results.setdefault((), self.__wrapped__())
        def __reduce__(self): return self.__qualname__
    ''', library := {"__name__": "functools", "functools": functools})
    @library["Memo"]
    def decorated(): return config.SCALE
    @functools.cache
    def data(): return open("data").read(), os.environ.get("MODE")
    def count(): return CALLS.append(0) or len(CALLS)
"""


@pytest.mark.parametrize("task", ["lab.cached", "lab.lazy", "lab.tabled", "lab.held", "lab.decorated", "own"])
def test_nothing_is_kept_that_came_of_a_former_value(project, task):
    source = f"""
        import config, farcall, functools, lab
        own = functools.cache(lambda: config.SCALE)
        with farcall.Executor(workers=1) as ex:
            assert [ex.submit({task}).result() for config.SCALE in (1, 2, 1)] == [1, 2, 1]
    """
    run_script(project(config="SCALE = 1", lab=LAB), source)


@pytest.mark.slow
def test_an_initializer_and_a_factory_run_again_after_a_change_that_they_can_reach(project):
    source = """
        import config, farcall, lab, os
        built = farcall.per_worker(lambda: [config.SIZE, os.environ.get("MODE")])
        with farcall.Executor(workers=1, initializer=lab.tabled) as ex:
            task = lambda: (lab.tabled(), *built)
            assert [ex.submit(task).result() for config.SCALE in (1, 2)] == [(1, 1, None), (2, 1, None)]
            config.SIZE = 3
            assert ex.submit(task).result() == (2, 3, None)
            os.environ["MODE"] = "quick"
            assert ex.submit(task).result() == (2, 3, "quick")
    """
    run_script(project(config="SCALE = SIZE = 1", lab=LAB), source)


def test_clearing_a_dict_that_only_workers_have_filled_reaches_them(project):
    source = """
        import farcall, loader, os, pathlib
        with farcall.Executor(workers=1) as ex:
            for text in "old", "new", "newer":
                pathlib.Path("data").write_text(text)
                loader.CACHE.clear()
                first, second = (ex.submit(lambda: (loader.load(), os.getpid())).result() for _ in range(2))
                assert first == second and first[0] == text
    """
    run_script(project(loader="CACHE = {}\ndef load(): return CACHE.setdefault(0, open('data').read())"), source)


def test_clearing_a_cache_or_setting_a_variable_reaches_the_workers(project):
    source = """
        import farcall, lab, os, pathlib
        with farcall.Executor(workers=1) as ex:
            for text in "old", "new":
                pathlib.Path("data").write_text(text)
                lab.data.cache_clear()
                assert ex.submit(lab.data).result() == (text, None)
            os.environ["MODE"] = "quick"
            assert ex.submit(lab.data).result() == ("new", "quick")
    """
    run_script(project(config="", lab=LAB), source)


def test_a_process_stays_unless_both_the_script_and_its_tasks_have_changed_something(project):
    source = """
        import config, farcall, lab, os
        def start(): lab.TABLE["initializer"] = 1
        built = farcall.per_worker(lambda: lab.TABLE.setdefault("built", []))
        def task():
            import late
            return len(built) + os.getpid(), config.SCALE
        with farcall.Executor(workers=1, initializer=start) as ex:
            answers = [ex.submit(task).result() for config.SCALE in (1, 2, 3)]
            assert answers == [(answers[0][0], scale) for scale in (1, 2, 3)]
            assert ex.submit(lab.count).result() == 1
            config.UNREAD = config.LATER = 5
            import colorsys, other
            assert ex.submit(lambda: (config.LATER, lab.count())).result() == (5, 2)
            config.LATER = 6
            assert ex.submit(lab.count).result() == 1
    """
    run_script(project(config="SCALE = 1", lab=LAB, late="import lab\nlab.TABLE['late'] = 1", other=""), source)
