"""Tests checkpoints, and stopping tasks that run."""

import dataclasses
import os
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from pathlib import Path

import pytest

from .. import WorkerLost, cancel, checkpoint, restore
from ..api.executor import Executor
from .base import PATIENCE, Base, gated, has_ended, lacks, wait_until


class LongTasks(Base):
    """The part of the conformance suite that needs a batch's reports to reach the client while it runs."""

    def test_a_task_goes_on_from_its_checkpoint_after_a_crash(self, ex: Executor, tmp_path: Path) -> None:
        @dataclasses.dataclass
        class State:
            """A checkpoint of a class that travels by value, with enough ballast to reach each size."""

            steps: int
            ballast: bytes

        def simulate(size: int) -> tuple[bool, int, bool]:
            state, fresh = restore(), State(0, bytes(range(256)) * size)
            if state is None:
                # On a slow machine, a save is worth its cost only after a longer time.
                (tmp_path / f"{size}-{os.getpid()}").touch()
                time.sleep(1.1 * len(list(tmp_path.glob(f"{size}-*"))) ** 2)
                checkpoint(dataclasses.replace(fresh, steps=7))
                os._exit(1)
            return isinstance(state, State), state.steps, state.ballast == fresh.ballast

        small, large = ex.submit(simulate, 1), ex.array(simulate, [20_000])
        assert [small.result(PATIENCE), *large.results(PATIENCE)] == [(True, 7, True)] * 2
        assert ex.submit(restore, "nothing").result(PATIENCE) == "nothing"

    def test_a_checkpoint_outlives_its_client(self, new_executor: Callable[..., Executor], tmp_path: Path) -> None:
        def count(folder: Path) -> int:
            steps = first = restore(0)
            while not first:
                checkpoint(steps := steps + 1)
                time.sleep(0.01)
            return int(first)

        ex = new_executor(journal=tmp_path / "run.farcall")
        try:
            if "reports" in lacks(ex):
                return
            task = ex.submit(count, tmp_path)._need  # type: ignore[attr-defined]
            wait_until(lambda: task.checkpoints)
        finally:
            ex._run.stop()
        with new_executor(journal=tmp_path / "run.farcall") as ex:
            assert ex.submit(count, tmp_path).result(PATIENCE) > 1

    def test_cancel_stops_running_tasks_and_leaves_the_executor_usable(self, ex: Executor, tmp_path: Path) -> None:
        gates = [tmp_path / "one", tmp_path / "other"]
        future, array = ex.submit(gated(gates[0])), ex.array(gated(gates[1]), [1])
        after = ex.submit(abs, future)
        wait_until(lambda: all(gate.with_suffix(".pid").exists() for gate in gates))
        cancel([future, array])
        assert future.cancelled() and after.done()
        with pytest.raises(CancelledError):
            list(array.results(0))
        wait_until(lambda: all(has_ended(int(gate.with_suffix(".pid").read_text())) for gate in gates))
        assert ex.submit(abs, -1).result(PATIENCE) == 1

    def test_a_crash_says_where_the_task_was(self, ex: Executor) -> None:
        def innermost() -> None:
            os.abort()

        error = ex.submit(lambda: innermost()).exception(PATIENCE)
        assert isinstance(error, WorkerLost)
        assert str(error).endswith("in innermost")
