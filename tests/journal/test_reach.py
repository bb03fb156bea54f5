"""A module of a package counts for the tasks whose code can reach it, and for no others."""

import importlib
import sys

import pytest

from farcall.keys.calls import CallKeys
from farcall.packing.inspection.ownership import is_installed
from farcall.shipping.collecting import Collector

from support.processes import write_script
from support.resuming import Job

PACKAGE = {
    "__init__.py": "",
    "sim.py": "",
    "post.py": "def reduce(): return 1",
    "util.py": "def helper(): return 1",
    "sub/__init__.py": "",
    "sub/deep.py": "",
}


@pytest.fixture
def is_changed_by_edit(tmp_path, monkeypatch):
    """Whether the key of a script's `task` changes when one file of the package is edited."""

    def key(folder, files, script):
        for name, text in files.items():
            write_script(folder, text, f"reachlab/{name}")
        with monkeypatch.context() as patch:
            # A computed import counts every module of the user's on the path, and the tests would be among those.
            patch.setattr(sys, "path", [str(folder), *(path for path in sys.path if is_installed(f"{path}/"))])
            importlib.invalidate_caches()
            try:
                importlib.import_module("reachlab.post")
                space = {"__name__": "__main__"}
                exec(script, space)
                return CallKeys(Collector((), workers_share_disk=True), ()).of_function(space["task"], "task", b"")
            finally:
                for name in [name for name in sys.modules if name.startswith("reachlab")]:
                    del sys.modules[name]

    def compare(files, script="from reachlab.sim import run as task", edited="post.py"):
        files = PACKAGE | files
        files["sim.py"] += "\ndef run(): pass"
        before = key(tmp_path / "before", files, script)
        assert key(tmp_path / "same", files, script) == before
        return key(tmp_path / "after", files | {edited: files[edited] + "\nEDITED = 1"}, script) != before

    return compare


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"sim.py": "from . import util"},
        {"sim.py": "import reachlab.util\nX = reachlab.util.helper()"},
        {"sim.py": "import reachlab.sub.deep as deep\nX = deep"},
        {"sim.py": "def ask(session): return getattr(session, 'x'), session.post(), session.eval()"},
        {"post.py": "from . import sim\nimport importlib\ndef load(name): return importlib.import_module(name)"},
    ],
)
@pytest.mark.slow
def test_a_module_that_is_out_of_reach_does_not_count(is_changed_by_edit, files):
    assert not is_changed_by_edit(files)


@pytest.mark.parametrize(
    "files",
    [
        {"__init__.py": "from . import post"},
        {"__init__.py": "from .post import reduce"},
        {"__init__.py": "__all__ = ['post']", "sim.py": "from reachlab import *"},
        {"__init__.py": "def __getattr__(name): return globals()[name] if name in globals() else [].missing"},
        {"sim.py": "def late():\n    from .post import reduce"},
        {"sim.py": "from . import util", "util.py": "import reachlab.post"},
        {"sim.py": "from .sub import deep", "sub/deep.py": "from .. import post"},
        {"sim.py": "from .sub import deep", "sub/__init__.py": "from ..post import reduce"},
        {"sim.py": "import reachlab\nX = lambda: reachlab.post.reduce()"},
        {"sim.py": "import reachlab.util\nX = lambda: reachlab.post.reduce()"},
        {"sim.py": "import reachlab as lab\nX = lambda name: getattr(lab, name)"},
        {"sim.py": "import reachlab\nX = lambda name: reachlab.__dict__[name]"},
        {"sim.py": "from . import util\nX = lambda: util.reachlab.post", "util.py": "import reachlab"},
        {"sim.py": "from .util import reachlab as top\nX = lambda: top.post", "util.py": "import reachlab"},
        {"sim.py": "import importlib\nX = lambda name: importlib.import_module('.' + name, __package__)"},
        {"sim.py": "from importlib import import_module as get\nX = lambda name: get(name)"},
        {"sim.py": "import sys as system\nX = lambda name: system.modules[name]"},
        {"sim.py": "from pickle import load"},
        {"sim.py": "import pkgutil"},
        {"sim.py": "X = lambda text: eval(text)"},
        {"sim.py": "COMMAND = ['python', '-m', 'reachlab.post']"},
        {"sim.py": "TARGET = 'reachlab.post:reduce'"},
        {"sim.py": "class Base: pass\nX = lambda: Base.__subclasses__()"},
    ],
)
@pytest.mark.slow
def test_a_module_that_may_be_reached_counts(is_changed_by_edit, files):
    assert is_changed_by_edit(files)


@pytest.mark.parametrize(
    ("script", "counts"),
    [
        ("from reachlab import sim\ndef task(): return sim.run()", False),
        ("import reachlab.sim\ndef task(): return reachlab.sim.run()", False),
        ("def task():\n    from reachlab import sim", False),
        ("def task():\n    from reachlab.sim import run", False),
        ("def task():\n    import reachlab.sim as sim", False),
        ("import reachlab.sim\ndef task(): return reachlab.sim.run(), reachlab.post.reduce()", True),
        ("import reachlab.sim\ndef task(): return [reachlab.post for _ in [reachlab.sim]]", True),
        ("import reachlab\ndef task(name): return getattr(reachlab, name)", True),
        ("import reachlab\ndef task(name): return reachlab.__dict__[name]", True),
        ("def task():\n    import reachlab.sim\n    return reachlab.post", True),
        ("def task():\n    from reachlab import sim, post", True),
    ],
)
def test_what_a_scripts_function_reaches(is_changed_by_edit, script, counts):
    assert is_changed_by_edit({}, script) == counts


@pytest.mark.parametrize("edited", ["__init__.py", "sim.py", "util.py"])
@pytest.mark.parametrize(
    "script",
    ["import reachlab.sim\ndef task(): return reachlab.sim.run()", "def task():\n    from reachlab import sim"],
)
def test_the_modules_on_the_way_count(is_changed_by_edit, script, edited):
    assert is_changed_by_edit({"sim.py": "from . import util"}, script, edited)


def test_beside_an_extension_module_every_source_counts(is_changed_by_edit):
    assert is_changed_by_edit({"_kernel.abi3.so": ""})


def test_a_function_that_the_package_itself_defines_counts(is_changed_by_edit):
    files = {"__init__.py": "def main():\n    from . import util\ndef other(): pass"}
    assert is_changed_by_edit(files, "import reachlab\ndef task(): return reachlab.main()", "util.py")


@pytest.mark.slow
def test_an_edit_to_the_analysis_reruns_no_simulation(tmp_path):
    source = """
        from lab import post, sim
        with farcall.Executor(workers=1, journal="run.farcall", progress=False) as ex:
            print(list(ex.array(post.reduce, ex.array(sim.simulate, range(2))).results()))
    """
    job = Job(tmp_path)
    write_script(tmp_path, "", "lab/__init__.py")
    write_script(tmp_path, "import os\ndef simulate(n): return os.urandom(4).hex()", "lab/sim.py")
    write_script(tmp_path, "def reduce(x): return x", "lab/post.py")
    first = job.run(source).value
    write_script(tmp_path, "def reduce(x): return x * 2", "lab/post.py")
    again = job.run(source)
    assert again.value == [text * 2 for text in first]
    assert "the function reduce in lab/post.py differs" in again.stderr and "simulate" not in again.stderr


@pytest.mark.slow
@pytest.mark.parametrize("package", ["", "lab"])
def test_a_module_that_registers_itself_counts_for_the_tasks_that_use_the_table(tmp_path, package):
    start, imports = (f"{package}.", f"from {package} import") if package else ("", "import")
    source = f"""
        {imports} sim, plug
        with farcall.Executor(workers=1, journal="run.farcall", progress=False) as ex:
            print([ex.submit(task).result() for task in (sim.run, lambda: sim.TABLE["model"](), sim.first_kind)])
    """
    table = """
        TABLE, KINDS = {}, []
        class Base:
            def __init_subclass__(cls): KINDS.append(cls)
        def register(function): TABLE[function.__name__] = function
        def run(): return TABLE["model"]()
        def first_kind(): return KINDS[0].value
    """
    job = Job(tmp_path)
    write_script(tmp_path, "", "lab/__init__.py")
    write_script(tmp_path / package, table, "sim.py")
    for value in 1, 22:
        plug = f"from {start}sim import *\n@register\ndef model(): return {value}\nclass Kind(Base): value = {value}"
        write_script(tmp_path / package, plug, "plug.py")
        assert job.run(source).value == [value] * 3
