"""Gives each function, call and row the keys under which an earlier format may have its result."""

import functools
import operator
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...keys.calls import CallKeys
from ...packing.inspection.sharing import SharedState
from ...shipping.collecting import Collector
from ...work.calls import FormerKey, PackedFunction
from ..database import Database
from .formats import Keys1, Keys2


class EarlierKeys:
    """The keys of the earlier formats that one journal holds. Each method answers by the format's number."""

    def __init__(self, database: Database, formats: Mapping[int, CallKeys]) -> None:
        self._database, self.formats = database, formats
        # By an environment's present key: what it added to keys in each format whose results hold under it.
        self._environments = {b"": dict.fromkeys(formats, b"")}

    def add_environment(
        self, key: bytes, initializer: object, initargs: tuple[Any, ...], env: Mapping[str, str]
    ) -> None:
        """Let calls find earlier results in the environment with this present key. In any other they find none."""
        if not (initializer or env):
            self._environments[key] = self._environments[b""]
        elif keys := self.formats.get(2):  # Format 1 knew no initializer and no variables.
            self._environments[key] = {2: keys.of((initializer, initargs, sorted(env.items())), "")}

    def of_function(self, fn: Callable[..., Any], name: str, environment: bytes) -> dict[int, bytes]:
        environments = self._environments.get(environment, {})
        return {number: self.formats[number].of_function(fn, name, added) for number, added in environments.items()}

    def of_atoms(self, function: PackedFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[FormerKey]:
        return [
            FormerKey(number, key, self.formats[number].of_atoms(args, kwargs))
            for number, key in function.former_keys.items()
        ]

    def of_objects(
        self, function: PackedFunction, apart: object, whole: object, shared: SharedState, inputs: bytes
    ) -> list[FormerKey]:
        """`apart` is the call's arguments, and `whole` is the same with the function as the first of them."""
        found: list[FormerKey] = []
        name, is_whole = function.name, shared >= SharedState.STATE
        if key := function.former_keys.get(1):
            keys = self.formats[1]
            # Format 1 chose between these two by sizes and bytecode. Apart, a call that needs identity went wrong.
            if shared is not SharedState.NONE:
                found.append(FormerKey(1, self._caller_in_format_1(), keys.of(whole, name) + inputs, 1 - is_whole))
            if shared is not SharedState.IDENTITY:
                found.append(FormerKey(1, key, keys.of(apart, name) + inputs, -is_whole))
        if key := function.former_keys.get(2):
            if is_whole:
                found.append(FormerKey(2, key, self.formats[2].of(whole, name) + inputs + b"with its function"))
            else:
                found.append(FormerKey(2, key, self.formats[2].of(apart, name) + inputs))
        return found

    def of_sequence(self, values: object, name: str) -> dict[int, bytes]:
        """The key of a lazy column."""
        return {number: keys.of(values, name) for number, keys in self.formats.items()}

    def of_rows(self, rows: Sequence[Any], kinds: set[type], name: str) -> dict[int, list[Any]]:
        return {number: keys.of_rows(rows, kinds, name) for number, keys in self.formats.items()}

    def of_row(self, row: Any, name: str, function: object) -> dict[int, list[Any]]:
        """The tag of one row that may hold futures, or that travels with its `function`."""
        tags = {}
        for number, keys in self.formats.items():
            if number == 2 and function is not None:
                tags[number] = [keys.of((function, row), name) + b"with its function"]
            else:
                tags[number] = [keys.of(row, name)]
        return tags

    def has_whole_call(self, key: FormerKey) -> bool:
        """Whether format 1 has a result for this call of `submit(operator.call, ...)`, such as a batch of joblib's."""
        return key.format == 1 and key.call in self._whole_calls

    def _caller_in_format_1(self) -> bytes:
        return self.formats[1].of_function(operator.call, "", b"")

    @functools.cached_property
    def _whole_calls(self) -> set[object]:
        query = "SELECT id FROM calls WHERE family = ? AND plain IS NOT NULL"
        firsts = self._database.select(query, self._caller_in_format_1())
        records = filter(None, (self._database.load(first) for (first,) in firsts))
        return {tag[0] for record in records for tag in pickle.loads(record.tags)[0]}


def earlier_keys(database: Database, collector: Collector, dependencies: tuple[type, ...]) -> EarlierKeys | None:
    """The keys of the earlier formats in which the journal has results or checkpoints, or None if it has none."""
    results = "SELECT 1 FROM calls WHERE id >= ? AND id < ? AND plain IS NOT NULL LIMIT 1"
    checkpoints = "SELECT 1 FROM checkpoints JOIN runs ON runs.id = run WHERE script_start IS NULL LIMIT 1"
    second, third = database.first_ids[2], database.first_ids[3]
    formats: dict[int, CallKeys] = {}
    if database.select(results, 0, second):
        formats[1] = Keys1(collector, dependencies)
    if database.select(results, second, third) or database.select(checkpoints):
        formats[2] = Keys2(collector, dependencies, database.root)
    return EarlierKeys(database, formats) if formats else None
