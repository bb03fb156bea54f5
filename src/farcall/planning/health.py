"""This module tells a bad worker from a bad task, by whether the same work succeeds elsewhere.

A worker is *set aside* when several batches that failed on it have then succeeded on others, or when all fails on it
while the like succeeds elsewhere. It gets no work for a while, and is then tried again.
"""

import dataclasses
import math
import pickle
from collections.abc import Collection, Mapping, Set

from ..protocol.batches import Failure, Outcome
from ..protocol.resources import meets
from ..work.pace import Pace
from .batches import BatchRecord
from .losses import MOST_DECLINES, Incident, Prospects

_STRIKES, _FAILURES_IN_A_ROW, _SUCCESSES_IN_A_ROW = 3, 8, 4
_FIRST_PAUSE, _LONGEST_PAUSE = 30.0, 600.0
# A worker that has been silent for this many seconds is forgotten.
_REMEMBERED = 3600.0


@dataclasses.dataclass(slots=True)
class _Standing:
    """A standing is what is known of one worker."""

    machine: str = ""
    heard_at: float = 0
    succeeded_at: float = -math.inf
    # Its latest batches in a row that succeeded, or that failed; and of the last of those, the pace and the words.
    successes: int = 0
    failures: int = 0
    pace: Pace | None = None
    text: str = ""
    # The batches that failed on it since its last success, and whose work then succeeded elsewhere.
    strikes: set[str] = dataclasses.field(default_factory=set)
    times_aside: int = 0
    aside_until: float = 0


class Health:
    """This keeps the standing of each worker, by name, and says which workers a batch should avoid."""

    def __init__(self) -> None:
        # The totals of the workers that the engine lists, and whether those are all that it has.
        self.listed: Mapping[str, Mapping[str, float]] = {}
        self.lists_all = True
        # The workers that are set aside, each with what goes wrong there. One stays here until it succeeds.
        self.aside: dict[str, str] = {}
        self._standings: dict[str, _Standing] = {}
        # The workers on which all has lately failed.
        self._failing: set[str] = set()

    def heard(self, name: str, machine: str, now: float) -> bool:
        """Note a word from a worker, and say whether it is new."""
        if is_new := name not in self._standings:
            self._standings[name] = _Standing(machine)
        self._standings[name].heard_at = now
        return is_new

    def forget_silent(self, now: float) -> None:
        self._standings = {name: its for name, its in self._standings.items() if now <= its.heard_at + _REMEMBERED}
        self._failing &= self._standings.keys()
        self.aside = {name: text for name, text in self.aside.items() if name in self._standings}

    def eligible(self, batch: BatchRecord) -> Set[str]:
        """Return the workers that could run a batch."""
        if not self.lists_all:
            return {*self._standings, *self.listed}
        return {name for name, totals in self.listed.items() if meets(totals, batch.options.resources)}

    def prospects(self, batch: BatchRecord) -> Prospects:
        return Prospects(
            self.eligible(batch), {name for name, its in self._standings.items() if its.succeeded_at > -math.inf}
        )

    def ended(self, name: str, batch: BatchRecord, outcome: Outcome, now: float) -> Mapping[str, str]:
        """Take in how tasks have ended on a worker. Return the other workers that this has had set aside."""
        any_succeeded = len(outcome.failed) < outcome.ended
        found_bad = self._succeeded(name, batch, now) if any_succeeded else {}
        if outcome.failed and (len(self.listed) > 1 or not self.lists_all):
            incident = Incident(now, batch.name, "")
            if outcome.final and not any_succeeded:
                failure = Failure._make(pickle.loads(outcome.failures)[0])
                incident = incident._replace(text=f"{failure.type}: {failure.message[:200]}")
                self.failed(name, batch, incident)
            batch.history = batch.history.with_failure(name, incident)  # So that a retry goes to another worker.
        return found_bad

    def failed(self, name: str, batch: BatchRecord, incident: Incident) -> None:
        """Take in that no task of a batch has succeeded on a worker."""
        self.heard(name, "", incident.when)
        standing = self._standings[name]
        standing.successes, standing.failures = 0, standing.failures + 1
        standing.pace, standing.text = batch.node.pace, incident.text
        if standing.failures >= _FAILURES_IN_A_ROW:
            self._failing.add(name)
        if name in self.aside and standing.aside_until <= incident.when:
            self._set_aside(standing, incident.when)

    def to_avoid(self, batch: BatchRecord, now: float) -> Collection[str]:
        """Return as many of the doubtful workers, the worst first, as leaves one that can run the batch."""
        history, standings = batch.history, self._standings
        if history.declines >= MOST_DECLINES or not (self.aside or history.failed_on or history.declined_by):
            return ()
        aside = {name for name in self.aside if now < standings[name].aside_until}
        machines = {standings[name].machine for name in history.failed_on if name in standings} - {""}
        neighbours = {name for name, its in standings.items() if its.machine in machines} if machines else ()
        eligible, avoided = self.eligible(batch), set[str]()
        for names in aside, history.declined_by, history.failed_on, neighbours:
            # An engine that cannot list its workers may always have another.
            if eligible - (more := avoided.union(names)) or not self.lists_all:
                avoided = more
        return sorted(avoided & eligible)

    def suspects(self, batch: BatchRecord) -> Collection[str]:
        """Return the workers on which a task has used up most of its chances, if nothing succeeds on any of them."""
        tried = batch.history.failed_on
        return list(tried) if batch.history.blame > 0.5 and self.prospects(batch).proven.isdisjoint(tried) else ()

    def _succeeded(self, name: str, batch: BatchRecord, now: float) -> Mapping[str, str]:
        standing = self._standings[name]
        if standing.failures or standing.strikes:
            standing.failures, standing.strikes, standing.times_aside = 0, set(), 0
            self._failing.discard(name)
            self.aside.pop(name, None)
        standing.succeeded_at, standing.successes = now, standing.successes + 1
        bad: dict[str, str] = {}
        for other, incident in batch.history.failed_on.items():
            if (its := self._standings.get(other)) and incident.when > its.succeeded_at:
                its.strikes.add(incident.batch)
                if len(its.strikes) >= _STRIKES:
                    bad[other] = incident.text
        for other in self._failing:
            if standing.successes >= _SUCCESSES_IN_A_ROW and self._standings[other].pace is batch.node.pace:
                bad[other] = self._standings[other].text
        if not bad:
            return bad
        bad = {other: bad[other] for other in bad.keys() - self.aside.keys() if other in self.eligible(batch)}
        for other in bad:
            self._set_aside(self._standings[other], now)
        self.aside |= bad
        return bad

    def _set_aside(self, standing: _Standing, now: float) -> None:
        standing.aside_until = now + min(_FIRST_PAUSE * 2 ** min(standing.times_aside, 10), _LONGEST_PAUSE)
        standing.times_aside += 1
