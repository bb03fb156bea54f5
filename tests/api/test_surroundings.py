"""A script's tasks find what a plain call would find, and leave no harm behind."""

import gzip
import sqlite3

import pytest

from support.processes import PEAK_BYTES, run_script, write_script


def test_tasks_follow_the_folder_and_variables_of_their_call_whatever_others_did(tmp_path):
    source = """
        import os, farcall
        def look(_=None):
            seen = os.path.basename(os.getcwd()), os.environ.get("REGION"), os.environ["OMP_NUM_THREADS"]
            os.chdir("/")
            os.environ["REGION"] = "spoiled"
            return seen
        with farcall.Executor(workers=1) as ex:
            arrays = []
            for name in "north", "south":
                os.mkdir(name)
                os.chdir(name)
                os.environ.update(REGION=name, OMP_NUM_THREADS="9")
                arrays.append(ex.array(look, range(300)))
            del os.environ["REGION"]
            assert ex.submit(look).result() == ("south", None, "9")
            assert [set(a.results()) for a in arrays] == [{("north", "north", "9")}, {("south", "south", "9")}]
    """
    run_script(tmp_path, source)


@pytest.mark.parametrize(
    "harm",
    [
        "sys.stdout.close()",
        "sys.stdout = io.StringIO()",
        "sys.stdout = io.TextIOWrapper(sys.stdout.detach())",
        "sys.stdout = io.TextIOWrapper(sys.stdout.buffer)",
        "os.close(1)",
        "os.dup2(os.open(os.devnull, os.O_WRONLY), 1)",
    ],
)
def test_one_task_cannot_spoil_the_output_of_the_next(tmp_path, harm):
    source = f"""
        import io, os, sys, farcall
        def task(n):
            if n % 2:
                print(n)
            else:
                {harm}
        sys.stdout.isatty = lambda: True
        with farcall.Executor(workers=1) as ex:
            list(ex.map(task, range(40)))
    """
    assert run_script(tmp_path, source).stdout.splitlines() == [f"[task[{n}]] {n}" for n in range(1, 40, 2)]


def test_a_programs_output_has_the_name_of_the_task_that_ran_it(tmp_path):
    source = """
        import os, subprocess, sys, farcall
        sys.stdout.isatty = lambda: True
        def solve(n):
            if n % 100 == 17:
                os.system(f"echo {n}") if n < 200 else subprocess.run(["echo", str(n)])
        with farcall.Executor(workers=1) as ex:
            list(ex.map(solve, range(400)))
    """
    assert run_script(tmp_path, source).stdout.splitlines() == [f"[solve[{n}]] {n}" for n in range(17, 400, 100)]


def test_files_that_a_worker_holds_open_are_whole_when_it_ends(tmp_path):
    source = """
        import gzip, farcall
        FILES = []
        def note(n):
            if not FILES:
                FILES.extend([open("plain", "w"), gzip.open("packed", "wt")])
            for file in FILES:
                file.write(str(n))
        with farcall.Executor(workers=1) as ex:
            list(ex.map(note, range(3)))
    """
    run_script(tmp_path, source)
    assert (tmp_path / "plain").read_bytes() == gzip.decompress((tmp_path / "packed").read_bytes()) == b"012"


def test_cyclic_garbage_does_not_pile_up(tmp_path):
    source = f"""
        import farcall
        def litter():
            cycle = [b"x" * 20_000_000]
            cycle.append(cycle)
            return {PEAK_BYTES}
        with farcall.Executor(workers=1) as ex:
            print(max(ex.submit(litter).result() for _ in range(30)))
    """
    assert int(run_script(tmp_path, source).stdout) < 120e6


def test_a_program_for_the_standard_pool_needs_only_another_import(tmp_path):
    source = """
        import multiprocessing, sys
        if sys.argv[1] == "farcall":
            from farcall import Executor as ProcessPoolExecutor
        else:
            from concurrent.futures import ProcessPoolExecutor
        TABLE, CACHE = None, {}
        def load(size):
            global TABLE, UNSET_BEFORE
            TABLE = UNSET_BEFORE = list(range(size))
            CACHE["size"] = size
        def look(n):
            return TABLE[n] + UNSET_BEFORE[n] + CACHE["size"]
        def apply(function, n):
            return function(n)
        if __name__ == "__main__":
            spawn = multiprocessing.get_context("spawn")
            with ProcessPoolExecutor(2, mp_context=spawn, initializer=load, initargs=(5,), max_tasks_per_child=9) as ex:
                print(list(ex.map(look, range(5))), ex.submit(apply, look, 1).result())
            with ProcessPoolExecutor(max_workers=1, initializer=int, initargs=("x",)) as ex:
                print(ex.submit(abs, 1).exception() is not None)
    """
    outputs = {run_script(tmp_path, source, pool).stdout for pool in ("standard", "farcall")}
    assert outputs == {"[5, 7, 9, 11, 13] 7\nTrue\n"}


def test_the_initializer_and_set_variables_count_in_keys_and_no_value_is_recorded(tmp_path):
    source = """
        import os, sys, farcall
        env = {"MODE": os.environ["TOKEN"]} if sys.argv[2] else ["TOKEN"]
        with farcall.Executor(workers=1, journal="run", initializer=int, initargs=[sys.argv[1]], env=env) as ex:
            print(ex.submit(os.urandom, 8).result())
    """
    runs = [
        ("1", "", "secret-a"),
        ("1", "", "secret-b"),
        ("2", "", "secret-a"),
        ("2", "x", "secret-c"),
        ("2", "x", "d"),
    ]
    values = [run_script(tmp_path, source, *args, env={"TOKEN": token}).stdout for *args, token in runs]
    assert values[0] == values[1] and len(set(values)) == 4
    assert b"secret-" not in (tmp_path / "run").read_bytes()


def test_returned_exceptions_count_as_failed_and_run_again_with_their_dependents(tmp_path):
    source = """
        import itertools, os, farcall
        def read(n):
            return 1 // (n % 2 + os.path.exists("__pycache__/mended"))
        with farcall.Executor(workers=1, journal="run") as ex:
            lenient = ex.options(return_exceptions=True)
            values = lenient.array(read, range(4)), lenient.submit(read, 0)
            print(ex.submit(lambda many, one: sum(isinstance(v, Exception) for v in [*many, one]), *values).result())
            endless = lenient.options(name="endless").map(int, itertools.cycle("x1"), buffersize=10)
            assert list(itertools.islice(endless, 100))[1::2] == [1] * 50
    """
    assert run_script(tmp_path, source).stdout == "3\n"
    (tmp_path / "__pycache__" / "mended").mkdir(parents=True)  # The journal does not look there.
    assert run_script(tmp_path, source).stdout == "0\n"
    counts = "SELECT sum(failed), sum(reused) FROM stages WHERE name = 'read' GROUP BY run"
    assert sqlite3.connect(tmp_path / "run").execute(counts).fetchall() == [(3, 0), (0, 2)]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_task_can_use_pools_of_its_own(tmp_path, method):
    write_script(tmp_path, "def offset(): return 100", "own.py")
    source = f"""
        import concurrent.futures, dataclasses, multiprocessing, farcall, own
        POWER = None
        @dataclasses.dataclass
        class Box:
            n: int
        def prepare(power):
            global POWER
            POWER = power
        def power(n):
            return n**POWER
        def boxed(box):
            return Box(power(box.n) + own.offset())
        def both():
            context, boxes = multiprocessing.get_context({method!r}), [Box(2), Box(3)]
            with context.Pool(1, prepare, (3,)) as pool:
                first = pool.map(boxed, boxes)
            with concurrent.futures.ProcessPoolExecutor(1, context, prepare, (2,)) as pool:
                return first + list(pool.map(boxed, boxes))
        with farcall.Executor(workers=1) as ex:
            assert ex.submit(both).result() == [Box(108), Box(127), Box(104), Box(109)]
    """
    run_script(tmp_path, source)


def test_a_managers_proxies_work(tmp_path):
    source = """
        import multiprocessing, farcall
        if __name__ == "__main__":
            with farcall.Executor(workers=1) as ex, multiprocessing.Manager() as manager:
                queue, table = manager.Queue(), manager.dict()
                ex.submit(lambda q, t: (q.put(1), t.update(k=2)), queue, table).result()
                ex.submit(queue.put, 3).result()
                assert (queue.get(), queue.get(), dict(table)) == (1, 3, {"k": 2})
    """
    run_script(tmp_path, source)


def test_records_reach_handlers_once_and_a_flood_is_cut(tmp_path):
    source = """
        import logging, farcall
        def step(count):
            for _ in range(count):
                logging.info("step")
            try:
                1 / 0
            except ZeroDivisionError:
                logging.getLogger("a.b").exception("went wrong", extra={"case": 7})
        with farcall.Executor(workers=1) as ex:
            ex.submit(step, 1).result()
            logging.basicConfig(filename="log", level=logging.INFO, format="%(taskName)s %(message)s")
            ex.submit(step, 1).result()
            ex.submit(step, 30_000).result()
    """
    stderr = run_script(tmp_path, source).stderr
    assert stderr.count("[step#0] went wrong") == 1 and "left out" in stderr
    lines = (tmp_path / "log").read_text().splitlines()
    assert lines[:3] == ["step#1 step", "step#1 went wrong", "Traceback (most recent call last):"]
    assert 100 < len(lines) < 30_000


def test_warnings_as_errors_spare_the_imports_that_the_client_made_before(tmp_path):
    write_script(tmp_path, "import warnings\nwarnings.warn('old')\nclass Own(Warning): pass\nV = 1", "noisy.py")
    source = """
        import warnings, noisy, farcall
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", noisy.Own)
        with farcall.Executor(workers=1) as ex:
            assert ex.submit(lambda: warnings.warn("quiet", noisy.Own) or noisy.V).result() == 1
            assert type(ex.submit(warnings.warn, "loud").exception()) is UserWarning
    """
    run_script(tmp_path, source)


@pytest.mark.slow
def test_a_library_can_copy_the_filters_that_make_warnings_errors(tmp_path):
    pytest.importorskip("sklearn")
    source = """
        import warnings, cloudpickle, farcall
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.utils.parallel import Parallel, delayed

        def raises(text, category):
            try:
                warnings.warn(text, category)
            except Warning:
                return True
            return False

        def after_pickling():
            warnings.filters[:] = cloudpickle.loads(cloudpickle.dumps(warnings.filters))
            return through_the_library()

        def through_the_library():
            cases = [("slow", ConvergenceWarning), ("Rough", FutureWarning), ("smooth", FutureWarning)]
            return Parallel()(delayed(raises)(*case) for case in cases)

        warnings.simplefilter("error", ConvergenceWarning)
        warnings.filterwarnings("error", "rough")
        with farcall.Executor(workers=1) as ex:
            for task in through_the_library, after_pickling:
                assert ex.submit(task).result() == task() == [True, True, False]
    """
    run_script(tmp_path, source)


def test_a_reload_changes_journal_keys_and_autoreload_is_followed(tmp_path):
    pytest.importorskip("IPython")
    source = """
        import os, pathlib, IPython
        shell = IPython.InteractiveShell.instance()
        def cell(text):
            shell.run_cell(text, store_history=True).raise_error()
        cell("%load_ext autoreload\\n%autoreload 2\\nimport farcall, prices")
        cell("ex = farcall.Executor(workers=1, journal='run')")
        for value in 1, 22, 333:
            pathlib.Path("prices.py").write_text(f"def price(): return {value}")
            os.utime("prices.py", (2e9 + value,) * 2)
            cell("print(prices.price(), ex.submit(prices.price).result())")
    """
    for _ in range(2):
        write_script(tmp_path, "def price(): return 1", "prices.py")
        done = run_script(tmp_path, source, env={"IPYTHONDIR": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"})
        assert done.stdout == "1 1\n22 22\n333 333\n"
