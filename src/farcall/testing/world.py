"""Tests that a task has the modules, settings and variables that the script had at the call."""

import contextlib
import decimal
import importlib
import os
import sqlite3
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

from ..api.executor import Executor
from ..errors import PackError
from .base import PATIENCE, Base

_MODULE = """
import os, sqlite3

SCALE, TABLE = 1, {}
PROCESS, DATABASE = os.getpid(), sqlite3.connect(":memory:")


def scaled(x):
    return x * SCALE


def look_up(name):
    return TABLE[name]()


def has_its_own():
    return PROCESS == os.getpid() and DATABASE.execute("select 1").fetchone() == (1,)
"""


class ScriptsWorld(Base):
    """The part of the conformance suite about what the script has changed before a call."""

    @pytest.fixture
    def own_module(self, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Callable[[str], Any]]:
        """Imports a new module of the user's that has this source."""
        names: list[str] = []

        def make(source: str) -> Any:
            names.append(f"own_{os.urandom(6).hex()}")
            (tmp_path / f"{names[-1]}.py").write_text(source)
            importlib.invalidate_caches()
            return importlib.import_module(names[-1])

        monkeypatch.syspath_prepend(tmp_path)
        yield make
        for name in names:
            del sys.modules[name]

    def test_a_task_has_the_scripts_changes_to_a_module(self, ex: Executor, own_module: Callable[[str], Any]) -> None:
        module = own_module(_MODULE)
        futures = []
        for scale in 1, 3, 5, 1:
            module.SCALE = scale
            futures.append(ex.submit(module.scaled, 10))
        assert [future.result(PATIENCE) for future in futures] == [10, 30, 50, 10]
        assert ex.submit(module.has_its_own).result(PATIENCE)

    def test_a_task_has_what_was_registered(self, ex: Executor, own_module: Callable[[str], Any]) -> None:
        module = own_module(_MODULE)
        own_module(f"import {module.__name__} as registry\nregistry.TABLE['plug-in'] = lambda: 1")
        module.TABLE["script"] = lambda: 2
        assert list(ex.map(module.look_up, ["plug-in", "script"], timeout=PATIENCE)) == [1, 2]

    def test_a_change_that_cannot_travel_is_refused(self, ex: Executor, own_module: Callable[[str], Any]) -> None:
        module = own_module(_MODULE)
        module.DATABASE.close()
        module.DATABASE = sqlite3.connect(":memory:")
        with pytest.raises(PackError, match="DATABASE"):
            ex.submit(module.has_its_own)
        module.DATABASE.close()
        assert ex.submit(module.scaled, 2).result(PATIENCE) == 2

    def test_a_task_has_the_code_that_was_imported(self, ex: Executor, own_module: Callable[[str], Any]) -> None:
        module = own_module("def price():\n    return 1\n")
        Path(module.__file__).write_text("def price():\n    return 200\n")
        assert ex.submit(module.price).result(PATIENCE) == 1

    def test_a_task_follows_the_script_into_another_folder(self, ex: Executor, tmp_path: Path) -> None:
        first = ex.submit(os.getcwd).result(PATIENCE)
        with contextlib.chdir(tmp_path):
            assert ex.submit(os.getcwd).result(PATIENCE) == os.getcwd()
        assert ex.submit(os.getcwd).result(PATIENCE) == first

    def test_a_task_has_the_scripts_settings(self, ex: Executor, monkeypatch: pytest.MonkeyPatch) -> None:
        def look() -> tuple[int, str | None, list[str]]:
            return len(str(decimal.Decimal(1) / 3)) - 2, os.environ.get("CONFORMANCE_MODE"), sys.argv[1:]

        with decimal.localcontext(prec=50), monkeypatch.context() as patched:
            patched.setattr(sys, "argv", ["job.py", "--size", "3"])
            # As a line of the script, which this package is not.
            exec("os.environ['CONFORMANCE_MODE'] = 'fast'", {"__name__": "__main__", "os": os})
            try:
                changed = ex.submit(look)
            finally:
                del os.environ["CONFORMANCE_MODE"]
        assert changed.result(PATIENCE) == (50, "fast", ["--size", "3"])
        assert ex.submit(look).result(PATIENCE) == (28, None, sys.argv[1:])
