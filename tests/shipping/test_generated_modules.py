"""A task that generates a module gets the plain call's answer or a refusal, and the user's edits reach no run."""

import sys

import pytest

from support.projects import Project

pytestmark = pytest.mark.slow

SOURCE = """
import os, runpy, subprocess
from pathlib import Path
def make(text):
    {write}
def use(_):
    import rhs
    return rhs.VALUE
def load(_): return runpy.run_path("rhs.py")["VALUE"]
with farcall.Executor(workers=1, journal={journal!r}, progress=False) as ex:
    waiting = ex.submit(time.sleep, 0) if sys.argv[2] == "load" else ex.submit(use, None)
    used = ex.submit(globals()[sys.argv[2]], made := ex.submit(make, f"VALUE = {{sys.argv[1]}}"))
    print(repr(str(made.exception() or used.result())))
"""


@pytest.fixture
def job(tmp_path):
    job = Project(tmp_path / "project")
    job.write("rhs.py", "VALUE = 1")
    return job


@pytest.mark.parametrize(
    ("write", "journal"),
    [
        ("Path('rhs.py').write_text(text)", None),
        ("Path('draft').write_text(text); os.replace('draft', 'rhs.py')", None),
        pytest.param(
            "subprocess.run(f'echo {text} > rhs.py', shell=True)",
            "run.farcall",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the kernel's view"),
        ),
    ],
)
def test_a_task_that_changes_a_module_which_was_read_is_refused_and_both_advices_work(job, write, journal):
    source = SOURCE.format(write=write, journal=journal)
    assert "rhs.py, but the executor had read the module rhs" in job.run(source, 22, "use").value
    assert job.run(source, 22, "use").value == "22"
    assert job.run(source, 333, "load").value == "333"


@pytest.mark.parametrize(
    ("options", "write", "journal"),
    [
        ("concurrency=2", "Path('rhs.py').write_text(text)", None),
        pytest.param(
            "ranks=2", "os.environ['RANK'] == '1' and Path('rhs.py').write_text(text)", None, marks=pytest.mark.large
        ),
        pytest.param("concurrency=2", "os.system(f'echo {text} > rhs.py')", "run.farcall", marks=pytest.mark.large),
    ],
)
def test_a_concurrent_task_or_a_rank_is_refused_too(job, options, write, journal):
    source = SOURCE.format(write=write, journal=journal).replace("workers=1", "workers=2")
    source = source.replace("ex.submit(make", f"ex.options({options}).submit(make")
    assert "rhs.py, but the executor had read the module rhs" in job.run(source, 22, "use").value


@pytest.mark.large
def test_a_task_does_not_depend_on_the_source_that_an_earlier_one_has_written(job):
    source = """
def make():
    ran("make")
    Path("made.py").write_text(noise())
def other(): ran("other")
"""
    body = "[ex.submit(task).result() for task in (make, other)]"
    job.go(source, body)
    job.write("made.py", "edited")
    assert job.go(source, body).ran == ["make"]


def test_neither_an_edit_nor_a_module_that_the_script_has_imported_is_refused(job):
    job.write("imported.py", "VALUE = 1")
    source = """
        from pathlib import Path
        import imported
        def make(): return Path("imported.py").write_text("VALUE = 22")
        def use(*_):
            import rhs
            return rhs.VALUE, imported.VALUE
        with farcall.Executor(workers=1, progress=False) as ex:
            ex.submit(use).result()
            Path("rhs.py").write_text("VALUE = 22")
            print(ex.options(fresh=True).submit(use, ex.submit(make)).result())
    """
    assert job.run(source).value == (1, 1)


def test_a_module_is_not_imported_as_a_later_task_of_an_earlier_run_has_left_it(job):
    (job.folder / "rhs.py").unlink()
    source = """
def make(k): Path("rhs.py").write_text(f"VALUE = {k}")
def use(_):
    import rhs
    return rhs.VALUE
def both(ex):
    fresh = ex.options(fresh=True)
    return [fresh.submit(use, ex.submit(make, k)).result() for k in (1, 22)]
"""
    assert job.go(source, "both(ex)").value == [1, 22]
    with pytest.raises(AssertionError, match="the executor had read the module rhs"):
        job.go(source, "both(ex)")


def test_open_works_in_a_task_as_it_does_elsewhere(job):
    source = """
import pickle, traceback
def use():
    class Reader:
        opener = open
    try:
        open("missing")
    except OSError as error:
        frames = len(traceback.extract_tb(error.__traceback__))
    return Reader().opener(file="rhs.py").read(), pickle.loads(pickle.dumps(open)) is open, frames
"""
    assert job.go(source, "[ex.submit(use).result(), use()]").value == [("VALUE = 1", True, 1)] * 2
