"""This module puts errors in place of results that only the client can know to be wrong."""

from collections.abc import Mapping

from ..planning.batches import BatchRecord
from ..protocol.batches import Outcome
from ..work.nodes import Task


def with_refusals(batch: BatchRecord, outcome: Outcome, errors: Mapping[int, Exception]) -> Outcome:
    """Return the outcome with these errors, by position. It ends at one whose result a later task of it has used."""
    if not errors:
        return outcome
    if not outcome.final:  # They are refused when the batch has ended, and it is known what has used their results.
        return outcome.only_first(min(errors))
    if used := [position for position in errors if is_used_within_batch(batch, position)]:
        outcome = outcome.only_first(min(used) + 1)._replace(kept=min(used) + 1)
    within = {position: error for position, error in errors.items() if position < outcome.ended}
    return outcome.with_errors(within, as_values=batch.options.return_exceptions)


def is_used_within_batch(batch: BatchRecord, position: int) -> bool:
    task = batch.span_at(position).node
    if not (isinstance(task, Task) and task.dependents):
        return False
    return any(
        need is task
        for later, _, _, _ in batch.spans[position + 1 :]
        if isinstance(later, Task)
        for need in later.needs
    )
