"""Shared libraries that the user built, and workers on which they are missing or different."""

import importlib.util
import platform
import shutil
import subprocess

import pytest

from support.processes import run_script

SOURCE = """
static int hidden(int x) { return x + STEP; }
void *find_hidden(void) { return hidden; }
int step(int x) { return x + STEP; }
"""

SEND = """
import ctypes, os, pathlib, farcall
library = ctypes.CDLL("./libstep.so", ctypes.RTLD_GLOBAL)
library.find_hidden.restype = ctypes.c_void_p
hidden = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(library.find_hidden())
here = pathlib.Path.cwd()
os.chdir("/")
for name, obj in {"library": library, "symbol": library.step, "offset": hidden}.items():
    (here / name).write_bytes(farcall.dumps(obj))
"""

RECEIVE = """
import ctypes, os, pathlib, sys, farcall
from farcall.packing import relocation
payloads = {name: pathlib.Path(name).read_bytes() for name in ("library", "symbol", "offset")}
if sys.argv[1:]:
    relocation.relocate(*sys.argv[1:])
os.chdir("/")
for name, payload in payloads.items():
    try:
        obj = farcall.loads(payload)
        print((obj.step if name == "library" else obj)(1), hasattr(ctypes.CDLL(None), "find_hidden"))
    except farcall.UnpackError as error:
        print(error)
"""


def compile_library(folder, step):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    command = ["cc", "-shared", "-fPIC", f"-DSTEP={step}", "-o", folder / "libstep.so", "-xc", "-"]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    return folder / "libstep.so"


@pytest.fixture
def sent(tmp_path):
    path = compile_library(tmp_path, 1)
    run_script(tmp_path, SEND)
    return path


def receive(library, *args):
    return run_script(library.parent, RECEIVE, *args).stdout.splitlines()


def test_library_opened_by_a_relative_path_arrives_and_stays_global(sent):
    assert receive(sent) == ["2 True"] * 3


def test_shipped_copy_is_used(sent):
    copy = sent.rename(sent.with_name("shipped.so"))
    assert receive(sent, sent, copy) == ["2 True"] * 3


@pytest.mark.parametrize(("change", "words"), [("delete", "cannot be opened"), ("rebuild", "is different")])
def test_library_that_is_missing_or_different_is_named_with_the_worker(sent, change, words):
    sent.unlink()
    if change == "rebuild":
        compile_library(sent.parent, 2)
    errors = receive(sent)
    assert len(errors) == 3
    assert all(str(sent) in error and words in error and platform.node() in error for error in errors)


def test_library_replaced_under_the_sender_is_refused(tmp_path):
    compile_library(tmp_path, 1)
    script = """
        import ctypes, os, shutil, farcall
        library = ctypes.CDLL(os.path.abspath("libstep.so"))
        os.replace(shutil.copy("libstep.so", "new.so"), "libstep.so")
        print(farcall.check(library).problems[0].reason)
    """
    assert "deleted or replaced" in run_script(tmp_path, script).stdout


def test_symbol_or_export_that_is_missing_or_different(tmp_path):
    pytest.importorskip("scipy")
    script = """
        import ctypes, farcall, scipy
        from scipy.special import cython_special
        symbol = farcall.dumps(ctypes.CDLL("libm.so.6").hypot).replace(b"hypot", b"hyqot")
        export = farcall.dumps(scipy.LowLevelCallable.from_cython(cython_special, "cbrt"))
        table = cython_special.__pyx_capi__
        for change, payload in [({}, symbol), ({"cbrt": table["huber"]}, export), ({"cbrt": None}, export)]:
            table.update(change)
            try:
                farcall.loads(payload)
            except farcall.UnpackError as error:
                print(error)
    """
    symbol, different, missing = errors = run_script(tmp_path, script).stdout.splitlines()
    assert "hyqot is missing from" in symbol and "libm.so.6" in symbol
    assert "cython_special.cbrt is different" in different
    assert "cbrt is missing from scipy.special.cython_special" in missing
    assert all(platform.node() in error for error in errors)


@pytest.mark.slow
def test_compiled_cffi_module_and_importable_numba_objects(tmp_path):
    for module in "cffi", "numba":
        pytest.importorskip(module)
    # It cannot be imported in a process where another test has looked for pip.
    if not importlib.util.find_spec("setuptools"):
        pytest.skip("needs setuptools")
    (tmp_path / "kernels.py").write_text("import numba\n@numba.njit(cache=True)\ndef one(): return 1\n")
    send = """
        import cffi, farcall, kernels, numba, pathlib
        from numba.core.typing import cffi_utils
        builder = cffi.FFI()
        builder.cdef("typedef struct { int n; } box; int twice(int);")
        builder.set_source("built", "typedef struct { int n; } box; int twice(int x) { return 2 * x; }")
        builder.compile()
        import built
        cffi_utils.register_module(built)
        twice, box = built.lib.twice, built.ffi.new("box *", [4])
        pointer = built.ffi.addressof(built.lib, "twice")
        sent = kernels.one, numba.njit(lambda x: twice(x)), box, built.lib, pointer
        pathlib.Path("payload").write_bytes(farcall.dumps(sent))
    """
    load = """
        import farcall, pathlib
        one, jitted, box, lib, pointer = farcall.loads(pathlib.Path("payload").read_bytes())
        import built, kernels
        print(one is kernels.one, jitted(box.n), lib is built.lib, pointer(5))
    """
    run_script(tmp_path, send)
    assert run_script(tmp_path, load).stdout.split() == ["True", "8", "True", "10"]
