"""This module fails a task that has drawn the same random numbers as another, from a copy of the same generator.

Each task gets its own copy of its arguments. So tasks that are all given one generator draw the same numbers, where
plain calls would each go on from the last. Workers report the state from which each task drew, and it is compared here.
"""

import weakref
from typing import NamedTuple

from ..errors import FarcallError
from ..journal.draws import RecordedDraws
from ..packing.randomness.copies import by_token, is_from_a_task
from ..planning.batches import BatchRecord
from ..protocol.batches import Outcome
from ..protocol.streams import Draw
from ..work.nodes import Node
from .refusals import is_used_within_batch

_ADVICE = (
    "Give each task a generator of its own, as in ex.map(task, rng.spawn(n)), or pass it a seed and make the generator "
    "in the task. If tasks are meant to draw the same numbers, give each a copy.deepcopy(rng)."
)


class _Drawer(NamedTuple):
    """A drawer is the first task that drew from a generator in some state."""

    node: "weakref.ref[Node]"
    row: int
    label: str
    attempt: str
    copy: bytes


class DrawChecker:
    """This checks the draws of one run. A generator that was sent keeps its own record, which all executors share."""

    def __init__(self, recorded: RecordedDraws | None) -> None:
        self._recorded = recorded
        # For the generators that modules and tasks make on the workers: the drawers of each, by its origin.
        self._of_workers: dict[str | bytes, dict[bytes, _Drawer]] = {}

    def checked(self, batch: BatchRecord, outcome: Outcome) -> Outcome:
        """Return the outcome, with a failure in place of each result that was made from repeated draws."""
        errors: dict[int, FarcallError] = {}
        for draw in map(Draw._make, outcome.draws):
            is_new_result = batch.ended <= draw.position < outcome.ended and draw.position not in outcome.failed
            if not is_new_result or not (error := self._refusal(batch, draw)):
                continue
            if not outcome.final:  # It is refused when the batch has ended, and it is known what has used its result.
                return outcome.only_first(draw.position)
            errors[draw.position] = error
            if is_used_within_batch(batch, draw.position):
                outcome = outcome.only_first(draw.position + 1)._replace(kept=draw.position + 1)
        return outcome.with_errors(errors, as_values=batch.options.return_exceptions) if errors else outcome

    def _refusal(self, batch: BatchRecord, draw: Draw) -> FarcallError | None:
        sent = None
        if isinstance(draw.origin, str):
            drawers, name = self._of_workers.setdefault(draw.origin, {}), f"{draw.origin}, which each worker has made"
        elif sent := by_token.get(draw.origin):
            drawers, name = sent.drawers, sent.name
        elif is_from_a_task(draw.origin):
            drawers, name = self._of_workers.setdefault(draw.origin, {}), "that an earlier task has returned"
        else:  # It went to one task only, and the script has dropped it.
            return None
        span = batch.span_at(draw.position)
        node, row = span.node, span.start
        if self._recorded and (reused := self._recorded.note(draw.key, sent, node, row)):
            return _error(f"{node.label(row)} and the recorded {reused}", name)
        this = _Drawer(weakref.ref(node), row, node.label(row), batch.name, draw.copy)
        first = drawers.setdefault(draw.state, this)
        if first.node() is node and first.row == row:
            if first.attempt != this.attempt or first.copy == this.copy:
                drawers[draw.state] = this
                return None
            who = f"two calls within {this.label}"
        elif isinstance(draw.origin, str) and first.copy == this.copy:
            return None  # Each goes on where the other has stopped, as plain calls do.
        else:
            who = f"{this.label} and {first.label}"
        return _error(who, name)


def _error(who: str, generator: str) -> FarcallError:
    return FarcallError(
        f"{who} drew from copies of the random generator {generator}, in one state. Such copies all give the same "
        f"numbers.\n{_ADVICE}"
    )
