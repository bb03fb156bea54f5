"""A Windows client, under Wine, with Linux workers on Dask. Both have the Python that runs this test."""

import pytest

from support import dask
from support.processes import ROOT, run_python, write_script

pytestmark = [pytest.mark.engine, pytest.mark.windows]

SOURCE = """
    import ctypes, sys, farcall
    from pathlib import Path
    from lab.model import describe

    def show(fn, *args):
        future = ex.submit(fn, *args)
        print(ascii(future.exception(60) or future.result()))

    with farcall.Executor(sys.argv[1], files=["tables"], journal="run.farcall") as ex:
        print(sys.platform)
        show(describe)
        show(lambda: farcall.locate("tables/prices.csv").read_text())
        show(lambda path: path.read_text(), Path("tables/prices.csv").absolute())
        show(str, Path("out", "a.txt"))
        show(lambda numbers: (list(numbers), ctypes.sizeof(numbers)), (ctypes.c_int * 2)(1, -2))
        show(len, bytes(3 << 20))
        print(ex.submit(lambda: Path("out", "b.txt")).result(60))
        show(str, Path("C:/elsewhere/a.txt"))
        show(lambda library: library.abs(-1), ctypes.CDLL("ucrtbase"))
        show(lambda text: text.value, ctypes.create_unicode_buffer("ab"))
"""
MODEL = """
    import pathlib, sys
    def describe(): return sys.platform, pathlib.Path(__file__).with_name("rate.txt").read_text()
"""


def test_modules_files_paths_and_handles_are_translated_or_refused(tmp_path):
    files = {"lab/__init__.py": "", "lab/model.py": MODEL, "lab/rate.txt": "5", "tables/prices.csv": "9"}
    for name, text in files.items():
        write_script(tmp_path, text, name)
    write_script(tmp_path, SOURCE)
    with dask.cluster(1) as cluster:
        wine = ROOT / "scripts" / "with_wine.py", ROOT / ".venv-windows"
        done = run_python(*wine, "-W", "ignore", "script.py", cluster.url, cwd=tmp_path)
    *values, path, library, text = [line for line in done.stdout.splitlines() if not line.startswith("farcall:")]
    assert values == ["win32", "('linux', '5')", "'9'", "'9'", "'out/a.txt'", "([1, -2], 8)", "3145728", "out\\b.txt"]
    assert "UnpackError" in path and "elsewhere" in path
    assert "UnpackError" in library and "ucrtbase" in library
    assert "UnpackError" in text and "c_wchar" in text
