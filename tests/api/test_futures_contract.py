"""`Executor` as a `concurrent.futures.Executor`."""

import asyncio
import concurrent.futures as cf
import gc
import itertools
import operator
import re
import socket
import threading
import time

import pytest

import farcall
from farcall.testing.base import gated

from support.processes import run_python, run_script, wait_until


def test_futures_work_with_the_standard_functions(ex, tmp_path):
    slow, quick, bad = ex.submit(gated(tmp_path / "gate"), 1), ex.submit(list, "ab"), ex.submit(int, "x")
    assert isinstance(ex, cf.Executor) and isinstance(slow, cf.Future)
    assert cf.wait([slow, bad], 30, cf.FIRST_EXCEPTION).done == {bad}
    assert next(cf.as_completed([slow, quick], 30)) is quick
    with pytest.raises(TimeoutError):
        slow.result(0.01)
    assert slow.running() and not slow.cancel() and "running" in repr(slow)
    assert farcall.wait([slow, quick, quick], timeout=0.01) == ({quick}, {slow})
    (tmp_path / "gate").touch()
    assert (slow.result(30), slow.running(), quick.exception()) == (1, False, None)
    assert quick.result() is quick.result()
    assert "ValueError" in repr(bad)


def test_keywords_named_like_the_parameters_pass_through(ex):
    assert ex.submit(dict, fn=1, self=2).result() == {"fn": 1, "self": 2}


@pytest.mark.parametrize("error", [SystemExit(3), KeyboardInterrupt(), StopIteration(1), cf.CancelledError("own")])
def test_any_exception_is_the_tasks_own(ex, error):
    def throw(_):
        raise error

    assert repr(ex.submit(throw, 0).exception()) == repr(error)
    assert {repr(failure) for failure in ex.array(throw, range(30)).failures().values()} == {repr(error)}


def test_an_exception_that_holds_an_unsendable_object_keeps_its_type(ex):
    def fail():
        error = OSError(5, "link down")
        error.stream, error.port = (n for n in "ab"), 80
        raise error

    error = ex.submit(fail).exception()
    assert (type(error), error.errno, error.port, hasattr(error, "stream")) == (OSError, 5, 80, False)


def test_a_callback_may_block_submit_and_fail(caplog):
    seen = []
    with farcall.Executor(workers=1) as ex:
        first = ex.submit(time.sleep, 0.1)
        first.add_done_callback(lambda _: 1 / 0)
        first.add_done_callback(lambda _: seen.append(ex.submit(abs, -4).result(30)))
    first.add_done_callback(seen.append)
    assert seen == [4, first]
    assert "ZeroDivisionError" in caplog.text


def test_many_threads_submit_at_once(ex):
    def chain(start):
        future = ex.submit(int, start)
        for _ in range(200):
            future = ex.submit(operator.add, future, 1)
        return future.result(60)

    with cf.ThreadPoolExecutor(6) as threads:
        assert list(threads.map(chain, range(6))) == [200 + n for n in range(6)]


def test_cancel_futures_drops_what_has_not_started(tmp_path):
    ex = farcall.Executor(workers=1)
    running = ex.submit(gated(tmp_path / "gate"), "kept")
    wait_until((tmp_path / "gate.pid").exists)
    waiting = [ex.submit((tmp_path / "ran").touch) for _ in range(5)] + [ex.submit(str, running)]
    array = ex.array(abs, range(10**9))
    ex.shutdown(wait=False, cancel_futures=True)
    assert not cf.wait(waiting, 30).not_done
    (tmp_path / "gate").touch()
    ex.shutdown()
    assert running.result(0) == "kept"
    assert all(future.cancelled() for future in waiting) and not (tmp_path / "ran").exists()
    assert len(array.failures()) == 10**9 and array[5].cancelled()
    for late in (lambda: ex.submit(abs, 1), lambda: ex.map(abs, [1]), lambda: ex.array(abs, [1])):
        with pytest.raises(RuntimeError, match="after shutdown"):
            late()


def test_a_task_that_was_handed_back_can_be_cancelled_again(tmp_path):
    slow = gated(tmp_path / "gate")

    def task(n):
        return slow(n) if n == "slow" else n

    with farcall.Executor(workers=1) as ex:
        for n in range(20):
            ex.submit(task, n).result()
        go = ex.submit(gated(tmp_path / "go"))
        _, behind = (ex.options(after=go).submit(task, n) for n in ("slow", "behind"))
        (tmp_path / "go").touch()
        wait_until((tmp_path / "gate.pid").exists)
        wait_until(behind.cancel)
        (tmp_path / "gate").touch()
    assert behind.cancelled()


def test_two_tasks_that_wait_for_each_other_are_not_stuck_in_one_batch(ex, tmp_path):
    wait = gated(tmp_path / "gate")

    def task(n):
        return wait(n) if n == 5000 else (tmp_path / "gate").touch() if n == 5001 else n

    assert len(list(ex.map(task, range(6000), timeout=30))) == 6000


@pytest.mark.parametrize("buffersize", [None, 1, 7])
def test_map_is_like_the_built_in(ex, buffersize):
    def mapped(*args, **options):
        return ex.map(*args, buffersize=buffersize, **options)

    assert list(mapped(divmod, itertools.count(20), iter([3, 4, 5]))) == [(6, 2), (5, 1), (4, 2)]
    assert list(mapped(pow, [2, 3, 4], range(2), chunksize=5)) == [1, 3]
    assert list(mapped(abs, [])) == []
    assert sorted(mapped(str, range(40), ordered=False)) == sorted(map(str, range(40)))
    assert list(mapped(abs, [ex.submit(int, "-3"), -4])) == [3, 4]
    results = mapped(lambda n: 6 // n, [3, 2, 0, 1])
    assert [next(results), next(results)] == [2, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)
    with pytest.raises(TimeoutError):
        next(mapped(time.sleep, [0.3], timeout=0.02))


@pytest.mark.parametrize("buffersize", [None, 3])
def test_a_generator_that_reuses_one_object(ex, buffersize):
    def rows():
        row = []
        for n in range(10):
            row.append(n)
            yield row

    assert list(ex.map(len, rows(), buffersize=buffersize)) == list(range(1, 11))
    assert list(ex.map(lambda row, _: len(row), rows(), itertools.count(), buffersize=buffersize)) == list(range(1, 11))


def test_unordered_map_does_not_wait_for_a_slow_task(ex, tmp_path):
    slow = gated(tmp_path / "gate")
    results = ex.map(lambda n: n or slow(n), range(20), buffersize=4, ordered=False, timeout=30)
    assert sorted(itertools.islice(results, 19)) == list(range(1, 20))
    (tmp_path / "gate").touch()
    assert list(results) == [0]


def test_an_iterators_error_comes_after_the_results_before_it(ex):
    def numbers():
        yield from range(10)
        raise OSError("source broke")

    results = ex.map(abs, numbers(), buffersize=4)
    assert list(itertools.islice(results, 10)) == list(range(10))
    with pytest.raises(OSError, match="source broke"):
        next(results)


def test_closing_a_map_cancels_the_rest():
    with farcall.Executor(workers=2) as ex:
        results = ex.map(abs, range(10**12))
        assert next(results) == 0
        results.close()


def test_a_dropped_executor_finishes_its_work_and_leaves_no_thread():
    before = set(threading.enumerate())
    future = farcall.Executor(workers=1).options(name="kept").submit(abs, -1)
    gc.collect()
    assert future.result(30) == 1
    wait_until(lambda: set(threading.enumerate()) <= before)


def test_a_script_needs_no_main_guard_and_no_shutdown(tmp_path):
    source = """
        import farcall, pathlib, time
        print("once")
        scale = 2
        def task(x):
            return scale * x
        ex = farcall.Executor(workers=1)
        first = ex.submit(task, 1)
        scale = 3
        print(first.result(), ex.submit(task, 1).result())
        ex.submit(lambda: (time.sleep(0.2), pathlib.Path("late").touch()))
    """
    done = run_script(tmp_path, source)
    assert (done.stdout, done.stderr) == ("once\n2 3\n", "")
    assert (tmp_path / "late").exists()


def test_a_class_changed_between_submits_is_seen_as_it_was(ex):
    class Config:
        scale = 1

    def read(config):
        return Config.scale, config.scale

    for scale in 1, 2, 1:
        Config.scale = scale
        assert ex.submit(read, Config()).result() == (scale, scale)


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        ("dsak", "no back end called"),
        ("pbs", "no back end called"),
        ("tcp://127.0.0.1:1", 'write "dask://"'),
        ("dask:/x", "malformed"),
        (4.0, "not a back end"),
        ("local://x", "no address"),
    ],
)
def test_an_unknown_back_end_is_explained(backend, message):
    with pytest.raises(farcall.BackendError, match=message):
        farcall.Executor(backend)


@pytest.mark.parametrize(
    ("url", "module"),
    [("dask", "distributed"), ("ray", "ray"), ("hq://{}", "hyperqueue"), ("dispy://127.0.0.1", "dispy")],
)
def test_a_missing_engine_names_its_extra(tmp_path, url, module):
    (tmp_path / f"{module}.py").write_text(f"raise ModuleNotFoundError('No module named {module}', name='{module}')")
    source = f"import farcall; farcall.Executor({url.format(tmp_path)!r})"
    last_line = run_python("-c", source, env={"PYTHONPATH": str(tmp_path)}, check=False).stderr.splitlines()[-1]
    assert "BackendError" in last_line and "extra" in last_line


def test_a_back_end_from_another_package(tmp_path):
    info = tmp_path / "inline-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: inline\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[farcall.backends]\ninline = inline:Inline\n")
    (tmp_path / "inline.py").write_text(
        "from farcall.backends.local import LocalBackend\n"
        "class Inline(LocalBackend):\n"
        "    lacks = {'timeout': 'it has no clock'}\n"
        "    def __init__(self, settings):\n"
        "        super().__init__(settings._replace(target='local'))\n"
    )
    source = """
        import farcall
        with farcall.Executor("inline://anywhere", workers=1) as ex:
            print(ex.submit(abs, -1).result())
            ex.options(timeout=1).submit(abs, 1)
    """
    done = run_script(tmp_path, source, check=False)
    assert done.stdout == "1\n" and "does not support timeout=: it has no clock" in done.stderr


def test_importing_needs_no_engine():
    loaded = set(run_python("-c", "import sys; from farcall import *; print(*sys.modules)").stdout.split())
    assert "farcall.api.executor" in loaded
    assert not loaded & {"numpy", "scipy", "numba", "dask", "distributed", "ray", "dispy", "hyperqueue", "tqdm"}


def test_the_public_names():
    assert sorted(name for name in dir(farcall) if not name.startswith("_")) == sorted(farcall.__all__)
    assert all(getattr(farcall, name).__module__.startswith("farcall") for name in farcall.__all__)


def test_a_package_that_a_worker_lacks_is_named_with_the_clients_version():
    import xxhash

    def import_inside():
        import xxhash  # noqa: F401

    with farcall.Executor(workers=1) as ex:
        ex.submit(exec, "import sys; sys.modules['xxhash'] = None").result()
        at_load, at_call = ex.submit(lambda: xxhash.VERSION).exception(), ex.submit(import_inside).exception()
    expected = f"{socket.gethostname()} .* lacks xxhash; the client has xxhash {xxhash.VERSION}"
    assert isinstance(at_load, farcall.UnpackError) and re.search(expected, str(at_load))
    assert isinstance(at_call, ModuleNotFoundError) and re.search(expected, at_call.__notes__[0])


def test_a_worker_with_another_python_is_reported_before_any_code_loads(monkeypatch, tmp_path):
    monkeypatch.setattr("farcall.driver.building._PYTHON", (3, 99))
    with farcall.Executor(workers=1) as ex, pytest.raises(farcall.BackendError, match=r"the client Python 3\.99"):
        ex.submit((tmp_path / "ran").touch).result(30)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("size", [10, 2 << 20])
def test_awaiting_a_result_that_cannot_be_rebuilt_raises(ex, size):
    class Unloadable:
        def __reduce__(self):
            return int, ("not a number",)

    async def outcome(future):
        await asyncio.wait_for(asyncio.wrap_future(future), 30)

    for future in (
        ex.submit(lambda: (bytes(size), Unloadable())),
        ex.array(lambda n: (bytes(n), Unloadable()), [size])[0],
    ):
        with pytest.raises(farcall.UnpackError):
            asyncio.run(outcome(future))


@pytest.mark.slow
def test_a_forked_process_reads_what_has_ended_and_is_refused_what_it_would_wait_for_in_vain(tmp_path):
    source = """
    import os, signal, time, farcall
    with farcall.Executor(workers=2) as ex:
        ended, rows = ex.submit(abs, -1), ex.array(abs, [-2])
        farcall.wait([ended, rows])
        waiting, array = ex.submit(time.sleep, 60), ex.array(time.sleep, [60])
        items, stream = ex.map(time.sleep, [60]), ex.map(time.sleep, [60], buffersize=1)
        if not os.fork():
            signal.alarm(20)
            print(ended.result(), *rows.results())
            for wait in (
                waiting.result, waiting.exception, array[0].result, array.failures, items.__next__, stream.__next__,
                array.results().__next__, array.as_completed().__next__, lambda: farcall.wait(waiting),
                lambda: farcall.wait(array), lambda: ex.submit(abs, 1),
            ):
                try:
                    wait()
                except RuntimeError as error:
                    print("forked process" in str(error), flush=True)
            os._exit(0)
        os.wait()
        farcall.cancel(ex)
    """
    assert run_script(tmp_path, source).stdout.split() == ["1", "2"] + ["True"] * 11


@pytest.mark.slow
def test_a_task_that_waits_out_its_backoff_can_be_cancelled(tmp_path):
    def fail(path):
        with open(path, "a") as file:
            file.write("ran")
        raise ValueError

    with farcall.Executor(workers=1, progress=False) as ex:
        future = ex.options(retries=1, backoff=3600).submit(fail, tmp_path / "log")
        try:
            wait_until((tmp_path / "log").exists)
            wait_until(future.cancel)
        except BaseException:
            farcall.cancel(ex)
            raise
    assert future.cancelled() and (tmp_path / "log").read_text() == "ran"


@pytest.mark.slow
@pytest.mark.parametrize(("look", "status"), [("", 120), ("task.exception()", 0)])
def test_a_script_fails_at_its_end_for_an_error_that_stopped_its_run_unseen(tmp_path, look, status):
    source = f"""
        import atexit, time
        atexit.register(print, "handler", flush=True)
        import farcall

        notes = open("notes", "w")
        notes.write("unflushed")
        ex = farcall.Executor(workers=1, progress=False)
        task = ex.submit(time.sleep, 600)
        ex._run.mailbox.post(exec, "raise error", dict(error=farcall.BackendError("the engine is gone")))
        {look}
    """
    done = run_script(tmp_path, source, check=False)
    assert (done.returncode, done.stdout, (tmp_path / "notes").read_text()) == (status, "handler\n", "unflushed")
    assert "the engine is gone" in done.stderr and "Exception ignored" not in done.stderr
