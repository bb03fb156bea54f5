"""The user's code on the local back end."""

import shutil
import subprocess
import sysconfig

import pytest

from support.processes import run_python, run_script, write_script

PACKAGE = {
    "lab/__init__.py": "",
    "lab/model.py": """
        import dataclasses, pathlib
        @dataclasses.dataclass
        class Fit:
            value: int
        def fit(x):
            from .inner.scale import scale
            return Fit(scale(x) + int((pathlib.Path(__file__).parent / "offset.txt").read_text()))
        """,
    "lab/inner/__init__.py": "",
    "lab/inner/scale.py": "import constants\ndef scale(x): return x * constants.FACTOR",
    "lab/offset.txt": "100",
    "constants.py": "FACTOR = 3",
    "late.py": "VALUE = 7",
    "tables/a.txt": "listed",
}


def test_code_and_files_reach_workers_that_cannot_read_the_originals(tmp_path):
    for name, text in PACKAGE.items():
        write_script(tmp_path / "code", text, name)
    script = """
        import os, sys, farcall
        sys.path.append(os.path.abspath("code"))
        import lab.model

        def late_import():
            import late
            return late.VALUE

        def everything():
            import late
            return lab.model.fit(2), late.VALUE, farcall.locate("tables/a.txt").read_text(), late.__file__

        with farcall.Executor("local", workers=1, files=["code/tables"]) as ex:
            assert ex.submit(lab.model.fit, 1).result() == lab.model.Fit(103)
            assert ex.submit(late_import).result() == 7
            os.rename("code", "hidden")
            *values, copy = ex.options(fresh=True).submit(everything).result()
            assert values == [lab.model.Fit(106), 7, "listed"], values
            assert os.path.exists(copy)
        assert not os.path.exists(copy)
        """
    run_script(tmp_path, script)


def test_an_edit_takes_effect_in_the_next_executor(tmp_path):
    script = """
        import pathlib, farcall

        def task():
            import edited
            return edited.VALUE

        for value in 1, 2:
            pathlib.Path("edited.py").write_text(f"VALUE = {value}")
            with farcall.Executor("local", workers=1) as ex:
                print(ex.submit(task).result())
        """
    assert run_script(tmp_path, script, env={"PYTHONDONTWRITEBYTECODE": ""}).stdout.split() == ["1", "2"]


def test_a_journal_reruns_only_what_an_edit_touches(tmp_path):
    stages = """
        def ran(name):
            with open("ran", "a") as log:
                print(name, file=log)
        def first(x):
            ran("one")
            return x + 1
        def second(x):
            ran("two")
            return x * 10
        """
    script = """
        import farcall
        from stages import first, second
        with farcall.Executor("local", workers=1, journal="run.farcall") as ex:
            print(ex.submit(second, ex.submit(first, 1)).result())
        """
    results = []
    for text in stages, stages.replace("10", "20"), stages.replace("10", "20") + "# A comment":
        write_script(tmp_path, text, "stages.py")
        results.append(run_script(tmp_path, script).stdout.strip())
    assert results == ["20", "40", "40"]
    assert (tmp_path / "ran").read_text().split() == ["one", "two", "two"]


def test_a_package_run_as_a_module_keeps_its_relative_imports(tmp_path):
    main = """
        import farcall, os
        def task():
            from .part import VALUE
            return VALUE
        with farcall.Executor("local", workers=1) as ex:
            ex.submit(task).result()
            os.rename("app", "hidden")
            print(ex.options(fresh=True).submit(task).result())
        """
    for name, text in {"app/__init__.py": "", "app/part.py": "VALUE = 5", "app/main.py": main}.items():
        write_script(tmp_path, text, name)
    assert run_python("-m", "app.main", cwd=tmp_path).stdout.split() == ["5"]


EXTENSION = """
#include <Python.h>
static PyObject *six(PyObject *self, PyObject *unused) { return PyLong_FromLong(6); }
static PyMethodDef methods[] = {{"six", six, METH_NOARGS}, {0}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "compiled", 0, -1, methods};
PyMODINIT_FUNC PyInit_compiled(void) { return PyModule_Create(&module); }
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_compiled_code_travels_and_its_edits_reach_the_journal(tmp_path):
    script = """
        import ctypes, os, sys, farcall
        sys.path.append(os.path.abspath("code"))
        from compiled import six
        library = ctypes.CDLL("code/libown.so")

        def task():
            return six() * library.factor()

        with farcall.Executor("local", workers=1, journal="run.farcall") as ex:
            first = ex.submit(task).result()
            os.rename("code", "hidden")
            print(first, ex.options(fresh=True).submit(task).result())
        os.rename("hidden", "code")
        """

    def build(source, name):
        include = sysconfig.get_path("include")
        c_file = write_script(tmp_path / "code", source, "source.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-I", include, "-o", c_file.with_name(name), c_file], check=True)

    build(EXTENSION, "compiled.so")
    for factor in 7, 8:
        build(f"int factor(void) {{ return {factor}; }}", "libown.so")
        assert run_script(tmp_path, script).stdout.split() == [str(6 * factor)] * 2
