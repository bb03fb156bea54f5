"""Warns at the end of a run of the results that are out of date already, since a file changed while they were made."""

from collections.abc import Collection, Iterable, Sequence

from ...protocol.facts import Fact, Kind, Use
from ...system.event_log import log
from ...system.file_states import changed_at, is_file
from ..database import Database
from .leavings import Leavings
from .places import Places, shown

_WARNING = (
    "%s changed while tasks of %s had it, so their results may mix its old and new content. "
    "Run the script again to have them computed anew."
)
_MOST_NAMED = 3


class OutdatedResults:
    """Collects the files that changed under a task whose result was recorded. It is for the writer's thread."""

    def __init__(self, database: Database, leavings: Leavings) -> None:
        self._run, self._leavings, self._places = database.run, leavings, Places(database.root)
        # By log and position: the files of which nobody knows what the task got. By file: the names of such tasks.
        self._unclear: dict[bytes, dict[int, str]] = {}
        self._readers: dict[str, set[str]] = {}

    def note_facts(self, log_id: bytes, start: int, facts: Sequence[Fact]) -> None:
        for position, (kind, name, state, _) in enumerate(facts, start):
            if kind == Kind.READ and is_file(state) and not any(state[1:]):
                self._unclear.setdefault(log_id, {})[position] = name

    def note_results(self, uses: Iterable[Use], names: Collection[str]) -> None:
        """Note what some tasks of these names have used, which have succeeded."""
        if self._unclear and names:
            for use in uses:
                unclear = self._unclear.get(use.log, {})
                for position in unclear.keys() & use.found:
                    self._readers.setdefault(unclear[position], set()).update(names)

    def warn(self) -> None:
        """Name the files, except those that the run's own tasks changed last, since no result is held to those."""
        readers, self._readers = self._readers, {}
        files = [
            name
            for name in sorted(readers)
            if self._run not in self._leavings.runs_that_changed_since(name, changed_at(self._places.actual(name)))
        ]
        if files:
            listed = ", ".join(map(shown, files[:_MOST_NAMED]))
            if len(files) > _MOST_NAMED:
                listed += f" and {len(files) - _MOST_NAMED} more"
            log.warning(_WARNING, listed, ", ".join(sorted({name for file in files for name in readers[file]})))
