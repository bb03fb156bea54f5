"""This module says whether two recorded results have the same value and the same output files."""

import functools
import mmap
import pickle
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

from ...keys.calls import CallKeys
from ...protocol.cells import Cell
from ...protocol.facts import KINDS_OF_OUTPUT, Kind, Use
from ...system.file_states import FOLDER, PathState
from ..database import Database
from ..files.evidence import Evidence, read_evidence
from ..files.judge import Judge
from ..records import Record
from ..result_index import Key

# Through these, a value can hold the script's code or a compiled library of the user's.
_ALWAYS_OWN = "__main__", "ctypes", "cffi", "farcall.packing.native"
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
    value that names any of the user's modules, or a library that the script has changed, needs the same key as well.
    """

    def __init__(self, database: Database, keys: CallKeys, judge: Judge) -> None:
        self._database, self._keys, self._judge = database, keys, judge
        self._unpacked = functools.lru_cache(_RECORDS_KEPT)(self._unpack)
        self._own_modules: frozenset[str] = frozenset()
        self._search: Callable[[Any], object] = _search_for(_ALWAYS_OWN)

    def note_own_modules(self, modules: frozenset[str]) -> None:
        if modules != self._own_modules:
            self._own_modules, self._search = modules, _search_for((*_ALWAYS_OWN, *modules))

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
        return before.keys() == now.keys() and all(self._judge.is_alike(name, before[name], now[name]) for name in now)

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
        return (old.record.family, old.tags) == (new.record.family, new.tags) or not self._names_own_code(new.cell)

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
        return bool(externals) or any(
            self._search(piece) if type(piece) is bytes else self._is_in_file(values / piece) for piece in pieces
        )

    def _is_in_file(self, path: Path) -> bool:
        try:
            with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                return bool(self._search(content))
        except (OSError, ValueError):
            return True


def _search_for(modules: Collection[str]) -> Callable[[Any], object]:
    """Return a search for these modules, and those within them, as any protocol of pickle spells a module.

    Text that is just such a name is found too. That only costs a run of the dependents.
    """
    names = b"|".join(re.escape(module.encode(errors="surrogatepass")) for module in modules)
    return re.compile(b"(?:\x8c.|c)_?(?:%b)[.\n\x94]" % names, re.DOTALL).search
