"""This module gives functions, calls and rows their journal keys: the present one, and those of earlier formats.

It also notes an outline of each key's parts, from which a later run can say what has changed.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..journal.earlier.keying import EarlierKeys
from ..keys import outlines
from ..keys.calls import CallKeys, digest
from ..keys.module_changes import FindChanges
from ..packing.inspection.sharing import SharedState
from ..shipping.collecting import Collector
from ..shipping.world.import_parts import Confirmation
from ..work.calls import FormerKey, PackedFunction
from ..work.environment import WorkerEnvironment
from .arguments import Arguments

# The key of a call's own arguments, now and under earlier formats.
CallKey = tuple[str | bytes, Sequence[FormerKey]]


class CommonValue(NamedTuple):
    """A common value counts for all tasks, as a library's process-wide setting does."""

    # What a warning calls it.
    label: str
    value: object
    # True if tasks of earlier releases ran without it, and so gave wrong answers, which must not be reused.
    is_correction: bool


class Keyer:
    """The keyer makes the keys of one run. It is given `former` if the journal has results of earlier formats."""

    def __init__(self, keys: CallKeys, former: EarlierKeys | None) -> None:
        self.keys, self.former = keys, former
        self.formats = [keys, *former.formats.values()] if former else [keys]

    def use_code_of(self, collector: Collector) -> None:
        for keys in self.formats:
            keys.use_code_of(collector)

    def let_go(self) -> None:
        for keys in self.formats:
            keys.let_go()

    def use_module_changes(self, find: FindChanges) -> None:
        """Count what `find` gives in the keys of every format. Call it again whenever its answers have changed."""
        for keys in self.formats:
            keys.module_changes = functools.partial(_changes_for_keys, find, keys is self.keys)
            keys.renew_module_changes()

    def of_environment(
        self, initializer: object, initargs: tuple[Any, ...], env: Mapping[str, str], values: Sequence[CommonValue] = ()
    ) -> bytes:
        """Return what a `WorkerEnvironment` adds to the keys of its tasks."""
        if not (initializer or env or values):
            return b""
        key = self.keys.of((initializer, initargs, sorted(env.items())), "the initializer")
        common = {each.label: self.keys.of(each.value, each.label) for each in values}
        if common:
            key = digest(key, sorted(common.items()))
        variables = {name: self.keys.of_part(value) for name, value in env.items()}
        parts = outlines.of_environment(initializer, initargs, variables, common)
        self.keys.outliner.add(key, "the initializer", "setting", parts)
        if self.former and not any(each.is_correction for each in values):
            self.former.add_environment(key, initializer, initargs, env)
        return key

    def of_function(self, fn: Callable[..., Any], name: str, environment: WorkerEnvironment) -> tuple[bytes, Any]:
        """Return the `key` and the `former_keys` of a function's `PackedFunction`."""
        keys, outliner = self.keys, self.keys.outliner
        key = keys.of_function(fn, name, environment.key)
        if outliner.has_room(name, "function"):
            outliner.add(key, name, "function", [*outlines.of_callable(fn), *outlines.of_surroundings(keys.code)])
            outliner.merge(key, name, key, environment.key)
        return key, self.former.of_function(fn, name, environment.key) if self.former else {}

    def of_atoms(
        self, function: PackedFunction, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> CallKey:
        key = self.keys.of_atoms(args, kwargs)
        if self.keys.outliner.has_room(function.name, "call"):
            self._outline(function, key, fn, args, kwargs, SharedState.NONE)
        return key, self.former.of_atoms(function, args, kwargs) if self.former else ()

    def of_objects(
        self, function: PackedFunction, fn: Callable[..., Any], arguments: Arguments, shared: SharedState, inputs: bytes
    ) -> CallKey:
        """Return the key of a call that pickles some arguments. `inputs` says which inputs its dependencies are."""
        apart = tuple(arguments)
        whole = tuple(arguments.after(fn)) if self.former or shared >= SharedState.STATE else ()
        if shared >= SharedState.STATE:
            key = self.keys.of_arguments(whole, function.name) + inputs + b"with its function"
        else:
            key = self.keys.of_arguments(apart, function.name) + inputs
        if self.keys.outliner.has_room(function.name, "call"):
            self._outline(function, key, fn, *arguments.as_given(), shared)
        return key, self.former.of_objects(function, apart, whole, shared, inputs) if self.former else ()

    def of_rows(self, rows: Sequence[Any], kinds: set[type], name: str, position: int, are_calls: bool) -> list[Any]:
        tags = self.keys.of_rows(rows, kinds, name)
        if bytes in set(map(type, tags)):  # An atom has no parts.
            self._outline_rows(rows, tags, name, position, are_calls)
        return tags

    def of_row(self, row: Any, name: str, position: int, is_call: bool, function: object) -> bytes:
        """Return the tag of a row that may hold futures. If it travels with the `function`, what they share counts."""
        if function is None:
            tag = self.keys.of_arguments(row, name)
        else:
            tag = self.keys.of_arguments((function, row), name) + b"with its function"
        self._outline_rows([row], [tag], name, position, is_call)
        return tag

    def _outline_rows(self, rows: Sequence[Any], tags: list[Any], name: str, position: int, are_calls: bool) -> None:
        for row, tag in zip(rows, tags, strict=True):
            if not self.keys.outliner.has_room(name, position):
                break
            self.keys.outliner.add(
                tag, name, position, outlines.of_callable(row) if are_calls else [(outlines.ROW, row)]
            )

    def _outline(
        self,
        function: PackedFunction,
        key: str | bytes,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        shared: SharedState,
    ) -> None:
        parts = outlines.of_arguments(fn, args, kwargs)
        columns = [label for label, _ in parts[: len(args)]]
        if shared >= SharedState.STATE:  # The function has become the first argument.
            columns.insert(0, "")
        self.keys.outliner.add((function.key, key), function.name, "call", parts, columns)


def _changes_for_keys(find: FindChanges, is_present_format: bool, start: object) -> Iterator[tuple[str, object]]:
    for label, value in find(start):
        if type(value) is not Confirmation:
            yield label, value
        elif is_present_format:
            yield label, value.value
