"""A script's seed reaches its tasks, and no two tasks repeat each other's draws."""

import copy
import random
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from ..api.executor import Executor
from ..errors import FarcallError
from .base import PATIENCE, Base


class RandomNumbers(Base):
    """The part of the conformance suite about seeds and generators."""

    @pytest.fixture
    def seed(self) -> Iterator[Callable[[int], None]]:
        """Seeds `random` until the test has ended."""
        state = random.getstate()
        yield random.seed
        random.setstate(state)

    def test_a_seed_gives_each_call_the_same_draws_in_any_order_and_no_two_calls_the_same(
        self, ex: Executor, seed: Callable[[int], None]
    ) -> None:
        def draw(label: int) -> float:
            return random.random()

        labels = [*range(20), 3, 3]
        seed(5)
        mapped = list(ex.map(draw, labels, timeout=PATIENCE))
        seed(5)
        futures = [ex.submit(draw, label) for label in [*reversed(range(20)), 3, 3]]
        submitted = [future.result(PATIENCE) for future in futures]
        assert submitted == [*reversed(mapped[:20]), *mapped[20:]]
        seed(6)
        assert len({*mapped, *ex.map(draw, labels, timeout=PATIENCE)}) == 2 * len(labels)

    def test_tasks_draw_at_random_once_the_seed_is_gone(self, ex: Executor, seed: Callable[[Any], None]) -> None:
        draws: list[float] = []
        for _ in range(2):
            seed(5)
            list(ex.map(lambda _: None, range(4), timeout=PATIENCE))
            seed(None)
            draws += ex.map(lambda _: random.random(), range(8), timeout=PATIENCE)
        assert len(set(draws)) == 16

    def test_only_one_task_may_draw_from_copies_of_a_generator(self, ex: Executor) -> None:
        def draw(rng: random.Random) -> float:
            return rng.random()

        rng, first = random.Random(1), random.Random(1).random()
        assert list(ex.map(lambda held: held.getstate() is None, [rng] * 3, timeout=PATIENCE)) == [False] * 3
        assert list(ex.map(draw, [copy.deepcopy(rng) for _ in range(3)], timeout=PATIENCE)) == [first] * 3
        outcomes = list(ex.options(return_exceptions=True).map(draw, [rng] * 4, timeout=PATIENCE))
        errors = [outcome for outcome in outcomes if isinstance(outcome, FarcallError)]
        assert outcomes.count(first) == 1
        assert len(errors) == 3
        assert all("random generator at" in str(error) and "spawn" in str(error) for error in errors)
