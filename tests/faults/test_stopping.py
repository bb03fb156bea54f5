"""Cancelling, interrupting and timing out tasks that run."""

import ctypes
import os
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import CancelledError

import pytest

import farcall
from farcall.system.children import STACK_SIGNAL
from farcall.testing.base import gated, has_ended
from farcall.worker.supervisor import process

from support.processes import wait_until

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def ex():
    with farcall.Executor(workers=2) as ex:
        yield ex


def pid_at(gate):
    wait_until(gate.with_suffix(".pid").exists)
    return int(gate.with_suffix(".pid").read_text())


def test_cancelling_an_executor_ends_all_its_work(ex, tmp_path):
    futures = [ex.submit(gated(tmp_path / "gate")) for _ in range(5)]
    array = ex.array(gated(tmp_path / "gate"), range(10**9))
    pid = pid_at(tmp_path / "gate")
    farcall.cancel(ex)
    assert all(future.cancelled() for future in futures) and array[10**8].cancelled()
    wait_until(lambda: has_ended(pid))
    assert ex.submit(abs, -1).result(30) == 1


def test_one_row_can_be_cancelled(ex, tmp_path):
    stuck = gated(tmp_path / "gate")
    array = ex.array(lambda n: stuck() if n == 3 else n, range(8))
    pid = pid_at(tmp_path / "gate")
    farcall.cancel(row := array[3])
    assert row.cancelled()
    assert {n: type(error) for n, error in array.failures(30).items()} == {3: CancelledError}
    wait_until(lambda: has_ended(pid))


def test_what_has_ended_is_left_alone_and_other_things_are_refused(ex):
    future = ex.submit(abs, -1)
    assert future.result() == 1
    farcall.cancel(future)
    assert future.result() == 1
    with pytest.raises(TypeError, match="cancel takes futures and arrays, not int"):
        farcall.cancel([1])


@pytest.mark.parametrize("buffersize", [None, 4])
def test_an_interrupt_while_reading_a_map_stops_its_tasks(ex, tmp_path, buffersize, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    request.addfinalizer((tmp_path / "gate").touch)

    def is_reading():
        stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident])
        return stack[-1].name == "wait" and any(frame.filename.endswith("mapping.py") for frame in stack)

    def interrupt():
        pid_at(tmp_path / "gate")
        wait_until(is_reading)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    results = ex.map(gated(tmp_path / "gate"), range(9), buffersize=buffersize)
    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt).start()
        next(results)
    wait_until(lambda: has_ended(pid_at(tmp_path / "gate")))
    assert list(ex.map(abs, [-1, -2], timeout=30)) == [1, 2]


def test_a_timeout_says_where_the_task_was(ex):
    def innermost():
        ctypes.PyDLL(None).sleep(600)

    def outer():
        while True:
            innermost()

    error = ex.options(timeout=0.3).submit(outer).exception(60)
    assert isinstance(error, farcall.TaskTimeout)
    assert [line.rpartition(" ")[2] for line in str(error).splitlines()[2:]] == ["outer", "innermost"]


def test_no_other_thread_answers_for_a_task_that_cannot_just_then(ex):
    def distracted():
        signal.pthread_sigmask(signal.SIG_BLOCK, [STACK_SIGNAL])
        while STACK_SIGNAL not in signal.sigpending():
            time.sleep(0.001)
        ctypes.CDLL(None).sigsetmask(0)  # `pthread_sigmask` would add a Python frame.
        time.sleep(600)

    error = ex.options(timeout=0.3).submit(distracted).exception(60)
    assert isinstance(error, farcall.TaskTimeout)
    assert [line.rpartition(" ")[2] for line in str(error).splitlines()[2:]] == ["distracted"]


@slow
@pytest.mark.parametrize("ends_itself", [True, False])
def test_a_task_that_handles_sigterm_gets_a_grace(ex, tmp_path, monkeypatch, ends_itself):
    wait = gated(tmp_path / "gate")

    def task():
        def tidy(*_):
            time.sleep(0.5)
            (tmp_path / "tidied").touch()
            if ends_itself:
                sys.exit()

        signal.signal(signal.SIGTERM, tidy)
        wait()

    future = ex.submit(task)
    pid = pid_at(tmp_path / "gate")
    farcall.cancel(future)
    wait_until(lambda: has_ended(pid))
    assert (tmp_path / "tidied").exists()


@slow
def test_a_timeout_bounds_loading_but_allows_for_imports(ex, tmp_path, monkeypatch):
    monkeypatch.setattr(process, "_LOADING_SECONDS", 1)
    (tmp_path / "slow_import.py").write_text("import time\ntime.sleep(4)\nanswer = 42")

    class Loading:
        def __init__(self, code):
            self.code = code

        def __reduce__(self):
            return eval, (self.code,)

    limited = ex.options(timeout=0.5)
    hanging = limited.submit(repr, Loading("__import__('time').sleep(600)"))
    importing = f"__import__('sys').path.append({str(tmp_path)!r}) or __import__('slow_import').answer"
    assert limited.submit(abs, Loading(importing)).result(60) == 42
    assert isinstance(hanging.exception(30), farcall.TaskTimeout) and "loading" in str(hanging.exception())


@slow
@pytest.mark.parametrize("way_out", ["frozen", "timeout", "cancel"])
def test_a_process_that_stopped_while_idle_holds_up_no_large_request(way_out, monkeypatch):
    monkeypatch.setattr(process, *(("_FROZEN_SECONDS", 1) if way_out == "frozen" else ("_LOADING_SECONDS", 0)))
    monkeypatch.setattr(process, "IMPORTING_SECONDS", 0)
    monkeypatch.setattr(process, "GRACE_SECONDS", 0.1)
    texts = [str(n).ljust(190, "x") for n in range(600)]  # They travel in the request, and are more than a pipe holds.
    with farcall.Executor(workers=1) as ex:
        os.kill(pid := ex.submit(os.getpid).result(), signal.SIGSTOP)
        future = ex.options(timeout=1 if way_out == "timeout" else None).submit(max, *texts)
        if way_out == "frozen":
            assert future.result(20) == max(texts)
        elif way_out == "timeout":
            assert isinstance(future.exception(20), farcall.TaskTimeout)
        else:
            wait_until(future.running)
            time.sleep(0.3)
            farcall.cancel(future)
        assert ex.submit(os.getpid).result(20) != pid and has_ended(pid)


@slow
def test_a_stopped_process_is_replaced(ex, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(process, "_FROZEN_SECONDS", 1)
    future = ex.submit(gated(tmp_path / "gate"), "done")
    os.kill(pid := pid_at(tmp_path / "gate"), signal.SIGSTOP)
    (tmp_path / "gate").touch()
    assert future.result(60) == "done" and has_ended(pid) and "stood still" in caplog.text
