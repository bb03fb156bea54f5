"""Tests tasks that fail, crash or hang, and what they leave behind."""

import ctypes
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import pytest

from .. import BackendError, DependencyFailed, TaskTimeout, WorkerLost, per_worker, wait
from ..api.executor import Executor
from .base import PATIENCE, Base, has_ended, lacks, wait_until


class Faults(Base):
    """The part of the conformance suite about failures, each of which must end in a result or a named error."""

    def test_retries_are_for_the_tasks_own_exceptions(self, ex: Executor, tmp_path: Path) -> None:
        def third_time_lucky(counter: Path) -> int:
            with counter.open("a") as file:
                file.write("x")
            if (runs := len(counter.read_text())) < 3:
                raise OSError("not yet")
            return runs

        enough = ex.options(retries=2).submit(third_time_lucky, tmp_path / "a")
        too_few = ex.options(retries=1).array(third_time_lucky, [tmp_path / "b"])
        assert enough.result(PATIENCE) == 3
        assert isinstance(too_few.failures(PATIENCE)[0], OSError)
        assert (tmp_path / "b").read_text() == "xx"

    def test_retries_can_be_for_some_exceptions_and_after_pauses(self, ex: Executor, tmp_path: Path) -> None:
        def fail(kind: type[Exception]) -> None:
            with (tmp_path / kind.__name__).open("a") as file:
                print(time.time(), file=file)
            raise kind

        patient = ex.options(retries=2, retry_on=OSError, backoff="0.2s")
        assert not wait([patient.submit(fail, ValueError), patient.array(fail, [TimeoutError])], PATIENCE).not_done
        first, second, third = map(float, (tmp_path / "TimeoutError").read_text().split())
        assert second - first >= 0.2 and third - second >= 0.4
        assert len((tmp_path / "ValueError").read_text().split()) == 1

    def test_exceptions_can_be_values(self, ex: Executor) -> None:
        lenient = ex.options(return_exceptions=True)
        numbers = lenient.array(lambda text: os._exit(1) if text == "!" else int(text), "1x!4")
        kinds = ex.submit(lambda values: [type(value).__name__ for value in values], numbers)
        assert kinds.result(PATIENCE) == ["int", "ValueError", "WorkerLost", "int"]
        assert list(numbers.failures()) == [1, 2] and "2 failed" in repr(numbers)
        assert isinstance(lenient.submit(abs, ex.submit(int, "x")).result(PATIENCE), DependencyFailed)

    def test_a_crashing_task_fails_alone(self, ex: Executor) -> None:
        def crash_at_70(n: int) -> int:
            if n == 70:
                print("last words", file=sys.stderr)
                os.abort() if sys.platform == "win32" else ctypes.string_at(0)  # There, ctypes would catch it.
            return n

        array = ex.array(crash_at_70, range(200))
        failures = array.failures(PATIENCE)
        assert list(failures) == [70]
        assert isinstance(failures[70], WorkerLost)
        assert "SIGSEGV" in str(failures[70]) or sys.platform == "win32"
        assert "last words" in str(failures[70])
        assert [array[n].result() for n in (69, 71)] == [69, 71]

    def test_a_killed_task_runs_again_without_retries(self, ex: Executor, tmp_path: Path) -> None:
        def die_once() -> str:
            if not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os.kill(os.getpid(), 9)
            return "survived"

        assert ex.submit(die_once).result(PATIENCE) == "survived"

    def test_a_timeout_stops_native_code_and_child_processes(self, ex: Executor, tmp_path: Path) -> None:
        def hang() -> None:
            sleeper = [sys.executable, "-S", "-c", "import time; time.sleep(600)"]
            (tmp_path / "pid").write_text(str(subprocess.Popen(sleeper, start_new_session=True).pid))
            re.match("(a*)*b", "a" * 100)  # It holds the interpreter for good.

        if "timeout" in lacks(ex):
            with pytest.raises(BackendError, match="timeout"):
                ex.options(timeout=1).submit(hang)
            return
        limited = ex.options(timeout=1)
        stuck, quick = limited.submit(hang), limited.submit(time.sleep, 0.01)
        assert isinstance(stuck.exception(PATIENCE), TaskTimeout)
        assert quick.result(PATIENCE) is None
        wait_until(lambda: has_ended(int((tmp_path / "pid").read_text())))

    def test_fresh_gives_each_task_a_new_process(self, ex: Executor) -> None:
        if "fresh" in lacks(ex):
            with pytest.raises(BackendError, match="fresh"):
                ex.options(fresh=True).submit(os.getpid)
            return
        assert len(set(ex.options(fresh=True).map(lambda _: os.getpid(), range(3), timeout=PATIENCE))) == 3

    def test_shutdown_leaves_results_and_nothing_else(
        self, new_executor: Callable[..., Executor], tmp_path: Path
    ) -> None:
        def where(resident: list[int], _: bytes) -> tuple[int, str]:
            import inspect

            resident.append(1)
            (serving,) = (frame.frame for frame in inspect.stack(0) if frame.function == "serve")
            return os.getpid(), serving.f_locals["config"]["folder"]

        resident: list[int] = per_worker(list, close=lambda _: (tmp_path / "closed").touch())
        with new_executor() as ex:
            place = ex.submit(where, resident, os.urandom(1 << 20))
            large = ex.submit(bytes, 3 << 20)
        pid, folder = place.result(0)
        assert large.result(0) == bytes(3 << 20)
        assert (tmp_path / "closed").exists()
        assert not ex._run.store.folder.exists()
        wait_until(lambda: has_ended(pid) and not os.path.exists(folder))
        with pytest.raises(RuntimeError, match="after shutdown"):
            ex.submit(abs, 1)

    def test_a_journal_resumes(self, new_executor: Callable[..., Executor], tmp_path: Path) -> None:
        def run() -> list[bytes]:
            with new_executor(journal=tmp_path / "run.farcall") as ex:
                noise = ex.array(os.urandom, [8, 8, 2 << 20])
                return [
                    *noise.results(PATIENCE),
                    ex.submit(lambda x: x[:4] + os.urandom(4), noise[2]).result(PATIENCE),
                ]

        assert run() == run()
