"""Journals keep payloads, which call these by name. Add to `rebuilders.txt`, but change nothing in it."""

import importlib
import inspect
import sys
from pathlib import Path

import pytest

from support.processes import WATCHER, run_script

REBUILDERS = (WATCHER / "rebuilders.txt").read_text()


@pytest.mark.parametrize("call", REBUILDERS.strip().splitlines())
def test_a_rebuild_function_keeps_its_name_and_arguments(call):
    for library in {"cffi", "h5py", "lightgbm", "mpmath", "numba", "pint", "scipy", "xgboost"} & set(call.split(".")):
        pytest.importorskip(library)
    module, _, name = call.partition("(")[0].rpartition(".")
    function = getattr(importlib.import_module(f"farcall.packing.{module}"), name)
    assert f"{module}.{name}({', '.join(inspect.signature(function).parameters)})" == call


def test_payloads_that_a_release_stored_still_work(tmp_path):
    for library in "cffi", "numba", "scipy":
        pytest.importorskip(library)
    stored = Path(__file__).with_name("payloads") / "python{}.{}.zip".format(*sys.version_info)
    if not stored.exists():
        pytest.skip("no payloads are kept for this version of Python")
    source = """
        import pickle, sys, zipfile
        with zipfile.ZipFile(sys.argv[1]) as stored:
            for name in stored.namelist():
                print(pickle.loads(stored.read(name))())
    """
    assert run_script(tmp_path, source, stored).stdout.splitlines() == [
        "((1, <Colour.RED: 1>), True, [1], [])",
        "(False, 1, 2, 2, (1, 3), -1, {3}, 4)",
        "('3 is odd', KeyError('k'), 'exceptions')",
        "(2, 1)",
        r"(b'\x00\x00\x00\x02', 'm')",
        "(1.0, 6, b'n', 1.5)",
        "(1.0, 8)",
        "(2.0, 2.0, -1, 7, [1, 2])",
    ]


def test_a_name_that_is_not_pinned_is_noticed_in_any_process(tmp_path):
    source = """
        import farcall, threading
        from farcall.packing.state import padded
        farcall.dumps([threading.Lock(), farcall.wait, farcall.PackError("pinned"), padded])
        with farcall.Executor(workers=1) as ex:
            ex.submit(eval, "__import__('farcall.system.files').system.files.remove").result()
    """
    run_script(tmp_path, source, env={"UNPINNED_NAMES": str(tmp_path / "found")})
    assert {*(tmp_path / "found").read_text().split()} == {
        "farcall.packing.state.padded",
        "farcall.system.files.remove",
    }
