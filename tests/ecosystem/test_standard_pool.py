"""Programs that were written for `ProcessPoolExecutor` or loky work unchanged, each in a fresh process."""

import concurrent.futures
import multiprocessing
import multiprocessing.pool
import os
import traceback
import types

import pytest

import farcall

from support import commands
from support.engines import backend_url, engine
from support.processes import run_script

ENGINES = ["local", *(pytest.param(name, marks=[engine, pytest.mark.slow]) for name in ("dask", "ray"))]
SAVING = """
    import dataclasses, functools, pickle, farcall

    def config(x):
        return 2 * x

    @dataclasses.dataclass
    class Model:
        activation: object = None

    class Unused:
        pass

    def save(path, model=None):
        with open(path, "wb") as file:
            pickle.dump(model or Model(config), file)

    def load(path):
        with open(path, "rb") as file:
            return pickle.load(file)

    def load_model(path):
        return type(load(path)) is Model and load(path).activation is config

    if __name__ == "__main__":
        with farcall.Executor(workers=1) as ex:
            path = __file__ + ".pickle"
            for _ in range(2):
                ex.submit(save, path).result()
                assert load(path) == Model(config)
                assert ex.submit(lambda: config(2)).result() == 4  # The worker now has another copy of it.
            assert pickle.loads(ex.submit(pickle.dumps, [Model()]).result()) == [Model()]
            assert list(map(pickle.loads, ex.map(pickle.dumps, [Model(1), Model(2)]))) == [Model(1), Model(2)]
            assert ex.submit(load_model, path).result()

            # What only an earlier task brought may be out of date, and is not used.
            error = ex.submit(load, path).exception()
            assert isinstance(error, AttributeError) and "Model" in str(error), error

            @dataclasses.dataclass
            class Model:
                depth: int = 3

            assert pickle.loads(ex.submit(functools.partial(pickle.dumps, Model())).result()) == Model()
"""


@pytest.mark.parametrize("name", ENGINES)
def test_a_task_pickles_the_scripts_classes_and_functions(tmp_path, name):
    with backend_url(name) as url:
        run_script(tmp_path, SAVING, env={"FARCALL_BACKEND": url})


@pytest.mark.large
def test_a_task_saves_a_torch_model_of_the_scripts_class(tmp_path):
    pytest.importorskip("torch")
    source = """
        import torch, farcall

        class Tiny(torch.nn.Linear):
            pass

        with farcall.Executor(workers=1) as ex:
            ex.submit(lambda: torch.save(Tiny(2, 1), "made.pt")).result()
            ex.submit(torch.save, torch.nn.Sequential(Tiny(2, 1)), "given.pt").result()
        made, given = (torch.load(name, weights_only=False) for name in ("made.pt", "given.pt"))
        assert type(made) is type(given[0]) is Tiny
    """
    run_script(tmp_path, source)


@pytest.mark.parametrize("method", [m for m in ("fork", "spawn") if m in multiprocessing.get_all_start_methods()])
def test_what_an_initializer_gets_from_multiprocessing_is_shared_with_the_script(tmp_path, method):
    source = f"""
        import multiprocessing, time, farcall

        def set_up(*given):
            global counter, cells, lock, queue, go, barrier
            counter, cells, lock, queue, go, barrier = given

        def work(n):
            queue.put(n)
            assert go.wait(60)
            barrier.wait(60)
            for _ in range(50):
                with counter.get_lock():
                    seen = counter.value
                    time.sleep(0.001)
                    counter.value = seen + 1
            cells[n] = n + 0.5
            return lock.acquire(timeout=0.05), lock.acquire(False)

        context = multiprocessing.get_context({method!r})
        counter, cells, lock = context.Value("i", 7), context.RawArray("d", 2), context.Lock()
        queue, go, barrier = context.Queue(), context.Event(), context.Barrier(2)
        given = counter, cells, lock, queue, go, barrier
        with farcall.Executor(2, initializer=set_up, initargs=given, progress=False) as ex, lock:
            futures = [ex.submit(work, n) for n in range(2)]
            assert {{queue.get(timeout=60), queue.get(timeout=60)}} == {{0, 1}}
            go.set()
            assert [future.result() for future in futures] == [(False, False)] * 2
        assert (counter.value, list(cells)) == (107, [0.5, 1.5])
    """
    assert run_script(tmp_path, source).stderr == ""


def test_a_task_that_dies_inside_a_lock_holds_up_nobody():
    lock = multiprocessing.Lock()

    def enter(die):
        with lock:
            return os._exit(1) if die else "entered"

    with farcall.Executor(1, initializer=id, initargs=(lock,)) as ex:
        assert isinstance(ex.submit(enter, True).exception(60), farcall.WorkerLost)
        assert ex.submit(enter, False).result(60) == "entered"
        for other in multiprocessing.Lock(), multiprocessing.RawValue("i"):
            with pytest.raises(farcall.PackError, match=r"initargs=|shared memory"):
                ex.submit(id, other)
        with pytest.raises(farcall.PackError, match="initargs="):
            farcall.dumps(lock)


def test_only_a_process_with_the_scripts_key_can_borrow():
    from multiprocessing.connection import Client

    from farcall.packing.lending import lender

    with pytest.raises(multiprocessing.AuthenticationError):
        Client(lender.address(), authkey=b"another key")
    Client(lender.address(), authkey=multiprocessing.current_process().authkey).close()


@pytest.mark.engine
def test_a_lock_is_refused_for_workers_that_may_be_elsewhere():
    with pytest.raises(farcall.PackError, match=r"initargs.*multiprocessing lock"):
        farcall.Executor("dask", 1, initializer=id, initargs=(multiprocessing.Lock(),))


def test_a_journal_resumes_with_a_lock_but_not_with_a_shared_value(tmp_path):
    source = """
        import multiprocessing, farcall

        def set_up(given):
            global shared
            shared = given

        def look(name):
            print(name)
            return shared is not None

        for name, shared in ("lock", multiprocessing.Lock()), ("value", multiprocessing.Value("i")):
            with farcall.Executor(1, journal=name, initializer=set_up, initargs=(shared,)) as ex:
                assert ex.submit(look, name).result()
    """
    assert [run_script(tmp_path, source).stdout for _ in range(2)] == ["lock\nvalue\n", "value\n"]


def test_a_managers_object_lives_until_its_tasks_have_run(tmp_path):
    source = """
        import gc, multiprocessing, time, farcall

        def start(ex, manager, gate):
            later = ex.options(after=gate)
            bound = manager.list([1, 2])
            calls = [later.submit(len, manager.list([1])), later.submit(lambda: len(bound))]
            return calls, later.array(len, [manager.list(range(n)) for n in (3, 4)])

        if __name__ == "__main__":
            with multiprocessing.Manager() as manager:
                go = manager.Event()
                with farcall.Executor(workers=1) as ex:
                    calls, array = start(ex, manager, ex.submit(go.wait))
                    gc.collect()
                    go.set()
                    assert [*(call.result() for call in calls), *array.results()] == [1, 2, 3, 4]
                del calls, array, ex
                deadline = time.monotonic() + 30
                while manager._number_of_objects() > 1:
                    assert time.monotonic() < deadline
                    gc.collect()
    """
    run_script(tmp_path, source)


def test_a_pool_that_a_task_can_reach_fails_only_if_it_is_used():
    with farcall.Executor(1) as ex, concurrent.futures.ThreadPoolExecutor() as threads:
        with multiprocessing.pool.ThreadPool(1) as pool:
            toolbox = types.SimpleNamespace(map=ex.map, ex=ex, threads=threads, imap=pool.imap, factor=3)
            assert list(toolbox.map(lambda n: toolbox.factor * n, [1, 2])) == [3, 6]
            uses = {
                "a task cannot submit": lambda: toolbox.map(abs, [1]),
                "the process that made it": lambda: toolbox.ex.submit(abs, 1),
                "executor's workers": lambda: toolbox.threads.submit(abs, 1),
                "pool's workers": lambda: toolbox.imap(abs, [1]),
            }
            for reason, use in uses.items():
                with pytest.raises(farcall.PackError, match=reason):
                    ex.submit(use).result()
        with pytest.raises(farcall.PackError, match=r"argument obj: a farcall executor"):
            ex.submit(id, ex)


def test_deaps_toolbox_may_hold_the_executors_map_and_still_resumes(tmp_path):
    pytest.importorskip("deap")
    source = """
        import farcall
        from deap import base

        toolbox = base.Toolbox()
        toolbox.register("square", pow, exp=2)

        def fitness(n):
            print("ran")
            return toolbox.square(n)

        with farcall.Executor(1, journal="run.farcall") as ex:
            toolbox.register("map", ex.map)
            print(list(toolbox.map(fitness, [3])))
    """
    assert [run_script(tmp_path, source).stdout for _ in range(2)] == ["ran\n[9]\n", "[9]\n"]


@pytest.mark.parametrize("name", ENGINES)
def test_piped_output_is_what_the_tasks_printed_however_much(tmp_path, name):
    source = """
        import sys, farcall

        def rows(count):
            for n in range(count):
                print(n, "\\x1b[1m" * 250, sep=",")
            print("a note", file=sys.stderr)
            print("no newline", end="")

        if __name__ == "__main__":
            with farcall.Executor(1, journal="run.farcall") as ex:
                ex.submit(rows, 8000).result()
    """
    with backend_url(name) as url:
        done = run_script(tmp_path, source, env={"FARCALL_BACKEND": url})
    expected = [f"{n}," + "\x1b[1m" * 250 for n in range(8000)] + ["no newline"]
    lines = done.stdout.split("\n")
    assert (len(lines), lines == expected) == (len(expected), True) and "[rows#0] a note\n" in done.stderr
    assert "[rows#0] 7999,\n" in commands.farcall("logs", tmp_path / "run.farcall").stdout


@pytest.mark.parametrize("name", ENGINES)
def test_exported_thread_counts_hold_unless_the_task_states_its_cpus(tmp_path, name):
    source = """
        import os, farcall

        def counts():
            names = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS"
            return "".join(os.environ[name] for name in names)

        if __name__ == "__main__":
            with farcall.Executor(workers=1) as ex:
                futures = [ex.submit(counts), ex.options(resources={"CPU": 1}).submit(counts)]
                del os.environ["OMP_NUM_THREADS"]
                print(*(future.result() for future in [*futures, ex.submit(counts)]))
    """
    with backend_url(name) as url:
        env = {"FARCALL_BACKEND": url, "OMP_NUM_THREADS": "3", "MKL_NUM_THREADS": "2"}
        assert run_script(tmp_path, source, env=env).stdout == "3321 1111 1121\n"


def test_polars_has_as_many_threads_as_the_task_has_cpus():
    pytest.importorskip("polars")

    def threads():
        import polars

        return polars.thread_pool_size()

    with farcall.Executor(1, resources={"CPU": 3}) as ex:
        assert [ex.options(resources={"CPU": n}).submit(threads).result() for n in (1, 3)] == [1, 3]


def test_an_optuna_trial_travels_only_if_its_suggestions_reach_the_study(tmp_path):
    optuna = pytest.importorskip("optuna")
    with farcall.Executor(1) as ex:
        for storage in None, "sqlite:///:memory:":
            study = optuna.create_study(storage=storage)
            with pytest.raises(farcall.PackError, match=r"argument trial: the study.*\n.*storage="):
                ex.submit(lambda trial: None, study.ask())
        trial = study.ask()
        study.tell(trial, ex.submit(abs, trial.suggest_float("x", 0, 1)).result())
        assert study.best_params == {"x": study.best_value}

        study = optuna.create_study(storage=f"sqlite:///{tmp_path / 'study.db'}")
        trial = study.ask()
        study.tell(trial, ex.submit(lambda trial: trial.suggest_float("x", 0, 1), trial).result())
        assert study.best_params == {"x": study.best_value}


def test_a_tasks_child_is_refused_checkpoints_and_can_send_its_state_to_the_task(tmp_path):
    source = """
        import multiprocessing, os, time, farcall

        def rank(step, states):
            for call in farcall.restore, farcall.checkpoint:
                try:
                    call(step)
                except farcall.FarcallError as error:
                    states.put(str(error).partition(" was called in a process that a task started")[0])
            states.put(step + 1)

        def train(method):
            step, context = farcall.restore(0), multiprocessing.get_context(method)
            states = context.SimpleQueue()
            child = context.Process(target=rank, args=(step, states))
            child.start()
            child.join()
            assert child.exitcode == 0
            assert [states.get(), states.get()] == ["farcall.restore", "farcall.checkpoint"]
            if step:
                return states.get()
            time.sleep(1)  # Nothing is saved in a task's first second.
            farcall.checkpoint(states.get())
            raise RuntimeError("a rank was lost")

        methods = {"fork", "spawn"} & set(multiprocessing.get_all_start_methods())
        with farcall.Executor(2, initializer=farcall.restore) as ex:
            futures = [ex.options(retries=1).submit(train, method) for method in methods]
            assert {future.result() for future in futures} == {2}
    """
    run_script(tmp_path, source)


def test_a_traceback_that_travelled_knows_where_each_function_starts():
    pytest.importorskip("distributed")  # It enters a rule of its own for tracebacks.
    scope = {}
    exec("\n\ndef fit():" + "\n" * 5000 + "    raise ValueError", scope)
    with pytest.raises(ValueError) as caught:
        scope["fit"]()
    arrived = farcall.loads(farcall.dumps(caught.value))
    *_, (frame, line) = traceback.walk_tb(arrived.__traceback__)
    assert (frame.f_code.co_firstlineno, frame.f_lineno, line) == (3, 5003, 5003)
    assert traceback.extract_tb(arrived.__traceback__)[-1].lineno == 5003


def test_a_numpy_view_of_a_shared_array_in_initargs_stays_shared():
    np = pytest.importorskip("numpy")

    def set_up(view):
        global out
        out = view

    def fill(index):
        out[index] = index + 1

    whole = np.frombuffer(multiprocessing.RawArray("d", 5))
    with farcall.Executor(workers=1, initializer=set_up, initargs=(whole[1::2],)) as ex:
        list(ex.map(fill, range(2)))
    assert whole.tolist() == [0, 1, 0, 2, 0]


def test_what_a_module_prints_on_import_is_in_piped_output_once(tmp_path):
    (tmp_path / "table.py").write_text("print('n')\ndef row(n): print(n)")
    source = "import farcall, table\nwith farcall.Executor(workers=1) as ex: list(ex.map(table.row, [2, 3]))"
    assert run_script(tmp_path, source).stdout == "n\n2\n3\n"
