"""What the script does to installed libraries holds in its tasks. The libraries are stand-ins for real ones."""

import os

import pytest

from support.processes import run_script, write_script
from support.resuming import Job


@pytest.fixture
def install(tmp_path):
    """Installs modules, and gives the variables under which a script finds them. `a__b` stands for a/b.py."""

    def write(**modules):
        for name, source in modules.items():
            write_script(tmp_path, source, f"site-packages/{name.replace('__', '/', 1)}.py")
        return {"PYTHONPATH": f"{tmp_path / 'site-packages'}{os.pathsep}{os.environ['PYTHONPATH']}"}

    return write


ARRAYS = {
    "arrays____init__": "from .core import Array\ndef register(cls): Array.lab = property(cls.size); return cls",
    "arrays__core": "class Array: pass",
    "frames": "import arrays\ndef size(): return arrays.Array().lab",
}


@pytest.mark.parametrize("task", ["getattr, arrays.Array(), 'lab'", "frames.size", "accessor.size"])
def test_a_patch_waits_for_the_imports_that_its_code_needs(project, install, task):
    accessor = """
        import arrays, frames
        SIZE = frames.size
        class Lab:
            def size(array): return 3
        def size(): return arrays.Array().lab
        arrays.register(Lab)
    """
    source = f"""
        import accessor, arrays, farcall, frames
        with farcall.Executor(workers=1) as ex:
            assert ex.submit({task}).result() == 3
    """
    write_script(project(), "Name: frames\nRequires-Dist: arrays", "site-packages/frames-1.dist-info/METADATA")
    write_script(project(), "Name: arrays", "site-packages/arrays-1.dist-info/METADATA")
    for name in "arrays", "frames":
        write_script(project(), name, f"site-packages/{name}-1.dist-info/top_level.txt")
    run_script(project(accessor=accessor), source, env=install(**ARRAYS))


def test_the_script_overrides_the_level_that_a_library_gives_its_logger(tmp_path, install):
    source = """
        import chatty, farcall, logging
        def level():
            import chatty
            return chatty.log.level
        chatty.log.setLevel(logging.ERROR)
        with farcall.Executor(workers=1) as ex:
            assert ex.submit(level).result() == logging.ERROR
    """
    run_script(
        tmp_path, source, env=install(chatty="import logging\n(log := logging.getLogger('chatty')).setLevel(20)")
    )


def test_the_options_of_xarray_hold(tmp_path, install):
    source = """
        import farcall, xarray
        join = lambda: xarray.core.options.OPTIONS["arithmetic_join"]
        with farcall.Executor(workers=1) as ex:
            for wanted in "outer", "inner":
                xarray.set_options(arithmetic_join=wanted)
                assert ex.submit(join).result() == wanted
    """
    write_script(tmp_path, "OPTIONS = {'arithmetic_join': 'inner'}", "site-packages/xarray/core/options.py")
    env = install(xarray____init__="from .core import options\ndef set_options(**new): options.OPTIONS.update(new)")
    run_script(tmp_path, source, env=env)


LIBRARY = """
    GRAVITY, LIMITS, PATHS, SPARE = 10, {"size": 1, "deep": {"er": 1}}, ["first"], 1
    REGISTRY = {"stock": ("stock", 1), "own": (each for each in "ab")}
    class Options: depth = 1
    options = Options()
    class Loader:
        readers = {}
        @classmethod
        def add_reader(cls, kind, reader):
            cls.readers = cls.readers.copy()
            cls.readers[kind] = reader
    class SafeLoader(Loader): pass
    def add_reader(kind, reader, loader): loader.add_reader(kind, reader)
    def register(name, entry, steps): REGISTRY[name] = entry, steps
    def scale(x, by=1): return x * by
    def negate(x): return -x
    def state():
        entries = {name: str(entry) for name, entry in REGISTRY.items() if name != "own"}
        names = [name for name in ("SPARE", "float") if name in globals()]
        return GRAVITY, LIMITS, PATHS, entries, options.depth, Options.depth, SafeLoader.readers, scale(2), names
"""
WRITES = [
    "lab.GRAVITY = 2",
    "lab.GRAVITY += 1",
    "lab.scale = functools.partial(lab.scale, by=3)",
    "lab.scale = lab.negate",
    "lab.float = float",
    "del lab.SPARE",
    "lab.Options.depth = 2",
    "options.depth = 3",
    "lab.LIMITS['size'] = 2",
    "lab.LIMITS['deep']['er'] = 2",
    "lab.PATHS.append('second')",
    "lab.register('stock', 'anew', 2)",
    "lab.register(f'mine-{1}', Mine, steps=3)",
    "lab.add_reader(int, float, loader=lab.SafeLoader)",
]


def test_whatever_the_script_writes_to_a_library_holds(tmp_path, install):
    steps = "".join(f"\n            {write}\n            check({write!r})" for write in WRITES)
    source = f"""
        import farcall, functools, lab
        from lab import options
        class Mine: pass
        seen = []
        def check(write):
            seen.append(repr(lab.state()))
            assert seen[-1] not in seen[:-1] and repr(ex.submit(lab.state).result()) == seen[-1], write
        with farcall.Executor(workers=1) as ex:
            check("nothing"){steps}
    """
    run_script(tmp_path, source, env=install(lab=LIBRARY))


@pytest.mark.parametrize(
    "write",
    [
        "setattr(lab, 'GRAVITY', 2)",
        "pytest.MonkeyPatch().setattr('lab.GRAVITY', 2)",
        "mock.patch.object(lab, 'GRAVITY'.strip(), 2).start()",
        "helpers.configure()",
        "helpers.Study().prepare()",
    ],
)
def test_a_write_holds_that_came_before_farcall_or_from_a_function(project, install, write):
    helpers = """
        def configure():
            import lab
            def inner(): lab.GRAVITY = 2
            inner()
        class Study:
            def prepare(self): configure()
    """
    source = f"""
        import helpers, lab{", pytest" * ("pytest" in write)}
        from unittest import mock
        {write}
        import farcall
        with farcall.Executor(workers=1) as ex:
            assert ex.submit(lab.state).result()[0] == 2
    """
    run_script(project(helpers=helpers), source, env=install(lab=LIBRARY))


def test_a_mock_holds_while_it_is_in_place(tmp_path, install):
    source = """
        import farcall, lab
        from unittest import mock
        gravity = lambda: ex.submit(lab.state).result()[0]
        with farcall.Executor(workers=1) as ex:
            for value in 2, 3:
                with mock.patch("lab.GRAVITY", value):
                    assert gravity() == value
                assert gravity() == 10
            with mock.patch("lab.GRAVITY", (each for each in "ab")):
                try:
                    print(gravity())
                except farcall.PackError as error:
                    print(error)
    """
    assert "lab.GRAVITY" in run_script(tmp_path, source, env=install(lab=LIBRARY)).stdout


def test_neither_a_tasks_own_write_nor_a_broken_proxy_is_refused(tmp_path, install):
    source = """
        import farcall, lab
        class Proxy:
            __dict__ = property(lambda self: 1 / 0)
        proxy = Proxy()
        proxy.__class__
        def task():
            lab.REGISTRY["own"] = 5
            return lab.REGISTRY["own"]
        with farcall.Executor(workers=1) as ex:
            assert ex.submit(task).result() == 5
    """
    run_script(tmp_path, source, env=install(lab=LIBRARY))


@pytest.mark.parametrize("connect", ["connect", "helpers.connect"])
def test_what_cannot_travel_is_left_to_an_initializer_that_writes_it_too(project, install, connect):
    source = f"""
        import farcall, helpers, lab
        def connect(): lab.GRAVITY = (each for each in "ab")
        {connect}()
        with farcall.Executor(workers=1, initializer={connect}) as ex:
            assert ex.submit(lambda: next(lab.GRAVITY)).result() == "a"
    """
    helpers = "import lab\ndef connect(): lab.GRAVITY = (each for each in 'ab')"
    run_script(project(helpers=helpers), source, env=install(lab=LIBRARY))


def test_a_package_that_registers_something_from_an_inner_module_is_imported(tmp_path, install):
    source = """
        import farcall, filters, lab
        filters.LEVEL
        with farcall.Executor(workers=1) as ex:
            assert "zstd" in ex.submit(lab.state).result()[3]
    """
    inner = "import lab\ndef load(): lab.register('zstd', 1, 1)\ndef register(): load()\nregister()"
    env = install(lab=LIBRARY, filters____init__="from . import inner\nLEVEL = 1", filters__inner=inner)
    run_script(tmp_path, source, env=env)


def test_a_patch_has_the_globals_of_each_call(project, install):
    source = """
        import config, farcall, lab
        lab.scale = lambda x: (factor, config.OFFSET)
        with farcall.Executor(workers=1) as ex:
            config.OFFSET = 7
            futures = []
            for factor in range(20):
                futures.append(ex.submit(lab.state))
            assert [future.result()[7] for future in futures] == [(factor, 7) for factor in range(20)]
    """
    run_script(project(config="OFFSET = 0"), source, env=install(lab=LIBRARY))


@pytest.mark.slow
def test_the_classes_that_deap_creates_are_those_of_each_call(tmp_path):
    pytest.importorskip("deap")
    source = """
        import farcall
        from deap import base, creator
        with farcall.Executor(workers=1, journal="run.farcall") as ex:
            for weight in 1.0, -1.0, 2.0:
                creator.create("Fitness", base.Fitness, weights=(weight,))
                creator.create("Individual", list, fitness=creator.Fitness)
                assert ex.submit(lambda: creator.Individual().fitness.weights).result() == (weight,)
    """
    run_script(tmp_path, source)


@pytest.mark.slow
def test_a_write_counts_in_a_journal_for_the_tasks_that_use_the_library(tmp_path, install):
    install(lab=LIBRARY)
    source = """
        sys.path.append(os.path.abspath("site-packages"))
        import lab
        lab.GRAVITY = int(sys.argv[1])
        lab.register("mine", "entry", int(sys.argv[2]))
        def uses(): return ran("uses") or (lab.GRAVITY, lab.REGISTRY["mine"][1])
        def other(): return ran("other")
        with farcall.Executor(workers=1, journal="run.farcall") as ex:
            ex.submit(other).result()
            print(ex.submit(uses).result())
    """
    job = Job(tmp_path)
    assert job.run(source, 1, 1).value == (1, 1)
    assert job.run(source, 1, 1).ran == []
    assert job.run(source, 2, 1)[:2] == ((2, 1), ["uses"])
    assert job.run(source, 2, 3)[:2] == ((2, 3), ["uses"])


def test_an_assignment_through_a_librarys_setter_is_made_again(tmp_path, install):
    library = """
        _hidden = {"rate": 1, "mode": "a"}
        class Forwarding:
            def __getattr__(self, name): return _hidden[name]
            def __setattr__(self, name, value): _hidden[name] = value
        class Slotted: __slots__ = ("size",)
        class Options:
            rate = property(lambda self: _hidden["rate"], lambda self, new: _hidden.update(rate=float(new)))
            style = property(lambda self: Forwarding())
        options, slotted = Options(), Slotted()
        slotted.size = 1
        def state(): return _hidden["rate"], _hidden["mode"], slotted.size
    """
    source = """
        import farcall, library
        alias = library.options
        with farcall.Executor(workers=1) as ex:
            assert ex.submit(library.state).result() == (1, "a", 1)
            for number in 2, 3:
                alias.rate = str(number)
                library.options.style.mode = [number]
                library.slotted.size = number
                assert ex.submit(library.state).result() == library.state() == (number, [number], number)
    """
    run_script(tmp_path, source, env=install(library=library))
