"""Tests what goes to a task and what comes back."""

import asyncio
import collections
import ctypes
import ctypes.util
import dataclasses
import functools
import hashlib
import importlib
import logging
import os
import shutil
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from .. import PackError, locate, per_worker, share
from ..api.executor import Executor
from .base import PATIENCE, Base, gated, lacks, wait_until


class ArgumentsAndResults(Base):
    """The part of the conformance suite about arguments and results, small and large."""

    def test_values_arrive_equal_and_of_their_own_type(self, ex: Executor) -> None:
        @dataclasses.dataclass
        class Point:
            """A class that no worker can import, and that must come back as itself."""

            x: float

        values = [None, True, 1, 1.0, -(10**99), "é" * 500, b"", b"\0", (1, [2]), {"a": {3}}, Point(0.5)]
        futures = [ex.submit(lambda v: v, value) for value in values]
        expected = [(type(v), v) for v in values]
        assert [(type(f.result(PATIENCE)), f.result()) for f in futures] == expected
        assert [(type(v), v) for v in ex.map(lambda v: v, values, timeout=PATIENCE)] == expected

    def test_an_exception_arrives_as_itself_with_its_traceback(self, ex: Executor) -> None:
        class QuotaError(Exception):
            """An exception that pickle alone could not rebuild, since its constructor does not take its `args`."""

            def __init__(self, *, limit: int) -> None:
                super().__init__(f"over {limit}")
                self.limit = limit

        def overspend() -> None:
            raise QuotaError(limit=3) from KeyError("budget")

        error = ex.submit(overspend).exception(PATIENCE)
        assert isinstance(error, QuotaError)
        assert (str(error), error.limit, repr(error.__cause__)) == ("over 3", 3, "KeyError('budget')")
        assert traceback.extract_tb(error.__traceback__)[-1].name == "overspend"

    def test_a_result_that_cannot_be_packed_fails_its_own_task_only(self, ex: Executor) -> None:
        array = ex.array(lambda n: (x for x in "ab") if n == 40 else n, range(100))
        failures = array.failures(PATIENCE)
        assert list(failures) == [40]
        assert isinstance(failures[40], PackError)
        assert array[41].result() == 41

    def test_native_handles_travel_both_ways(self, ex: Executor) -> None:
        hypot = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else ctypes.util.find_library("m")).hypot
        hypot.argtypes, hypot.restype = [ctypes.c_double] * 2, ctypes.c_double
        value, returned = ex.submit(lambda x: (hypot(x, 12), hypot), 5).result(PATIENCE)
        assert (value, returned(3, 4)) == (13, 5)

    def test_arguments_belong_to_their_task(self, ex: Executor) -> None:
        def grow(own: list[int], common: list[int]) -> int:
            own.append(0)
            common.append(0)
            return len(own) + len(common)

        changing: list[int] = []
        futures = []
        for _ in range(5):
            futures.append(ex.submit(grow, changing, []))
            changing.append(1)
        array = ex.array(grow, [changing] * 50, common=changing)
        changing.clear()
        assert [future.result(PATIENCE) for future in futures] == [2, 3, 4, 5, 6]
        assert set(array.results(PATIENCE)) == {12}

    def test_a_methods_object_and_a_partials_values_are_arguments(self, ex: Executor) -> None:
        class Clock:
            """A callable object with state, which shows whether two tasks were given the same copy."""

            def __init__(self) -> None:
                self.ticks: list[int] = []

            def tick(self, step: int) -> int:
                self.ticks.append(step)
                return len(self.ticks)

            __call__ = tick

        clock = Clock()
        for task in clock, clock.tick, functools.partial(Clock.tick, clock):
            assert set(ex.map(task, range(50), timeout=PATIENCE)) == {ex.submit(task, 1).result(PATIENCE)} == {1}
        assert max(ex.map(share(clock).tick, range(50), timeout=PATIENCE)) > 1

    def test_an_async_function_is_awaited(self, ex: Executor) -> None:
        async def halve(n: int) -> float:
            await asyncio.sleep(0)
            return 2 / n

        array: Any = ex.array(halve, [0, 4])
        assert isinstance(array[0].exception(PATIENCE), ZeroDivisionError)
        future: Any = ex.submit(halve, 4)
        assert array[1].result(PATIENCE) == future.result(PATIENCE) == 0.5

    def test_log_records_and_warning_filters(self, ex: Executor, caplog: pytest.LogCaptureFixture) -> None:
        def chatter() -> None:
            logging.getLogger("study").debug("detail")
            logging.getLogger("study").info("step %d", 1)
            warnings.warn("rough", FutureWarning, stacklevel=1)

        with caplog.at_level(logging.INFO, "study"), warnings.catch_warnings():
            warnings.simplefilter("error", FutureWarning)
            assert isinstance(ex.submit(chatter).exception(PATIENCE), FutureWarning)
        records = [vars(record) for record in caplog.records if record.name == "study"]
        assert [(record["msg"], record["taskName"]) for record in records] == [("step 1", "chatter#0")]

    def test_the_keywords_that_set_up_workers(
        self, new_executor: Callable[..., Executor], monkeypatch: pytest.MonkeyPatch
    ) -> None:
        def prepare(word: str) -> None:
            os.environ["PREPARED"] = word + os.environ["MODE"]

        def look(_: int) -> tuple[int, str]:
            return os.getpid(), os.environ["PREPARED"]

        options = {"initializer": prepare, "initargs": ("very ",), "max_tasks_per_child": 3}
        with new_executor(env={"MODE": "fast"}, **options) as ex:
            seen = collections.Counter(ex.map(look, range(7), timeout=PATIENCE))
        assert {word for _, word in seen} == {"very fast"}
        assert max(seen.values()) <= 3
        monkeypatch.setenv("MODE", "slow")
        with new_executor(env=["MODE"]) as ex:
            assert ex.submit(os.getenv, "MODE").result(PATIENCE) == "slow"

    def test_a_reloaded_module_counts_from_the_next_call(
        self, ex: Executor, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        name = f"reloaded_{os.urandom(4).hex()}"
        (tmp_path / f"{name}.py").write_text("def price(_): return 1")
        monkeypatch.syspath_prepend(tmp_path)
        module = importlib.import_module(name)
        before = ex.submit(module.price, ex.submit(gated(tmp_path / "gate")))
        (tmp_path / f"{name}.py").write_text("def price(_): return 200")
        after = ex.submit(importlib.reload(module).price, None)
        assert after.result(PATIENCE) == 200
        (tmp_path / "gate").touch()
        assert before.result(PATIENCE) == 1
        del sys.modules[name]

    def test_a_lock_as_an_argument_is_refused_by_name(self, ex: Executor) -> None:
        with pytest.raises(PackError, match="argument guard"):
            ex.submit(lambda guard: None, threading.Lock())

    def test_large_values(self, ex: Executor) -> None:
        data = os.urandom(1 << 20) * 40
        doubled = ex.submit(lambda d: d + d[::-1], data)
        digest = ex.submit(lambda d: hashlib.sha1(d).hexdigest(), doubled)
        assert digest.result(PATIENCE) == hashlib.sha1(data + data[::-1]).hexdigest()
        assert doubled.result(PATIENCE)[: len(data)] == data
        parts = ex.array(lambda n: bytes([n]) * (2 << 20), range(4))
        assert ex.submit(lambda all_parts: [(p[-1], len(p)) for p in all_parts], parts[:]).result(PATIENCE) == [
            (n, 2 << 20) for n in range(4)
        ]

    def test_residents_are_built_once_per_worker(self, ex: Executor) -> None:
        table = share({"answer": 42})
        box = per_worker(lambda: {"built": os.urandom(8)})
        look = lambda n, table, box: (os.getpid(), box["built"], id(table), table["answer"])  # noqa: E731
        seen = {ex.submit(look, n, table, box).result(PATIENCE) for n in range(6)}
        assert {row[3] for row in seen} == {42}
        assert len(seen) == len({row[0] for row in seen})
        assert len(seen) < 6 or "warm" in lacks(ex)

    def test_prints_reach_the_client_with_the_task_name(self, ex: Executor, capsys: pytest.CaptureFixture[str]) -> None:
        ex.options(name="greeter").submit(print, "good morning").result(PATIENCE)
        printed: list[str] = []
        wait_until(lambda: printed.extend(capsys.readouterr().out.splitlines()) or printed)  # type: ignore[func-returns-value]
        assert "good morning" in printed  # Piped output is passed on as it is.
        ex.options(name="greeter").submit(lambda: print("good evening", file=sys.stderr)).result(PATIENCE)
        printed.clear()
        wait_until(lambda: printed.extend(capsys.readouterr().err.splitlines()) or printed)  # type: ignore[func-returns-value]
        assert any("greeter" in line and "good evening" in line for line in printed)

    def test_a_private_package_and_files_reach_workers_that_cannot_read_them(
        self, new_executor: Callable[..., Executor], tmp_path: Path, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        name = f"private_{os.urandom(4).hex()}"
        for factor in 2, 30:
            home = tmp_path / "project"
            (home / name).mkdir(parents=True)
            (home / name / "__init__.py").write_text("from .core import scale\n")
            (home / name / "factor.txt").write_text(str(factor))
            (home / name / "core.py").write_text(
                "import pathlib\n"
                "def scale(x):\n"
                "    return x * int(pathlib.Path(__file__).with_name('factor.txt').read_text())\n"
            )
            (home / "offset.txt").write_text("7")
            with monkeypatch.context() as patch:
                patch.syspath_prepend(home)
                package: Any = importlib.import_module(name)
            with new_executor(files=[home / "offset.txt"]) as ex:
                gate = tmp_path / f"gate{factor}"
                (home / "offset.txt").unlink()
                first = ex.submit(gated(gate))
                wait_until(gate.with_suffix(".pid").exists)
                scaled = ex.options(after=first).submit(package.scale, 5)
                total = ex.submit(lambda x: x + int(locate("offset.txt").read_text()), scaled)
                shutil.rmtree(home)
                gate.touch()
                assert total.result(PATIENCE) == 5 * factor + 7
            del sys.modules[name], sys.modules[f"{name}.core"]
