"""What the script does to installed libraries holds in its tasks. The libraries are stand-ins for real ones."""

import os

import pytest

from support.processes import run_script, write_script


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
