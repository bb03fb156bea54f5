"""This module says what makes two calls identical as far as their random streams go.

It is close to what makes them the same call in a journal, but most code is left out. So a `print` that is added to find
a fault does not change the numbers that caused it.
"""

import os
import sys
import threading
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ..keys import anatomy
from ..keys.calls import digest
from ..keys.dialect import Dialect
from ..keys.errors import Unstable
from ..keys.objects import Fingerprinter
from ..keys.project import Project
from ..packing.inspection import nature
from ..protocol.cells import is_atom
from ..work.nodes import ArgumentChunk, Need, Node
from .columns import RowPacker
from .dependencies import Dependency


class _WithoutCode(Dialect):
    """In this dialect a function counts by its name and the values that it holds, and a future by its call."""

    counts_code = False

    def stand_in(self, obj: Any) -> Any:
        return of_need(obj._as_input().need) if issubclass(type(obj), Dependency) else obj

    def imports_of(self, function: types.FunctionType) -> Sequence[str]:
        return ()

    def function_parts(self, function: types.FunctionType) -> list[Any]:
        code, space = function.__code__, function.__globals__
        if code is nature.DISPATCHER_CODE:
            return super().function_parts(function)
        used = [(name, space[name]) for name in sorted(nature.global_names(code)) if name in space]
        return [
            code if code.co_name == "<lambda>" else function.__qualname__,
            function.__defaults__,
            function.__kwdefaults__,
            [anatomy.of_cell(cell) for cell in function.__closure__ or ()],
            [(name, value) for name, value in used if not _is_imported(value)],
        ]


def _is_imported(value: object) -> bool:
    if issubclass(type(value), type | types.FunctionType):
        return not nature.travels_by_value(value)
    return issubclass(type(value), types.ModuleType | types.BuiltinFunctionType)


class Identities:
    """This gives each value a tag that is equal in every run. Any thread may use it."""

    def __init__(self) -> None:
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        self._project = Project(os.path.dirname(os.path.abspath(script)) if script else None)
        self._fingerprinter = Fingerprinter(lambda module: b"", _WithoutCode(self._project))
        self._lock = threading.RLock()

    def of_function(self, fn: Callable[..., Any]) -> Hashable:
        with self._lock:
            tag = self.of(fn)
            self._fingerprinter.let_go()
        return tag

    def of_arguments(self, values: Sequence[Any]) -> Hashable:
        """Return a tag for a call's arguments. For atoms, this takes no lock."""
        return self.of(values[0]) if len(values) == 1 else tuple(map(self.of, values))

    def of(self, value: Any) -> Hashable:
        """Return a value's tag. An int is its own. Values with no stable fingerprint are alike, and only numbered."""
        if is_atom(value):
            if type(value) is str and (below := self._project.below(value)) is not None:
                return f"in the project {below!r}"
            return value if type(value) is int else repr(value)
        if issubclass(type(value), Dependency):
            return of_need(value._as_input().need)
        try:
            with self._lock:
                return self._fingerprinter.of(value)
        except Unstable:
            return b""


def of_need(need: Need) -> bytes:
    return of_results(need.node, need.indices)


def of_results(node: Node, rows: Sequence[int]) -> bytes:
    """Return a tag for results. They count as their calls: by the first, the last and their number."""
    ends = [rows[0], rows[-1]] if rows else []
    if node.streams is None:
        return digest(node.name, ends, len(rows))
    return digest([stream[1:] for stream in node.streams.of_rows(ends)], len(rows))


class TaggingRowPacker(RowPacker):
    """This is a `RowPacker` that also gives each row its tag, since an iterator can be read only once."""

    def __init__(self, identities: Identities, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._identities = identities
        self.stream_tags: list[Hashable] = []

    def chunks(self, rows: Sequence[Any]) -> list[ArgumentChunk]:
        chunks = super().chunks(rows)
        self.stream_tags += map(self._identities.of, rows)
        return chunks


def take_tags(packer: RowPacker) -> list[Hashable]:
    """Return the tags of the rows that a `TaggingRowPacker` has packed since the last time."""
    assert isinstance(packer, TaggingRowPacker)
    tags, packer.stream_tags = packer.stream_tags, []
    return tags
