"""This module says whether two recorded results have the same value and the same output files."""

import functools
import pickle
from collections.abc import Collection
from typing import NamedTuple

from ...keys.calls import CallKeys
from ...protocol.cells import Cell
from ...protocol.facts import KINDS_OF_OUTPUT, Kind, Use
from ...system.file_states import FOLDER, PathState, is_file
from ..database import Database
from ..files.evidence import Evidence, read_evidence
from ..files.judge import Judge
from ..records import Record
from ..result_index import Key
from .own_code import OwnCodeSearch

_RECORDS_KEPT = 32


class Result(NamedTuple):
    """This is one recorded result, as far as it is compared."""

    record: Record
    # The id by which dependents know it.
    identity: int
    tags: Key
    cell: Cell
    uses: Collection[Use]

    @property
    def ids(self) -> range:
        return range(self.identity, self.identity + 1)

    def outputs(self) -> dict[str, PathState]:
        """Return what it has left at each path. A folder does not count, since only the first run has to make it."""
        # Of the attempts of a task with checkpoints, the last comes first.
        facts = (fact for use in list(self.uses)[::-1] for fact in use.own if fact[0] in KINDS_OF_OUTPUT)
        return {name: state for _, name, state, _ in facts if state != FOLDER}

    def rights(self) -> dict[str, int]:
        return {name: state for use in self.uses for kind, name, state, _ in use.own if kind == Kind.RIGHTS}

    def has_key_of(self, other: "Result") -> bool:
        return (self.record.family, self.tags) == (other.record.family, other.tags)

    @property
    def is_opaque(self) -> bool:
        """This says whether it has a file that nobody saw the end of, or shows no more than that its task has ended."""
        if any(fact[0] == Kind.GROWING for use in self.uses for fact in use.own):
            return True
        return (self.cell is None or type(self.cell) is bool) and not self.outputs()


class _Unpacked(NamedTuple):
    """This is a record, with its columns as lists."""

    record: Record
    tags: list[Key]
    cells: list[Cell]
    evidence: Evidence | None


class Equality:
    """This loads results and compares them. Values are equal if their pickles are, so nothing of theirs is called.

    A pickle names classes and functions, and what those do is covered only by the key of the call that made it. So a
    value or a file that names any of the user's modules, or a library that the script has changed, needs the same key.
    """

    def __init__(self, database: Database, keys: CallKeys, judge: Judge) -> None:
        self._database, self._keys, self._judge = database, keys, judge
        self._unpacked = functools.lru_cache(_RECORDS_KEPT)(self._unpack)
        self._own_modules: frozenset[str] = frozenset()
        self._search = OwnCodeSearch(())

    def note_own_modules(self, modules: frozenset[str]) -> None:
        if modules != self._own_modules:
            self._own_modules, self._search = modules, OwnCodeSearch(modules)

    def load(self, first: int, result: int) -> Result | None:
        """Return a result of the record whose id is `first`, unless it is damaged or its files are not known."""
        if not (found := self._unpacked(first)) or not 0 <= (at := result - first) < len(found.cells):
            return None
        uses = next(found.evidence.within(at, at + 1))[1] if found.evidence and found.evidence.uses else ()
        return Result(found.record, found.record.identity_of(result), found.tags[at], found.cells[at], uses)

    def are_equal(self, old: Result, new: Result) -> bool:
        return self._have_one_value(old, new) and self.have_equal_files(old, new)

    def have_equal_files(self, old: Result, new: Result) -> bool:
        if old.is_opaque:
            return False
        before, now = old.outputs(), new.outputs()
        if before.keys() != now.keys() or old.rights() != new.rights():
            return False
        if not all(self._judge.is_alike(name, before[name], now[name]) for name in now):
            return False
        files = (self._judge.path_of(name) for name in now if is_file(now[name]))
        return new.has_key_of(old) or not any(map(self._search.may_be_in_file, files))

    def _unpack(self, first: int) -> _Unpacked | None:
        record = self._database.load(first)
        if not record or record.id != first or record.cells is None:
            return None
        evidence = read_evidence(record.files) if record.files else None
        is_of_an_earlier_format = record.identity_of(first) < self._database.first_ids[3]
        if is_of_an_earlier_format or not (evidence is None or (isinstance(evidence, Evidence) and evidence.watched)):
            return None
        return _Unpacked(
            record, list(zip(*pickle.loads(record.tags), strict=True)), pickle.loads(record.cells), evidence
        )

    def _have_one_value(self, old: Result, new: Result) -> bool:
        kind = type(new.cell)
        if type(old.cell) is not kind:
            return False
        if kind is float:  # NaN equals itself here, and 0.0 differs from -0.0.
            return pickle.dumps(old.cell) == pickle.dumps(new.cell)
        if kind is not bytes and kind is not tuple:
            return bool(old.cell == new.cell)
        if self._content(old) != self._content(new):
            return False
        return new.has_key_of(old) or not self._names_own_code(new.cell)

    def _content(self, result: Result) -> object:
        """Return a pickle in a form that is the same in every run: blobs as checksums, the script's classes by name."""
        if type(result.cell) is bytes:
            return result.cell
        pieces, buffers, externals = result.cell
        checksums = result.record.blob_checksums()
        classes = [each[:2] if len(self._keys.classes_named(*each[:2])) == 1 else each for each in externals]
        return [
            [checksums[part] if type(part) is str else part for part in parts] for parts in (pieces, buffers)
        ], classes

    def _names_own_code(self, cell: Cell) -> bool:
        pieces, _, externals = cell if type(cell) is tuple else ([cell], (), ())
        values = self._database.values
        search = self._search
        return bool(externals) or any(
            search.may_be_in(piece) if type(piece) is bytes else search.may_be_in_file(values / piece)
            for piece in pieces
        )
