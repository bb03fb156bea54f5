"""Tests tasks of several ranks on one worker."""

import os
import time
from pathlib import Path

import pytest

from ..api.executor import Executor, Submitter
from ..errors import BackendError, ResourceError
from .base import PATIENCE, Base, has_ended, lacks, wait_until


def _with_two_ranks(ex: Executor) -> Submitter | None:
    """Return the executor for two ranks that fit one CPU; or check that it refuses them, if it says so."""
    pair = ex.options(ranks=2, resources={"CPU": 0.5})
    if "fresh" not in lacks(ex):
        return pair
    with pytest.raises(BackendError, match="ranks="):
        pair.submit(abs, 1)
    return None


class Ranks(Base):
    """The part of the conformance suite for `ranks=` and `nodes=`. It needs no MPI."""

    def test_ranks_run_at_once_and_give_the_list_of_their_values(self, ex: Executor, tmp_path: Path) -> None:
        patience = PATIENCE

        def meet(size: int) -> object:
            rank, deadline = os.environ["RANK"], time.monotonic() + patience
            (tmp_path / rank).touch()
            while len(os.listdir(tmp_path)) < 2 and time.monotonic() < deadline:
                time.sleep(0.01)
            return rank, os.environ["WORLD_SIZE"], rank.encode() * size

        if pair := _with_two_ranks(ex):
            size = 2 << 20
            assert pair.submit(meet, size).result(PATIENCE) == [("0", "2", b"0" * size), ("1", "2", b"1" * size)]

    def test_ranks_fail_together_and_the_error_names_the_first(self, ex: Executor, tmp_path: Path) -> None:
        patience, waiting = PATIENCE, tmp_path / "pid"

        def solve() -> None:
            if os.environ["RANK"] == "0":
                (tmp_path / "draft").write_text(str(os.getpid()))
                (tmp_path / "draft").replace(waiting)
                time.sleep(2 * patience)
            while not waiting.exists():
                time.sleep(0.01)
            raise ArithmeticError("it diverged")

        if pair := _with_two_ranks(ex):
            error = pair.submit(solve).exception(PATIENCE)
            assert isinstance(error, ArithmeticError)
            assert "Rank 1 of 2 raised this." in error.__notes__
            wait_until(lambda: has_ended(int(waiting.read_text())))

    def test_nodes_are_refused_where_a_task_has_one_worker(self, ex: Executor) -> None:
        if not ex._run.engine.backend.spans_nodes:
            with pytest.raises(ResourceError, match="nodes=2"):
                ex.options(nodes=2).submit(abs, 1)
