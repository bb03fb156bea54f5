"""This module says in the user's words why a call does not have the key of the one that was recorded.

A key is only a digest. So the journal also stores an *outline* for some keys, with a digest for each named part, and
the outlines of the old and the new call are compared.
"""

import itertools
import json
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..keys.calls import CallKeys
from ..keys.outlines import COLUMNS, ROOT, ROW, Outline, number_of
from ..keys.without_code import without_code
from ..work.intervals import IndexSet
from ..work.nodes import Link, Stage, Task
from .database import Database, storable
from .explaining import Explainer
from .result_index import ResultIndex, Tags

_MOST_NAMED, _MOST_SUSPECTS = 3, 64
_MOST_ROWS_LOOKED_AT = 1000
# A recorded call may still be claimed from another place, as after an insertion.
_SECONDS_TO_CLAIM = 1.0


class _Suspect(NamedTuple):
    """A suspect is a recorded result in whose place another call now stands."""

    recorded: ResultIndex
    result: int
    since: float
    news: Callable[[], str]
    # Whether only code within the argument differs, so that `farcall keep` would take the result.
    can_be_kept: bool


class Differences:
    """This explains each name's first rerun.

    It belongs to the thread that looks up results, except where a method names another.
    """

    def __init__(self, database: Database, keys: CallKeys, explainer: Explainer) -> None:
        self._database, self._keys, self._explainer = database, keys, explainer
        self.suspects: dict[str, list[_Suspect]] = {}
        self._explained: set[str] = set()

    def outline_family(self, stage: Stage) -> None:
        """Outline an array's family, in the driver's thread. That of a call of `submit` is its function's."""
        if stage.call and not self._keys.outliner.known(stage.family):
            function = stage.call.function.key
            self._keys.outliner.merge(stage.family, stage.name, function, (function, stage.call.key))

    def save(self) -> None:
        """Store the new outlines, in the writer's thread."""
        for name, number, parts in self._keys.outliner.take_unsaved():
            self._database.put("outlines", storable(name), 0, number, parts)

    def explain_edit(self, name: str, family: bytes, earlier: Sequence[bytes]) -> None:
        """Explain a family that is not recorded, by the most similar of the `earlier` ones of its name."""
        if name in self._explained:
            return
        self._explained.add(name)
        new, outlines = self._keys.outliner.known(family), map(self._stored, earlier)
        if new and all(old and _is_made_another_way(old, new) for old in outlines):
            ways = ("`submit`", "`map` or `array`") if COLUMNS in new else ("`map` or `array`", "`submit`")
            self._explainer.explain(name, "was recorded through {}, whose results {} does not share.".format(*ways))
            return
        found = filter(any, (self._between(old, family) for old in earlier))
        changed, one_sided = min(found, key=lambda parts: sum(map(len, parts)), default=([], []))
        cause = _listed(changed or one_sided) or "its code, a value, module or file that it uses, or a keyword differs"
        news = f"has changed since the journal recorded it: {cause}. Its tasks run again."
        self._explainer.explain_change(name, news)

    def note_missed_task(self, task: Task, index: ResultIndex, tags: Tags) -> None:
        if self._has_room(task.name) and (recorded := index.unclaimed_at(0, task.place)):
            result, (old,) = recorded
            old, new = (task.family, old[0]), (task.family, tags[0][0][0])
            if old != new:
                self._suspect(task.name, index, result, task.label(), old, new, "an argument")

    def note_missed_rows(self, stage: Stage, index: ResultIndex, start: int, tags: Tags, rows: IndexSet) -> None:
        """Note rows that found no result, although their family has some. `tags` are those from `start` on."""
        names = (self._keys.outliner.known(stage.family) or {}).get(COLUMNS, ("", []))[1]
        for row in itertools.islice((row for run in rows for row in range(*run)), _MOST_ROWS_LOOKED_AT):
            if not self._has_room(stage.name):
                return
            result, recorded = index.unclaimed_at(stage.place, row) or (0, ())
            # A result that was computed again has its own explanation.
            for (position, column), old, now in zip(stage.columns, recorded, tags, strict=False):
                old, new = _own_part(old), _own_part(now[row - start])
                if old != new and not isinstance(column, Link):
                    name = names[position] if position < len(names) else "an argument"
                    self._suspect(stage.name, index, result, stage.label(row), old, new, name)
                    break

    def settle(self, *, is_last: bool) -> None:
        """Explain the suspects that nobody has claimed."""
        due = time.monotonic() - (0 if is_last else _SECONDS_TO_CLAIM)
        for name, suspects in list(self.suspects.items()):
            suspects[:] = [suspect for suspect in suspects if suspect.recorded.is_unclaimed(suspect.result)]
            if suspects and suspects[0].since <= due:
                self._explained.add(name)
                self._explainer.explain_change(name, suspects[0].news(), can_be_kept=suspects[0].can_be_kept)
                suspects.clear()
            if not suspects:
                del self.suspects[name]

    def _has_room(self, name: str) -> bool:
        is_said = name in self._explained or self._keys.is_unstable(name)
        return not is_said and len(self.suspects.get(name, ())) < _MOST_SUSPECTS

    def _suspect(
        self, name: str, index: ResultIndex, result: int, task: str, old: Any, new: Any, argument: str
    ) -> None:
        if result >= self._database.first_new_id:  # The user has just changed a cell, and run it again.
            return

        def news() -> str:
            changed, one_sided = self._between(old, new)
            cause = _listed([label.replace(ROW, argument) for label in changed or one_sided] or [argument])
            return f"is not called as the journal recorded: in {task}, {cause}. Such calls run."

        suspect = _Suspect(index, result, time.monotonic(), news, without_code(old) == without_code(new))
        self.suspects.setdefault(name, []).append(suspect)

    def _between(self, old_tag: object, new_tag: object) -> tuple[list[str], list[str]]:
        if not (old := self._stored(old_tag)) or not (new := self._keys.outliner.known(new_tag)):
            return [], []
        try:
            return differing_parts(old, new)
        except (ValueError, TypeError, LookupError):  # No checksum covers an outline.
            return [], []

    def _stored(self, tag: object) -> Outline | None:
        stored = self._database.select("SELECT parts FROM outlines WHERE position = ?", number_of(tag))
        try:
            return dict(json.loads(stored[0][0]))
        except (ValueError, TypeError, LookupError):  # There is none, or it is damaged.
            return None


def differing_parts(old: Outline, new: Outline) -> tuple[list[str], list[str]]:
    """Return the innermost parts that differ, and those that only one of the outlines has."""

    def differing_in(label: str) -> list[str]:
        before, now = old[label][1], new[label][1]
        if label != ROOT and not (before and now):  # One of them was not looked into.
            return []
        both = set(before) & set(now)
        return [part for part in dict.fromkeys([*now, *before]) if part not in both or old[part][0] != new[part][0]]

    changed: list[str] = []
    one_sided: list[str] = []
    labels = differing_in(ROOT)
    for label in labels:
        if label not in old or label not in new:
            one_sided.append(label)
        elif inner := differing_in(label):
            labels += [part for part in inner if part not in labels]
        elif old[label][0] != new[label][0]:
            changed.append(label)
    return changed, one_sided


def _is_made_another_way(old: Outline, new: Outline) -> bool:
    """Say whether two outlines have parts in common, and just one is an array's."""
    return bool(old.keys() & new.keys() - {ROOT}) and (COLUMNS in old) != (COLUMNS in new)


def _own_part(tag: Any) -> Any:
    """Return the tag of a row without the results of the futures that it holds."""
    return tag[0] if type(tag) is tuple else tag


def _listed(labels: list[str]) -> str:
    if len(labels) > _MOST_NAMED + 1:
        labels = [*labels[:_MOST_NAMED], f"{len(labels) - _MOST_NAMED} more"]
    return (
        f"{', '.join(labels[:-1])} and {labels[-1]} differ"
        if labels[1:]
        else "".join(f"{one} differs" for one in labels)
    )
