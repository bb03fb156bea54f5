"""Tests `concurrency` and `rate`."""

import asyncio
import os
import time
from pathlib import Path
from typing import Any

from .. import TaskTimeout, cancel
from ..api.executor import Executor
from .base import PATIENCE, Base, wait_until


def _shares_slots(executor: Executor) -> bool:
    return executor._run.engine.backend.shares_slots


class Limits(Base):
    """The part of the conformance suite for limits that hold in the whole run. Workers must share a clock."""

    def test_concurrent_tasks_share_processes_and_keep_to_their_limit(self, ex: Executor, tmp_path: Path) -> None:
        at_once = 8 if _shares_slots(ex) else 1

        async def meet(number: int) -> tuple[int, float, float]:
            began = time.time()
            (tmp_path / str(number)).touch()
            while len(os.listdir(tmp_path)) < at_once:
                await asyncio.sleep(0.02)
            return os.getpid(), began, time.time()

        limited = ex.options(concurrency=at_once)
        futures, rows = [limited.submit(meet, number) for number in range(5)], limited.array(meet, range(5, 10))
        results: list[Any] = [*(future.result(PATIENCE) for future in futures), *rows.results(PATIENCE)]
        assert max(sum(began <= at < ended for _, began, ended in results) for _, at, _ in results) == at_once
        assert at_once == 1 or len({pid for pid, _, _ in results}) < at_once

    def test_a_concurrent_task_is_stopped_without_its_neighbours(self, ex: Executor, tmp_path: Path) -> None:
        if not _shares_slots(ex):
            return

        async def wait(name: str) -> str:
            (tmp_path / name).touch(exist_ok=False)  # So it cannot run twice.
            try:
                while not (tmp_path / "go").exists():
                    await asyncio.sleep(0.02)
            finally:
                (tmp_path / f"{name} has ended").touch()
            return name

        limited = ex.options(concurrency=100)
        kept, cancelled = limited.submit(wait, "kept"), limited.submit(wait, "cancelled")
        assert isinstance(limited.options(timeout=0.1).submit(wait, "late").exception(PATIENCE), TaskTimeout)
        wait_until((tmp_path / "cancelled").exists)
        cancel([cancelled])
        wait_until((tmp_path / "cancelled has ended").exists)
        (tmp_path / "go").touch()
        assert str(kept.result(PATIENCE)) == "kept"

    def test_a_rate_bounds_starts_and_retries(self, ex: Executor, tmp_path: Path) -> None:
        def fail_once(number: int) -> None:
            (tmp_path / f"{number} {time.time()}").touch()
            if len(list(tmp_path.glob(f"{number} *"))) == 1:
                raise ConnectionError

        limited = ex.options(rate="3/0.3s", retries=1, backoff=lambda error, attempt: 0.01)
        ex.submit(int).result(PATIENCE)  # So that no wait for a worker is taken for the rate's work.
        began = time.time()
        concurrent = limited.options(concurrency=5).submit(fail_once, 3)
        assert [*limited.array(fail_once, range(3)).results(PATIENCE), concurrent.result(PATIENCE)] == [None] * 4
        starts = sorted(float(name.split()[1]) for name in os.listdir(tmp_path))
        assert len(starts) == 8
        assert starts[3] > began + 0.25 and starts[6] > began + 0.55
