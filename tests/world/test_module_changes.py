"""What the script changes in the user's modules holds in its tasks, and what the modules made stays the worker's."""

import pytest

from support.processes import run_script

LAB = """
    import collections, dataclasses, functools, os, sqlite3, threading, types

    SCALE, GONE, TABLE, ITEMS, TAGS = 1, 1, {"a": 1, "inner": {"b": [1]}}, [1], {1}
    COMPUTED, ORDERED, QUEUE = dict(a=1), collections.OrderedDict(a=1, b=2), collections.deque([1])
    OPTIONS, BYTES = types.SimpleNamespace(depth=1), bytearray(2)
    LARGE = {n: [n] for n in range(200)}
    PROCESS, DATABASE, LOCK = os.getpid(), sqlite3.connect(":memory:"), threading.Lock()
    MIXED = {"database": DATABASE, "size": 1}
    _lazy = None

    @dataclasses.dataclass(slots=True)
    class Slotted:
        size: int = 1

    class Net:
        depth, layers = 1, {}
        def run(self): return self.depth

    class Service:
        def __init__(self): self.size, self.link = 1, None
        def connect(self):
            self.link = self.link or sqlite3.connect(":memory:")
            return self.link.execute("select ?", [self.size]).fetchone()

    slotted, service = Slotted(), Service()

    def double(x=1, *, by=2): return x * by
    def triple(x=1): return x * 3
    def use_double(): return double()
    def with_default(table=TABLE): return table["a"]
    def lazily():
        global _lazy
        _lazy = _lazy or sqlite3.connect(":memory:")
        return _lazy.execute("select ?", [SCALE]).fetchone()
    def counter():
        count = 0
        def step(by=0):
            nonlocal count
            count += by
            return count
        return step
    step = counter()
    @functools.singledispatch
    def kind(x): return "thing"
    def by_name(name): return globals()[name]
"""
USER = """
    from lab import TABLE, SCALE
    import lab
    def aliased(): return TABLE["a"], SCALE
    def later():
        from lab import SCALE
        import lab as renamed
        return SCALE, renamed.ITEMS
"""
# Each is a change, and an expression whose value it changes.
CHANGES = [
    ("lab.SCALE = 3", "lab.lazily(), user.aliased(), user.later(), lab.by_name('SCALE')"),
    ("lab.NEW = [1]", "getattr(lab, 'NEW', None)"),
    ("lab.TABLE['a'] = 2", "lab.with_default(), user.aliased(), user.TABLE is lab.TABLE"),
    ("lab.TABLE['inner']['b'].append(2)", "lab.TABLE"),
    ("lab.ITEMS.insert(0, 5)", "user.later()"),
    ("lab.TAGS.add(2); lab.QUEUE.append(2); lab.BYTES[0] = 1", "sorted(lab.TAGS), lab.QUEUE, lab.BYTES"),
    ("lab.COMPUTED.clear(); lab.ORDERED.move_to_end('a')", "lab.COMPUTED, lab.ORDERED"),
    ("lab.LARGE[7].append(1)", "lab.LARGE[7]"),
    ("lab.MIXED['size'] = 2", "lab.MIXED['size'], lab.MIXED['database'].execute('select 1').fetchone()"),
    ("lab.OPTIONS.depth = 2; lab.slotted.size = 2", "lab.OPTIONS, lab.slotted"),
    ("lab.service.size = 2", "lab.service.connect()"),
    ("lab.Net.depth = 4; lab.Net.layers['x'] = 1", "lab.Net().run(), lab.Net.layers"),
    ("lab.Net.run = lambda self: -self.depth", "lab.Net().run()"),
    ("lab.triple.__defaults__ = (5,)", "lab.triple()"),
    ("lab.double = lab.triple", "lab.use_double()"),
    ("lab.with_default = logged(lab.with_default)", "lab.with_default()"),
]
# These leave no trace that code alone could show, so farcall must have been imported before the module.
SEEN_ONLY = [
    ("del lab.GONE", "hasattr(lab, 'GONE')"),
    ("lab.step(2)", "lab.step()"),
    ("lab.kind.register(int, lambda x: 'number')", "lab.kind(1)"),
    ("lab.triple = functools.cache(logged(lab.triple))", "lab.triple()"),
    ("lab.SCALE = 1", "lab.lazily()"),
]
PRELUDE = """
import functools, os
def logged(function):
    @functools.wraps(function)
    def wrapper(*args):
        return "logged", function(*args)
    return wrapper
"""


def test_each_change_holds_from_the_next_call_on(project):
    steps = "".join(
        f"""
    task = lambda: repr(({expression}))
    before = task()
    earlier = ex.submit(task)
    {change}
    assert (earlier.result(), ex.submit(task).result()) == (before, task()) != (before, before), {change!r}
"""
        for change, expression in CHANGES + SEEN_ONLY
    )
    source = f"{PRELUDE}import farcall, lab, user\nwith farcall.Executor(workers=1) as ex:{steps}"
    run_script(
        project(lab=LAB, user=USER), source + "    assert ex.submit(lambda: lab.PROCESS == os.getpid()).result()"
    )


def test_changes_from_before_the_import_of_farcall_hold(project):
    changes = "\n".join(change for change, _ in CHANGES)
    source = f"""{PRELUDE}import lab, user
{changes}
print(lab.PROCESS, lab.DATABASE.execute("select 1"))
import farcall
with farcall.Executor(workers=1) as ex:
    for task in [{", ".join(f"lambda: repr(({expression}))" for _, expression in CHANGES)}]:
        assert ex.submit(task).result() == task(), (ex.submit(task).result(), task())
    assert ex.submit(lambda: lab.PROCESS == os.getpid() and bool(lab.DATABASE.execute("select 1"))).result()
"""
    run_script(project(lab=LAB, user=USER), source)


def test_settings_assigned_by_computed_names_before_the_import_of_farcall_hold(project):
    source = """
        import config
        for name, value in {"size": 7}.items():
            setattr(config, name.upper(), value)
        import farcall
        with farcall.Executor(workers=1) as ex:
            assert ex.submit(config.size).result() == 7
    """
    run_script(project(config="import sqlite3\nLINK = sqlite3.connect('')\nSIZE = 2**2\nsize = lambda: SIZE"), source)


@pytest.mark.parametrize("imports", ["farcall, heavy", "heavy, farcall", "importer"])
def test_what_a_module_made_on_import_is_not_sent(project, imports):
    heavy = """
        import os
        {}
        MODEL, SCALE = {{"made by": [os.getpid()]}}, 1
        def predict(): return MODEL["made by"] == [os.getpid()], SCALE
    """
    source = f"""
        import {imports}, farcall
        heavy = {"importer" if imports == "importer" else "heavy"}
        heavy.predict()
        heavy.SCALE = 2
        with farcall.Executor(workers=1) as ex:
            assert ex.submit(heavy.predict).result() == (True, 2)
    """
    run_script(project(heavy=heavy.format(""), importer=heavy.format("import farcall")), source)


@pytest.mark.parametrize("first, last", [("import farcall", ""), ("", "import farcall")])
def test_a_module_is_imported_with_the_changes_that_were_in_force_then(project, first, last):
    source = f"""
        {first}
        import config, early
        config.SIZE = 2
        import late
        {last}
        config.SIZE = 3
        def task():
            import unseen
            return late.sizes(), unseen.SIZE
        with farcall.Executor(workers=1) as ex:
            assert ex.submit(task).result() == task() == ((1, 2, 3), 3)
    """
    copy = "from config import SIZE\n"
    late = f"{copy}import config, early\ndef sizes(size=SIZE): return early.SIZE, size, config.SIZE"
    run_script(project(config="SIZE = 1", early=copy, late=late, unseen=copy), source)


def test_changes_reach_tasks_through_arguments_rows_results_and_joblib(project):
    source = """
        import farcall, farcall.integrations.joblib, joblib, lab, multiprocessing
        def nested():
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return pool.apply(lab.by_name, ["SCALE"])
        run = lambda net: net.run()
        with farcall.Executor(workers=1) as ex:
            made = ex.submit(lab.Net)
            lab.Net.depth, lab.SCALE = 2, 3
            assert ex.submit(run, made).result() == ex.submit(run, lab.Net()).result() == 2
            assert list(ex.map(run, [lab.Net()] * 3, buffersize=1)) == [2] * 3
            assert ex.submit(lambda module: module.SCALE, lab).result() == ex.submit(nested).result() == 3
            with joblib.parallel_config("farcall", executor=ex):
                assert joblib.Parallel(2)(joblib.delayed(lab.lazily)() for _ in range(3)) == [(3,)] * 3
    """
    run_script(project(lab=LAB), source)


def test_arrays_and_libraries_objects_that_change_in_place_are_sent(project):
    tables = """
        import numpy, pandas
        GRID, FRAMES = numpy.zeros((3, 2)), ({"first": pandas.DataFrame({"a": [1]})},)
        COLUMN = GRID[:, 0]
        def total(): return float(COLUMN.sum()), int(FRAMES[0]["first"].to_numpy().sum())
    """
    source = """
        import farcall, tables
        with farcall.Executor(workers=1) as ex:
            seen = [ex.submit(tables.total)]
            for value in 2, 0:
                tables.GRID[1] = tables.FRAMES[0]["first"]["b"] = value
                seen.append(ex.submit(tables.total))
            assert [future.result() for future in seen] == [(0, 1), (2, 3), (0, 1)]
    """
    run_script(project(tables=tables), source)


def test_a_change_that_cannot_travel_is_refused_in_the_tasks_that_reach_it(project):
    source = """
        import farcall, lab, pytest, sqlite3
        with farcall.Executor(workers=1) as ex:
            assert ex.submit(lab.lazily).result() == (1,)
            lab._lazy = lab.TABLE["link"] = sqlite3.connect(":memory:")
            for task, name in (lab.lazily, "lab._lazy"), (lab.with_default, "link"), (lambda: lab.TABLE, "lab.TABLE"):
                with pytest.raises(farcall.PackError, match=name):
                    ex.submit(task)
            with pytest.raises(farcall.PackError, match="lab._lazy"):
                ex.submit(lambda call: call(), lab.lazily)
            assert ex.submit(lab.use_double).result() == ex.submit(lambda: lab.SCALE * 2).result() == 2
            assert ex.submit(lambda net: net.run(), lab.Net()).result() == 1
            lab._lazy = farcall.per_worker(lambda: sqlite3.connect(":memory:"))
            assert ex.submit(lab.lazily).result() == (1,)
    """
    run_script(project(lab=LAB), source)


def test_what_the_initializer_leaves_in_a_module_outlasts_other_changes(project):
    source = """
        import decimal, farcall, lab
        def start():
            lab.GONE, decimal.getcontext().prec = "the initializer's", 5
        def task():
            return lab.GONE, lab.SCALE, len(lab.ITEMS), decimal.getcontext().prec
        lab.GONE = "the script's"
        lab.ITEMS.append(2)
        with farcall.Executor(workers=1, initializer=start) as ex:
            for lab.SCALE in 3, 4:
                decimal.getcontext().prec = 40 + lab.SCALE
                assert ex.submit(task).result() == ("the initializer's", lab.SCALE, 2, 5)
    """
    run_script(project(lab=LAB), source)


def test_a_replay_has_the_changes_of_its_call_and_leaves_none_behind(project):
    source = """
        import decimal, farcall, lab, pytest
        def task():
            raise ValueError(lab.SCALE, decimal.getcontext().prec)
        with farcall.Executor(workers=1) as ex:
            lab.SCALE = decimal.getcontext().prec = 3
            failed = ex.submit(task)
            lab.SCALE = decimal.getcontext().prec = 4
            with pytest.raises(ValueError, match="3, 3"):
                farcall.replay(failed)
            assert lab.SCALE == decimal.getcontext().prec == 4
    """
    run_script(project(lab=LAB), source)


@pytest.mark.parametrize("imports", ["farcall, prices", "prices, farcall"])
def test_an_edited_module_runs_as_the_client_has_it_until_it_is_reloaded(project, imports):
    source = f"""
        import importlib, pathlib, {imports}
        prices.EXTRA = 10
        pathlib.Path("prices.py").write_text("def price(): return 200 + EXTRA")
        with farcall.Executor(workers=1) as ex:
            assert ex.submit(prices.price).result() == 11
            importlib.reload(prices)
            assert ex.submit(prices.price).result() == 210
    """
    run_script(project(prices="def price(): return 1 + EXTRA"), source)


def test_a_module_edited_between_its_import_and_that_of_farcall_is_refused(project):
    source = """
        import importlib, pathlib, prices, pytest
        pathlib.Path("prices.py").write_text("def price(): return 200")
        import farcall
        with farcall.Executor(workers=1) as ex:
            with pytest.raises(farcall.PackError, match=r"importlib.reload\\(prices\\)"):
                ex.submit(prices.price)
            importlib.reload(prices)
            assert ex.submit(prices.price).result() == 200
    """
    run_script(project(prices="def price(): return 1"), source)


def test_assigning_the_value_that_a_module_worked_out_here_holds_where_it_works_out_another(project):
    source = """
        import farcall, os
        open("client", "w").write(str(os.getpid()))
        import machine
        machine.HAS_GPU = False
        with farcall.Executor(workers=1) as ex:
            assert ex.submit(lambda: (machine.HAS_GPU, machine.IS_WORKER)).result() == (False, True)
    """
    run_script(project(machine="import os\nHAS_GPU = IS_WORKER = open('client').read() != str(os.getpid())"), source)


def test_the_check_for_changes_does_not_read_a_large_dict_again(project):
    source = """
        import farcall, large, time
        TABLE = {str(n): [n] if n < 10 else n for n in range(200_000)}
        def cost(task):
            ex.submit(task).result()
            times = []
            for _ in range(10):
                started = time.thread_time()
                ex.submit(task)
                times.append(time.thread_time() - started)
            return min(times)
        with farcall.Executor(workers=1) as ex:
            started = time.thread_time()
            farcall.dumps(TABLE)
            packing = time.thread_time() - started
            assert max(cost(lambda: len(TABLE)), cost(large.size)) <= packing / 3
            TABLE["5"].append(1), large.TABLE.update({7: 0.5})
            assert ex.submit(lambda: (TABLE["5"], large.TABLE[7])).result() == ([5, 1], 0.5)
    """
    run_script(project(large="TABLE = {n: n for n in range(200_000)}\ndef size(): return len(TABLE)"), source)


def test_methods_named_like_reflection_and_a_librarys_own_objects_reach_nothing_more(project):
    source = """
        import farcall, net, numpy, sqlite3
        net.LINK = sqlite3.connect(":memory:")
        numpy.mgrid.sparse = [sqlite3.connect(":memory:")]
        with farcall.Executor(workers=1) as ex:
            assert ex.submit(net.score).result() == (1, 2, "json", [0, 1])
    """
    net = """
        import importlib
        from numpy import mgrid
        class Net:
            def eval(self): return 1
            def modules(self): return 2
        def score(): return Net().eval(), Net().modules(), importlib.import_module("json").__name__, mgrid[:2].tolist()
    """
    run_script(project(net=net), source)


@pytest.mark.slow
def test_a_module_imported_by_a_name_that_starts_with_a_literal_has_its_changes(project):
    source = """
        import farcall, importlib, model_a
        model_a.SIZE = 2
        with farcall.Executor(workers=1) as ex:
            assert ex.submit(lambda name: importlib.import_module("model_" + name).SIZE, "a").result() == 2
    """
    run_script(project(model_a="SIZE = 1"), source)


def test_a_plug_in_is_not_imported_in_the_middle_of_its_package(project):
    source = """
        import farcall, lab
        with farcall.Executor(workers=1) as ex:
            assert ex.submit(lab.names).result() == ["kinds"]
    """
    package = "from . import table\nNAME = 'kinds'\nfrom . import kinds\ndef names(): return table.NAMES"
    kinds = "from lab import NAME, table\ntable.NAMES.append(NAME)"
    run_script(project(lab____init__=package, lab__table="NAMES = []", lab__kinds=kinds), source)


def test_changes_hold_in_a_script_that_has_a_rule_of_packing(project):
    source = """
        import copyreg, farcall, config
        class Handle: pass
        copyreg.pickle(Handle, lambda handle: (Handle, ()))
        config.SIZE = 2
        with farcall.Executor(workers=1) as ex:
            assert ex.submit(config.size).result() == 2
    """
    run_script(project(config="SIZE = 1\ndef size(): return SIZE"), source)
