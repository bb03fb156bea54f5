"""With one executor, a notebook's cell that is run again is like a script that is run again."""

import pytest

import farcall

from support.processes import run_script

pytestmark = pytest.mark.slow

NOTEBOOK = """
    import os, pathlib, sys
    from IPython.core.interactiveshell import InteractiveShell

    shell, calls = InteractiveShell.instance(), pathlib.Path(sys.argv[1])
    names = shell.user_ns
    calls.touch()

    def cell(name, text, fails=False):
        "Run a cell, and return how many tasks it has run."
        before = len(calls.read_text())
        result = shell.run_cell(text, store_history=True, cell_id=name)
        if not fails:
            result.raise_error()
        return len(calls.read_text()) - before

    def table(name, **options):
        return [(row["x"], row["result"]) for row in names["farcall"].records("run.farcall", name, **options)]

    cell("start", f'''
    import os, pathlib, threading, time, farcall
    ex = farcall.Executor(1, journal="run.farcall", progress=False)

    def tick():
        with open({str(calls)!r}, "a") as file:
            file.write("x")

    def square(x):
        tick()
        return x * x

    def draw(x):
        tick()
        return os.urandom(8).hex()
    ''')
"""


@pytest.fixture
def notebook(tmp_path):
    pytest.importorskip("IPython")
    (project := tmp_path / "project").mkdir()
    env = {"IPYTHONDIR": str(tmp_path / "ipython")}
    return lambda cells: run_script(project, NOTEBOOK + cells, tmp_path / "calls", env=env)


def test_a_cell_has_its_own_results_again_and_counts_once(notebook):
    done = notebook("""
    for way in "list(ex.map(square, XS))", "[ex.submit(square, x).result() for x in XS]":
        for power, xs, ran in (2, [1, 2], 2), (2, [1, 2], 0), (2, [3, 1, 2], 1), (3, [1, 2], 2), (2, [2, 3], 0):
            cell("define", f"def square(x):\\n    tick()\\n    return x ** {power}")
            assert cell("sweep", "got = " + way.replace("XS", str(xs))) == ran, (way, power, xs)
            assert names["got"] == [x**power for x in xs]
            assert table("square") == [(x, x**power) for x in xs]
    assert len(table("square", run=1)) == 22 and table("square #3") == [(3, 9), (1, 1), (2, 4)]

    # Identical calls stay separate: in one cell, in two, and in what may be two.
    twice, seen = "got = [*ex.map(draw, [0, 0]), *ex.map(draw, [0]), ex.submit(draw, 0).result()]", {}
    for name, ran in ("a", 4), ("b", 4), ("a", 0), ("b", 0):
        assert cell(name, twice) == ran
        assert seen.setdefault(name, names["got"]) == names["got"]
    assert len({*seen["a"], *seen["b"]}) == len(table("draw")) == 8
    assert [cell(None, twice) for _ in range(2)] == [4, 4]
    assert [cell("anew", "ex.options(reuse=False).submit(draw, 0).result()") for _ in range(2)] == [1, 1]

    # A dependent and a large value; and a file that is edited between two runs.
    cell("read", "def read(x):\\n    tick()\\n    return pathlib.Path('data').read_text() * x")
    for text, ran in ("a", 1), (None, 0), ("bc", 1), (None, 0):
        if text:
            pathlib.Path("data").write_text(text)
        assert cell("chain", "got = ex.submit(str.upper, ex.submit(read, 2_000_000)).result()") == ran
        assert names["got"] == (pathlib.Path("data").read_text() * 2_000_000).upper()

    # A thread of an earlier cell does not work for the one that happens to run.
    cell("pool", "import concurrent.futures as cf; pool = cf.ThreadPoolExecutor(1); pool.submit(int).result()")
    assert [cell("poll", "pool.submit(lambda: ex.submit(draw, 1).result()).result()") for _ in range(2)] == [1, 1]
    """)
    assert "has changed since" not in done.stderr and "is not called as" not in done.stderr


@pytest.mark.parametrize("name", ["sweep", None])
def test_an_interrupted_cell_goes_on_and_a_restart_runs_nothing(notebook, name):
    cells = f"""
    cell("define", '''
    def search(stop):
        found = []
        for x in range(4):
            if x == stop:
                raise KeyboardInterrupt
            found.append(ex.submit(square, x).result() + sum(ex.map(square, [x, 10])))
        return found
    ''')
    is_first = not calls.read_text()
    if is_first:
        names["stop"] = 2
        assert cell({name!r}, "got = search(stop)", fails=True) == 6
    names["stop"] = None
    assert cell({name!r}, "got = search(stop)") == (6 if is_first else 0)
    assert names["got"] == [2 * x * x + 100 for x in range(4)] and len(table("square")) == 12
    """
    for _ in range(2):
        notebook(cells)


def test_a_cell_waits_for_the_tasks_that_it_has_left_running(notebook):
    done = notebook("""
    cell("block", '''
    import contextlib, subprocess, sys
    gate = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)

    def outlast(pid):
        with contextlib.suppress(ProcessLookupError):
            while not os.kill(pid, 0):
                time.sleep(0.01)

    first = ex.submit(outlast, gate.pid)
    ''')
    for _ in range(2):
        cell("sweep", "rows = ex.options(after=first).array(square, [1, 2, 3])")
    assert table("square") == [(1, None), (2, None), (3, None)]
    cell("wait", "gate.communicate(b'go'); got = list(rows.results())")
    assert names["got"] == [1, 4, 9] and calls.read_text() == "xxx"
    """)
    assert "square waits for the tasks that this cell submitted before" in done.stderr


def test_a_class_that_is_defined_again_is_another_class(notebook):
    notebook("""
    define, make = "import dataclasses\\n@dataclasses.dataclass\\nclass Point:\\n    x: int", "point = Point(1)"
    cell("tasks", "def same(p): return p\\ndef is_new(p):\\n    tick()\\n    return isinstance(p, Point)")
    compare = "assert [ex.submit(task, point).result() for task in (same, is_new)] == [point, type(point) is Point]"
    for cells, ran in ((define, make), 1), ((define,), 1), ((make,), 0), ((define, make), 0), ((), 0):
        for text in cells:
            cell(text, text)
        assert cell("compare", compare) == ran, cells
    """)


def test_what_only_a_notebook_has(notebook):
    done = notebook("""
    cell("show", "def show(x):\\n    display({'x': x})\\n    return x\\nassert ex.submit(show, 1).result() == show(1)")
    cell("magic", "def timed():\\n    %time 1\\nex.submit(timed)", fails=True)
    assert "%magics" in str(shell.last_execution_result.error_in_exec)
    cell("later", "with farcall.Executor(1, journal='run.farcall'): pass\\nex.submit(int)", fails=True)
    assert "a later executor has taken over the journal run.farcall" in str(shell.last_execution_result.error_in_exec)
    """)
    assert done.stdout.count("{'x': 1}") == 2 and "waiting for the tasks" not in done.stderr


def test_a_changed_setting_or_variable_is_named(tmp_path):
    pytest.importorskip("numpy")
    source = """
        import os, farcall, numpy
        from numpy.polynomial import Polynomial

        def show():
            return str(Polynomial([1 / 3]))

        for change in int, lambda: numpy.set_printoptions(precision=2), lambda: os.environ.update(MODE="fast"):
            change()
            with farcall.Executor(1, journal="run.farcall") as ex:
                assert ex.submit(show).result() == show()
    """
    warnings = [line for line in run_script(tmp_path, source).stderr.splitlines() if "has changed" in line]
    causes = [line.partition(": ")[2].partition(". Its")[0] for line in warnings]
    assert causes == ["a setting of numpy differs", "the variable MODE differs"]


def test_a_submit_after_a_map_is_not_called_a_change(tmp_path, caplog):
    for call in lambda ex: next(ex.map(abs, [-1])), lambda ex: ex.submit(abs, -1).result():
        with farcall.Executor(1, journal=tmp_path / "run.farcall") as ex:
            assert call(ex) == 1
    assert "recorded through `map` or `array`" in caplog.text and "has changed" not in caplog.text
