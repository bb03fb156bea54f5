"""After IPython's autoreload, a task runs what the notebook's own process runs."""

import pytest

from support.processes import run_script

pytestmark = pytest.mark.slow

LAB = """
import contextlib, functools

SCALE = 1

def wrapping(f):
    @functools.wraps(f)
    def wrapper(*args):
        return f(*args) + 1100
    return wrapper

def bare(f):
    return lambda *args: f(*args)

@wrapping
def wrapped():
    return SCALE * 1200

@bare
def unnamed():
    return 1300

@contextlib.contextmanager
def managed():
    yield 1400

@functools.singledispatch
def dispatched(x):
    return 1500

class Base:
    def inherited(self):
        return 0

class Model(Base):
    @contextlib.contextmanager
    def opened(self):
        yield 1600

    def inherited(self):
        return super().inherited() + 1700

    @wrapping
    def decorated(self):
        return 1800

    @property
    def size(self):
        return 1900
    @size.setter
    def size(self, new): pass

TABLE = {"held": wrapped}
"""

NOTEBOOK = """
    import os, pathlib, time
    from IPython.core.interactiveshell import InteractiveShell

    shell, lab, stamps = InteractiveShell.instance(), pathlib.Path("lab.py"), iter(range(10, 1000, 10))

    def cell(text):
        shell.run_cell(text, store_history=True).raise_error()

    def edit(old, new):
        assert old in lab.read_text()
        lab.write_text(lab.read_text().replace(old, new))
        os.utime(lab, (time.time() + next(stamps),) * 2)

    cell("%load_ext autoreload\\n%autoreload 2")
"""


def run_notebook(folder, cells):
    pytest.importorskip("IPython")
    return run_script(folder, NOTEBOOK + cells, env={"IPYTHONDIR": str(folder / ".ipython")})


def test_functions_that_are_patched_in_place_reach_the_workers(tmp_path):
    (tmp_path / "lab.py").write_text(LAB)
    cells = """
    cell('''
    import farcall, lab
    from lab import wrapped
    ex, seen = farcall.Executor(1, journal="run.farcall"), []

    def everything():
        model = lab.Model()
        with lab.managed() as managed:
            functions = lab.wrapped(), wrapped(), lab.TABLE["held"](), lab.unnamed(), managed, lab.dispatched(0)
        # IPython leaves a generator function in its place, or a wrapper of the old one.
        opened = model.opened()
        opened = next(getattr(opened, "gen", opened))
        return *functions, opened, model.inherited(), model.decorated(), lab.Model.size.fset is None
    ''')
    same = "seen.append(everything()); assert ex.submit(everything).result() == seen[-1], seen[-1]"
    cell(same)
    for number in 1200, 1300, 1400, 1500, 1600, 1700, 1800, 1201, 1100:
        edit(str(number), str(number + 1))
        cell(same)
    edit("    @size.setter\\n    def size(self, new): pass", "")
    cell(same)
    cell("lab.SCALE = 2\\n" + same)
    assert len(set(shell.user_ns["seen"])) >= 10
    """
    assert "cannot be compared" not in run_notebook(tmp_path, cells).stderr


EDITED = """
import math
FACTOR = 2
EARLY = 100

def add(x, step=1):
    return math.floor(x * FACTOR) + step

def early():
    return 1000

class Base:
    def shift(self, x):
        return x

class Model(Base):
    LIMIT = 1

    def shift(self, x):
        return super().shift(x) + 10 * self.LIMIT

AT_IMPORT = early()
"""

SWEEP = """
    cell('''
    import os, farcall, lab, other
    from lab import add
    ex = farcall.Executor(1, journal="run.farcall")

    def task(x):
        return add(x), lab.Model().shift(x), lab.early(), lab.AT_IMPORT, lab.EARLY, other.EARLY

    def traced(x):
        return task(x), os.urandom(8).hex()

    def sweep():
        answer, mark = ex.submit(traced, 1).result()
        assert answer == task(1), (answer, task(1))
        return mark
    ''')

    def sweep():
        shell.run_cell("mark = sweep()", store_history=True, cell_id="sweep").raise_error()
        return shell.user_ns["mark"]
"""


@pytest.mark.parametrize("mode", ["2", "2 --full"])
def test_results_after_an_edit_are_reused_after_a_restart(tmp_path, mode):
    (tmp_path / "lab.py").write_text(EDITED)
    (tmp_path / "other.py").write_text("from lab import EARLY, add")
    start = f"""
    cell("%autoreload {mode}")"""
    edits = """
    first = sweep()
    edit("FACTOR = 2", "FACTOR = 3")
    assert sweep() != first
    edit("FACTOR = 3", "FACTOR = 2")
    assert sweep() == first
    edit("def early", "def plot(): pass\\n\\ndef early")
    for old, new in ("+ step", "+ 2 * step"), ("step=1", "step=5"), ("+ 10", "+ 20"), ("FACTOR = 2", "FACTOR = 4"):
        edit(old, new)
        mark = sweep()
    print(mark)
    """
    # An import has used these, so this process is no longer what a fresh one would be.
    later = """
    print(sweep())
    cell("lab.Model.LIMIT = 7")
    for old, new in ("+ 20", "+ 30"), ("EARLY = 100", "EARLY = 200"), ("return 1000", "return 2000"):
        edit(old, new)
        sweep()
        edit(new, old)
    """
    assert run_notebook(tmp_path, start + SWEEP + edits).stdout == run_notebook(tmp_path, start + SWEEP + later).stdout


def test_a_function_that_is_put_in_a_module_finds_its_globals_as_they_are_now(tmp_path):
    (tmp_path / "lab.py").write_text("SCALE, hook = 1, None\ndef make():\n    return lambda: SCALE\n")
    source = """
        import farcall, lab, statistics

        def own():
            return SCALE + SIZES[0]

        with farcall.Executor(1) as ex:
            SIZES = [0]
            for lab.hook in lab.make(), own:
                for SCALE in 2, 3:
                    lab.SCALE = 10 * SCALE
                    for SIZES[0] in 100, 200:
                        assert ex.submit(lambda: lab.hook()).result() == lab.hook(), (lab.hook, SCALE, SIZES)
            statistics.mean = own
            for SCALE in 4, 5:
                for SIZES[0] in 100, 200:
                    assert ex.submit(lambda: statistics.mean()).result() == own(), (SCALE, SIZES)
    """
    run_script(tmp_path, source)
