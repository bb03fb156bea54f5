"""State that is no plain global goes with a task too, and so does what two globals have in common."""

import functools
import textwrap

import pytest

from farcall.shipping.world import caches

from support.processes import run_script
from support.resuming import Job

CHECKING = """
import farcall, pytest
ex = farcall.Executor(workers=1)
def check(task, expected):
    assert (ex.submit(task).result(), task()) == (expected, expected)
"""


def run(folder, source):
    run_script(folder, CHECKING + textwrap.dedent(source) + "\nex.shutdown()")


@pytest.mark.slow
def test_subclasses_are_found_wherever_they_were_defined(project):
    kinds = "import base, config\nclass {}(base.Model):\n    def size(): return config.SIZE"
    source = """
        import base, config, second, first
        def sizes(cls=base.Model): return [(each.__name__, each.size()) for each in cls.__subclasses__()]
        config.SIZE = 2
        check(sizes, [("Second", 2), ("First", 2)])
        class Own(base.Model):
            def size(): return 5
        class Inner(Own): pass
        check(sizes, [("Second", 2), ("First", 2), ("Own", 5)])
        check(lambda: sizes(Own), [("Inner", 5)])
    """
    modules = {"base": "class Model: pass", "first": kinds.format("First"), "second": kinds.format("Second")}
    run(project(config="SIZE = 1", **modules), source)


def test_a_computed_name_finds_a_modules_global_and_is_refused_for_the_scripts(project):
    source = """
        import lab, sys
        lab.RATE_A = RATE_A = 2
        key = "A"
        check(lambda: (lab.rate(key), getattr(lab, "RATE_" + key, 0), globals().get("RATE_A", 0)), (2, 2, 2))
        for search in (
            lambda: globals().get("RATE_" + key),
            lambda: globals().get(f"RATE_{key}", 0),
            lambda: "RATE_" + key in globals(),
            lambda: [name for name in globals() if key in name],
            lambda: getattr(sys.modules[__name__], "RATE_" + key, 0),
        ):
            with pytest.raises(farcall.PackError, match="looks among its globals"):
                ex.submit(search)
    """
    run(project(lab="def rate(key): return globals().get('RATE_' + key)"), source)


def test_a_dict_that_the_module_fills_as_a_cache_keeps_what_cannot_travel(project):
    lab = """
        import sqlite3
        _LINKS, NAMED = {}, {}
        def link(name):
            if name not in _LINKS:
                _LINKS[name] = sqlite3.connect("")
            return _LINKS[name]
        def register(name, link): return NAMED.setdefault(name, link)
        def ask(): return link("a").execute("select 1").fetchone()
    """
    source = """
        import lab
        lab.register("a", lab.link("a"))
        check(lab.ask, (1,))
        with pytest.raises(farcall.PackError, match="lab.NAMED"):
            ex.submit(lambda: len(lab.NAMED))
    """
    run(project(lab=lab), source)


def test_an_array_and_its_views_in_one_row_of_a_map_stay_views(tmp_path):
    pytest.importorskip("numpy")
    source = """
        import itertools, numpy as np
        def push(state, held):
            state += 1
            return sum(held).sum()
        grid = np.zeros((3, 4))
        assert list(ex.map(push, grid, grid[:, :2])) == [2, 2, 2]
        assert list(ex.map(push, list(grid), [[grid[0]]] * 3)) == [4, 0, 0]
        assert list(ex.map(push, itertools.repeat(grid), grid)) == [4, 4, 4]
        assert list(ex.map(push, iter(grid[1:]), grid[:-1])) == [0, 0]
        for columns, buffersize in ((iter(grid), grid), None), ((grid, grid), 2):
            with pytest.raises(farcall.PackError, match="push in task 0: they hold views"):
                ex.map(push, *columns, buffersize=buffersize)
    """
    run(tmp_path, source)


@pytest.mark.slow
def test_a_change_holds_in_code_that_only_a_library_or_a_text_leads_to(project):
    pytest.importorskip("duckdb"), pytest.importorskip("pandas")
    lab = """
        import config, duckdb, pandas, pkgutil, sqlite3
        def scaled(): return config.BY_CALLBACK
        link, cases = sqlite3.connect(""), pandas.DataFrame({"v": [1]})
        link.create_function("scaled", 0, scaled)
        def by_callback(): return link.execute("select scaled()").fetchone()[0]
        def by_sql(): return duckdb.sql("select sum(v) from cases").fetchall()[0][0]
        def solve(): return config.BY_NAME
        def by_name(): return pkgutil.resolve_name("lab:solve")()
    """
    source = """
        import config, lab
        config.BY_CALLBACK, config.BY_NAME, lab.cases = 2, 3, lab.cases * 4
        check(lab.by_callback, 2), check(lab.by_sql, 4), check(lab.by_name, 3)
    """
    run(project(config="BY_CALLBACK = BY_NAME = 1", lab=lab), source)


def test_a_result_that_the_script_cached_before_a_change_holds(project):
    lab = """
        import config, functools
        @functools.cache
        def baseline(): return config.RATE
        def effect(): return config.RATE - baseline()
    """
    source = """
        import config, lab
        lab.baseline()
        for config.RATE in 1, 3, 4:
            check(lab.effect, config.RATE - 1)
    """
    run(project(config="RATE = 1", lab=lab), source)


def test_a_registry_is_as_in_the_script_after_a_plug_in_is_reloaded(project):
    plug_in = "import steps\nsteps.TABLE.update({0}=0, both={0!r})"
    source = """
        import importlib, steps, second, first
        listed = lambda: list(steps.TABLE.items())
        importlib.reload(second)
        check(listed, [("second", 0), ("both", "second"), ("first", 0)])
        steps.TABLE.clear()
        importlib.reload(second)
        check(listed, [("second", 0), ("both", "second")])
    """
    run(project(steps="TABLE = {}", first=plug_in.format("first"), second=plug_in.format("second")), source)


def test_mocks_in_a_module_hold_while_they_are_there(project):
    source = """
        import lab
        from unittest import mock
        for options in {}, {"autospec": True}:
            with mock.patch("lab.load", return_value=5, **options):
                check(lab.use, 5)
            check(lab.use, 1)
    """
    run(project(lab="def load(): return 1\ndef use(): return load()"), source)


def test_caches_closures_and_the_state_of_a_thread_hold(project):
    lab = """
        import contextvars, functools, threading
        @functools.lru_cache
        def settings(name="first", *, by=1): return {"rate": 1}
        @functools.cache
        def early(): return [1]
        early()
        def singleton(cls):
            made = {}
            return lambda: made.get(cls) or made.setdefault(cls, cls())
        @singleton
        class Config:
            size = 1
        class Own(threading.local):
            size = 1
        variable, local, own = contextvars.ContextVar("variable", default=1), threading.local(), Own()
        def all_of(): return (
            settings()["rate"], settings("a", by=2)["rate"], early()[0], Config().size,
            variable.get(), getattr(local, "size", 1), own.size,
        )
    """
    source = """
        import lab
        check(lab.all_of, (1,) * 7)
        for n in 2, 3:
            lab.settings()["rate"] = lab.settings("a", by=2)["rate"] = lab.early()[0] = lab.Config().size = n
            token, lab.local.size, lab.own.size = lab.variable.set(n), n, n
            check(lab.all_of, (n,) * 7)
            lab.variable.reset(token)
            del lab.local.size
            check(lab.all_of, (n, n, n, n, 1, 1, n))
    """
    run(project(lab=lab), source)


@pytest.mark.slow
def test_the_state_of_a_thread_holds_in_coroutines_and_through_joblib(project):
    lab = """
        import contextvars, threading
        variable, local = contextvars.ContextVar("variable"), threading.local()
        async def read(): return variable.get()
    """
    source = """
        import farcall.integrations.joblib, joblib, lab
        for n in 2, 3:
            lab.variable.set(n)
            lab.local.size = n
            assert ex.submit(lab.read).result() == n
            with joblib.parallel_config("farcall", executor=ex):
                assert joblib.Parallel(2)(joblib.delayed(lambda: lab.local.size)() for _ in range(9)) == [n] * 9
    """
    run(project(lab=lab), source)


def test_what_a_module_keeps_for_itself_in_such_places_stays_the_workers(project):
    lab = """
        import contextvars, functools, os, sqlite3, threading
        local, variable = threading.local(), contextvars.ContextVar("variable", default=None)
        link, process = functools.cache(lambda: sqlite3.connect("")), functools.cache(lambda: os.getpid())
        def use():
            local.link = getattr(local, "link", None) or sqlite3.connect("")
            variable.set(variable.get() or sqlite3.connect(""))
            return process() == os.getpid() and all([link(), local.link, variable.get()])
    """
    source = """
        import lab, sqlite3
        lab.use()
        check(lab.use, True)
        lab.local.other = sqlite3.connect("")
        with pytest.raises(farcall.PackError, match="lab.local.other"):
            ex.submit(lab.use)
    """
    run(project(lab=lab), source)


@pytest.mark.parametrize("size", [None, 8])
@pytest.mark.parametrize("typed", [False, True])
def test_the_entries_of_a_cache_can_be_read_and_written(size, typed):
    first, second = (functools.lru_cache(size, typed)(lambda *args, n=n, **named: [n]) for n in (1, 2))
    calls = [((), ()), ((1,), ()), (((1, 2),), ()), (("a", 2), (("b", 3), ("c", 4))), ((), (("b", 3),))]
    results = [first(*args, **dict(named)) for args, named in calls]
    assert caches.entries_of(first) == dict(zip(calls, results, strict=True))
    second("gone")
    caches.set_entries(second, caches.entries_of(first))
    assert second.cache_info().currsize == len(calls)
    assert [second(*args, **dict(named)) for args, named in calls] == results and second("gone") == [2]


@pytest.mark.slow
def test_an_assignment_holds_in_a_librarys_object_whose_pickle_does_not_show_it(project):
    pytest.importorskip("pint")
    lab = """
        import ftplib, pint, sqlite3
        units, client = pint.UnitRegistry(), ftplib.FTP()
        client.link = sqlite3.connect("")
        def use(): return units("1 m").to_base_units().magnitude, client.encoding
    """
    source = """
        import lab
        lab.units.default_system, lab.client.encoding = "cgs", "ascii"
        check(lab.use, (100, "ascii"))
    """
    run(project(lab=lab), source)


ALIASES = """
    import numpy
    STATE = PART = ACTIVE = FIRST = None
    DEFAULT, GRID, MANY = {"size": [1]}, numpy.zeros(6).reshape(2, 3), [{"n": n} for n in range(100)]
    def pushed(whole):
        whole += 1
        total = float(PART.sum())
        whole -= 1
        return total
"""


def test_what_globals_have_in_common_is_kept(project):
    source = """
        import lab, numpy, other
        lab.STATE = numpy.ones(6)
        lab.PART = lab.STATE[3:]
        check(lambda: lab.STATE.size, 6)
        check(lambda: lab.pushed(lab.STATE), 6)
        lab.PART, lab.GRID[1] = lab.GRID[:, 1], 5
        check(lambda: lab.pushed(lab.GRID), 7)
        lab.ACTIVE = lab.DEFAULT
        check(lambda: lab.ACTIVE is lab.DEFAULT, True)
        lab.ACTIVE["size"].append(2)
        check(lambda: (lab.ACTIVE is lab.DEFAULT, lab.ACTIVE), (True, {"size": [1, 2]}))
        lab.DEFAULT = {"old": lab.DEFAULT}
        check(lambda: (lab.ACTIVE is lab.DEFAULT["old"], lab.ACTIVE), (True, {"size": [1, 2]}))
        lab.ACTIVE = lab.MANY[7]
        check(lambda: lab.ACTIVE is lab.MANY[7], True)
        lab.ACTIVE["n"] = 0
        check(lambda: (lab.ACTIVE is lab.MANY[7], lab.ACTIVE), (True, {"n": 0}))
        lab.FIRST = other.SECOND = [3]
        check(lambda: lab.FIRST is other.SECOND, True)
        assert ex.options(fresh=True).submit(other.second).result() == [3]
    """
    run(project(lab=ALIASES, other="SECOND = None\ndef second(): return SECOND"), source)


def test_packing_views_leaves_no_buffer_to_the_collector_of_cycles(project):
    """CPython may crash there."""
    source = """
        import gc, lab, numpy, pickle
        gc.disable()
        lab.STATE = numpy.ones(6)
        lab.PART = lab.STATE[3:]
        lab.FIRST = [whole := numpy.ones(4), whole[2:]]
        check(lambda: (lab.pushed(lab.STATE), len(lab.FIRST)), (6, 2))
        assert pickle.PickleBuffer not in map(type, gc.get_objects())
    """
    run(project(lab=ALIASES), source)


@pytest.mark.slow
def test_a_copy_in_place_of_an_alias_reruns_a_task(project):
    source = """
        import lab
        lab.ACTIVE = lab.DEFAULT if sys.argv[1:] else dict(lab.DEFAULT)
        with farcall.Executor(workers=1, journal="run.farcall") as ex:
            print(ex.submit(lab.is_default).result())
    """
    job = Job(project(lab="ACTIVE, DEFAULT = None, {'a': 1}\ndef is_default(): return ACTIVE is DEFAULT"))
    assert (job.run(source, "alias").value, job.run(source).value) == (True, False)


@pytest.mark.slow
def test_a_global_that_only_a_text_names_goes_with_the_task(project):
    pytest.importorskip("pandas")
    lab = """
        import pandas, sys
        LOW = HIGH = SHIFT = BY = 0
        frame = lambda: pandas.DataFrame({"x": range(10)})
        def evaluate(text): return sys._getframe(1).f_globals[text.split()[-1]]
        def spelled(): return len(frame().query("x >= @LOW")), evaluate("2 * SHIFT"), fit("y ~ x + BY")
        def given(text): return len(frame().query(text))
        fit = evaluate
    """
    source = """
        import lab, sqlite3
        lab.LOW, lab.HIGH, lab.SHIFT, lab.BY, LIMIT = 7, 4, 5, 6, 2
        lab.x = x = sqlite3.connect("")
        check(lambda: len(lab.frame().query("x < @LIMIT")), 2)
        del lab.x
        check(lab.spelled, (3, 5, 6))
        lab.x = x
        with farcall.Executor(workers=1) as other:
            assert other.submit(lab.given, "x < @HIGH").result() == 4
    """
    run(project(lab=lab), source)


@pytest.mark.slow
def test_an_option_of_a_part_of_a_librarys_object_travels(tmp_path):
    pytest.importorskip("pint")
    (tmp_path / "units.py").write_text("import pint\nureg = pint.UnitRegistry()\ndef label(): return str(ureg('2 km'))")
    source = """
        import farcall, units
        units.ureg.formatter.default_format = "~C"
        with farcall.Executor(workers=1) as ex:
            assert ex.submit(units.label).result() == units.label() == "2 km"
    """
    run_script(tmp_path, source)


@pytest.mark.slow
def test_autoreload_works_for_a_module_that_was_imported_before_farcall(tmp_path):
    pytest.importorskip("IPython")
    (tmp_path / "lab.py").write_text("\ndef double(x):\n    return 2 * x\n")
    source = """
        import os, pathlib, time
        from IPython.core.interactiveshell import InteractiveShell
        shell, lab = InteractiveShell.instance(), pathlib.Path("lab.py")
        call = "results.append(ex.submit(lab.double, 1).result())"
        start = "import lab, farcall; results, ex = [], farcall.Executor(1)"
        for cell in "%load_ext autoreload", "%autoreload 2", start, call:
            shell.run_cell(cell).raise_error()
        lab.write_text(lab.read_text().replace("2 *", "30 *"))
        os.utime(lab, (time.time() + 5,) * 2)
        shell.run_cell(call).raise_error()
        assert shell.user_ns["results"] == [2, 30]
    """
    run_script(tmp_path, source, env={"IPYTHONDIR": str(tmp_path / ".ipython")})
