"""Fixtures and helpers of the conformance suite. Tasks are defined inside the tests, so that they travel by value."""

import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pytest

from ..api.executor import Executor
from ..system.processes import has_ended as has_ended

PATIENCE = 120


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE / 2
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def lacks(executor: Executor) -> Mapping[str, str]:
    """Return what the executor's back end says that it cannot do. Tests of those features check the refusal instead."""
    return executor._run.engine.backend.lacks


def gated(gate: Path) -> Callable[..., Any]:
    """Return a task that leaves its pid in `<gate>.pid`, waits for `gate` to exist, and returns its argument."""
    patience = PATIENCE

    def wait_for_gate(value: Any = None) -> Any:
        import os

        draft = gate.with_suffix(f".{os.getpid()}")
        draft.write_text(str(os.getpid()))
        draft.replace(gate.with_suffix(".pid"))
        deadline = time.monotonic() + patience
        while not gate.exists():
            if time.monotonic() > deadline:
                raise TimeoutError("the gate never opened")
            time.sleep(0.01)
        return value

    return wait_for_gate


class Base:
    """The fixtures that all parts of the suite share.

    Most tests use `ex`, which is one executor for the whole class.
    """

    @pytest.fixture
    def _connect(self, backend: Any, request: pytest.FixtureRequest) -> Callable[..., Executor]:
        try:
            given = request.getfixturevalue("executor_options")
        except pytest.FixtureLookupError:
            given = {}
        return lambda **options: Executor(backend, **{"progress": False, **given, **options})

    @pytest.fixture(scope="class")
    @staticmethod
    def _executors() -> Iterator[list[Executor]]:
        """At most one, kept from test to test because connecting can be slow."""
        executors: list[Executor] = []
        yield executors
        _stop(executors)

    @pytest.fixture
    def ex(self, _connect: Callable[..., Executor], _executors: list[Executor]) -> Iterator[Executor]:
        if not _executors:
            _executors.append(_connect())
        yield _executors[0]
        run = _executors[0]._run
        if run.mailbox.closing or run.driver.dispatcher.out():
            _stop(_executors)

    @pytest.fixture
    def new_executor(self, _connect: Callable[..., Executor], _executors: list[Executor]) -> Callable[..., Executor]:
        """Makes executors that have the cluster to themselves."""
        _stop(_executors)
        return _connect


def _stop(executors: list[Executor]) -> None:
    while executors:
        executors.pop()._run.stop()
