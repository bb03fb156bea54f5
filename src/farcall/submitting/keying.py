"""Gives functions, calls and rows their journal keys: the present one, an outline, and those of an earlier format."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..journal.former_keys import FormerKeys
from ..keys import outlines
from ..keys.calls import CallKeys, digest
from ..keys.module_changes import FindChanges
from ..packing.inspection.sharing import Tie
from ..work.nodes import FormerKey, PackedFunction
from ..work.setting import Setting
from .arguments import Arguments


class CallKey(NamedTuple):
    key: str | bytes
    former: Sequence[FormerKey] = ()


class CommonValue(NamedTuple):
    """A value that counts for all tasks, such as a library's process-wide setting."""

    # What a warning calls it.
    label: str
    value: object
    # True if tasks of earlier releases ran without it, and so gave wrong answers, which must not be reused.
    is_correction: bool


class Keyer:
    """`former` is given if the journal has results of format 1."""

    def __init__(self, keys: CallKeys, former: FormerKeys | None) -> None:
        self.keys, self.former = keys, former
        self.formats = [keys, former] if former else [keys]
        # The keys of the settings under which results of format 1 still hold.
        self._former_settings = {b""}

    def use_module_changes(self, find: FindChanges) -> None:
        """Count what `find` gives in the keys of every format. Call it again whenever its answers have changed."""
        for keys in self.formats:
            keys.module_changes = find
            keys.renew_module_changes()

    def of_setting(
        self, initializer: object, initargs: tuple[Any, ...], env: Mapping[str, str], values: Sequence[CommonValue] = ()
    ) -> bytes:
        """What a `Setting` adds to the keys of its tasks."""
        if not (initializer or env or values):
            return b""
        key = self.keys.of((initializer, initargs, sorted(env.items())), "the initializer")
        common = {each.label: self.keys.of(each.value, each.label) for each in values}
        if common:
            key = digest(key, sorted(common.items()))
        variables = {name: self.keys.of_part(value) for name, value in env.items()}
        parts = outlines.of_setting(initializer, initargs, variables, common)
        self.keys.outliner.add(key, "the initializer", "setting", parts)
        if not (initializer or env or any(each.is_correction for each in values)):
            self._former_settings.add(key)
        return key

    def of_function(self, fn: Callable[..., Any], name: str, setting: Setting) -> tuple[bytes, bytes]:
        """Its key, and its former key or nothing. Format 1 knew no initializer and no variables."""
        keys, outliner = self.keys, self.keys.outliner
        key = keys.of_function(fn, name, setting.key)
        if outliner.has_room(name, "function"):
            outliner.add(key, name, "function", [*outlines.of_callable(fn), *outlines.of_surroundings(keys.code)])
            outliner.merge(key, name, key, setting.key)
        return key, self.former.of_function(
            fn, name, b""
        ) if self.former and setting.key in self._former_settings else b""

    def of_atoms(
        self, function: PackedFunction, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> CallKey:
        key = self.keys.of_atoms(args, kwargs)
        self._outline(function, key, fn, args, kwargs, Tie.NONE)
        return CallKey(key, [FormerKey(function.former_key, repr((args, kwargs)))] if function.former_key else ())

    def of_objects(
        self, function: PackedFunction, fn: Callable[..., Any], arguments: Arguments, tie: Tie, inputs: bytes
    ) -> CallKey:
        """`inputs` says which of the call's inputs its dependencies are."""
        is_whole, name = tie >= Tie.STATE, function.name
        apart, whole = tuple(arguments), tuple(arguments.after(fn))
        key = self.keys.of(whole if is_whole else apart, name) + inputs + b"with its function" * is_whole
        self._outline(function, key, fn, *arguments.as_given(), tie)
        former = []
        if self.former and function.former_key:
            # Format 1 chose between these two by sizes and bytecode. Apart, a call that needs identity went wrong.
            if tie is not Tie.NONE:
                former.append(FormerKey(self.former_caller(), self.former.of(whole, name) + inputs, 1 - is_whole))
            if tie is not Tie.IDENTITY:
                former.append(FormerKey(function.former_key, self.former.of(apart, name) + inputs, -is_whole))
        return CallKey(key, former)

    def former_caller(self) -> bytes:
        """The former key of the function that calls its first argument."""
        assert self.former
        return self.former.of_function(operator.call, "", b"")

    def of_rows(self, rows: Sequence[Any], kinds: set[type], name: str, position: int, are_calls: bool) -> list[Any]:
        tags = self.keys.of_rows(rows, kinds, name)
        if bytes in set(map(type, tags)):  # An atom has no parts.
            self._outline_rows(rows, tags, name, position, are_calls)
        return tags

    def of_row(self, row: Any, name: str, position: int, is_call: bool, function: object) -> bytes:
        """Of one that may hold futures. With the `function` that it travels with, what they share counts too."""
        tag = (
            self.keys.of(row, name) if function is None else self.keys.of((function, row), name) + b"with its function"
        )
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
        tie: Tie,
    ) -> None:
        if self.keys.outliner.has_room(function.name, "call"):
            parts = outlines.of_arguments(fn, args, kwargs)
            columns = [""] * (tie >= Tie.STATE) + [label for label, _ in parts[: len(args)]]
            self.keys.outliner.add((function.key, key), function.name, "call", parts, columns)
