"""Tells a bad worker from a bad task, by whether the same work succeeds elsewhere."""

import dataclasses
import math
from collections.abc import Set
from typing import Any

from .assignments import Assignment, Trouble
from .pacing import Pace

# Batches that failed on a worker and then succeeded elsewhere; or that failed in a row while their like succeeded.
_STRIKES, _FAILURES_IN_A_ROW, _SUCCESSES_IN_A_ROW = 3, 8, 4
_FIRST_PAUSE, _LONGEST_PAUSE = 30.0, 600.0
_REMEMBERED = 3600.0


@dataclasses.dataclass(slots=True)
class _Standing:
    machine: str = ""
    heard_at: float = 0
    succeeded_at: float = -math.inf
    # Its latest batches in a row that succeeded, or that failed; and of the last of those, the pace and the cause.
    successes: int = 0
    failures: int = 0
    pace: Pace | None = None
    cause: str = ""
    strikes: set[int] = dataclasses.field(default_factory=set)
    times_aside: int = 0


class Health:
    """Workers go by name. `aside` has those that get no work, with the time at which each is tried again."""

    def __init__(self) -> None:
        self._records: dict[str, _Standing] = {}
        self._suspects: set[str] = set()
        self.aside: dict[str, float] = {}

    def heard(self, name: str, machine: str, now: float) -> bool:
        """Returns whether it is new."""
        if is_new := name not in self._records:
            self._records[name] = _Standing(machine)
        self._records[name].heard_at = now
        return is_new

    def names(self) -> Set[str]:
        return self._records.keys()

    def forget_silent(self, now: float) -> None:
        for name in [name for name, record in self._records.items() if now > record.heard_at + _REMEMBERED]:
            del self._records[name]
            self._suspects.discard(name)
            self.aside.pop(name, None)

    def succeeded(self, name: str, assignment: Assignment[Any, Any], now: float) -> list[tuple[str, str]]:
        """Returns the other workers that this shows to be bad, each with what goes wrong there."""
        record = self._records[name]
        if record.failures or record.strikes:
            record.failures, record.strikes, record.times_aside = 0, set(), 0
            self._suspects.discard(name)
            self.aside.pop(name, None)
        record.succeeded_at = now
        record.successes += 1
        if not (assignment.history.troubles or self._suspects):
            return []
        bad: dict[str, str] = {}
        for other, trouble in assignment.history.troubles.items():
            if (its := self._records.get(other)) and trouble.when > its.succeeded_at:
                its.strikes.add(trouble.attempt)
                bad |= {other: trouble.cause} if len(its.strikes) >= _STRIKES else {}
        if record.successes >= _SUCCESSES_IN_A_ROW:
            pace = assignment.span_at(0).node.pace
            bad |= {other: self._records[other].cause for other in self._suspects if self._records[other].pace is pace}
        return [(other, cause) for other, cause in bad.items() if other not in self.aside]

    def set_aside(self, name: str, now: float) -> None:
        record = self._records[name]
        self.aside[name] = now + min(_FIRST_PAUSE * 2 ** min(record.times_aside, 10), _LONGEST_PAUSE)
        record.times_aside += 1

    def failed(self, name: str, assignment: Assignment[Any, Any], cause: str, now: float) -> None:
        """No task of the batch succeeded."""
        self.heard(name, "", now)
        record = self._records[name]
        record.successes, record.failures = 0, record.failures + 1
        record.pace, record.cause = assignment.span_at(0).node.pace, cause
        if record.failures >= _FAILURES_IN_A_ROW:
            self._suspects.add(name)
        if self.aside.get(name, math.inf) <= now:
            self.set_aside(name, now)
        note_trouble(assignment, name, cause, now)

    def is_aside(self, now: float) -> set[str]:
        return {name for name, until in self.aside.items() if now < until}

    def to_avoid(self, assignment: Assignment[Any, Any], eligible: Set[str], now: float) -> set[str]:
        """As many of the doubtful workers as leaves one of `eligible`."""
        history, avoided = assignment.history, set[str]()
        machines = {record.machine for name in history.troubles if (record := self._records.get(name))} - {""}
        neighbours = {name for name, record in self._records.items() if record.machine in machines} if machines else ()
        for names in self.is_aside(now), history.declined_by, history.troubles, neighbours:
            if eligible - (more := avoided.union(names)):
                avoided = more
        return avoided

    def may_be_innocent(self, assignment: Assignment[Any, Any], eligible: Set[str]) -> bool:
        """Whether it has failed only on workers where nothing succeeds, and there is another to try."""
        tried = assignment.history.troubles
        return not (eligible.isdisjoint(tried) or eligible <= tried.keys()) and self._are_unproven(tried.keys())

    def doubted(self, assignment: Assignment[Any, Any]) -> list[str]:
        """The workers on which it has used up most of its chances, if nothing succeeds on any of them."""
        tried = assignment.history.troubles
        return list(tried) if assignment.blame > 0.5 and self._are_unproven(tried.keys()) else []

    def _are_unproven(self, names: Set[str]) -> bool:
        return all(self._records[name].succeeded_at == -math.inf for name in names & self._records.keys())


def note_trouble(assignment: Assignment[Any, Any], name: str, cause: str, now: float) -> None:
    history = assignment.history
    assignment.history = history._replace(troubles={name: Trouble(now, assignment.attempt, cause), **history.troubles})
