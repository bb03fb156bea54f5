"""The paths and texts in a task's arguments or result."""

import gc
import pathlib
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ....packing import residents
from ....packing.inspection import nature
from ....protocol.cells import Cell
from ....protocol.requests import Cells, Earlier, Request, Slices

_LONGEST_PATH = 4096
_CONTAINERS = frozenset({list, tuple, dict, set, frozenset})


class Mentions(NamedTuple):
    paths: set[str]
    texts: set[str]


NOTHING = Mentions(set(), set())
_of_shared: dict[object, Mentions] = {}


def mentions_in(*values: Any) -> Mentions:
    """Level by level, so that most of the work on large containers is the collector's."""
    found, level, shared = Mentions(set(), set()), list(values), residents.shared_by_id()
    seen: dict[int, object] = {}
    while level:
        kinds = set(map(type, level))
        if str in kinds:
            found.texts.update([item for item in level if type(item) is str and len(item) < _LONGEST_PATH])
        if kinds <= nature.ATOMS:
            break
        new = {id(item): item for item in level if type(item) not in nature.ATOMS and id(item) not in seen}
        for key in shared.keys() & new.keys() if seen else ():
            paths, texts = _in_shared(shared[key], new.pop(key))
            found.paths.update(paths)
            found.texts.update(texts)
        seen |= new
        containers = [item for item in new.values() if type(item) in _CONTAINERS]
        level = [part for item in new.values() if type(item) not in _CONTAINERS for part in _parts(item, found)]
        level += gc.get_referents(*containers)
        level += [key for mapping in containers if type(mapping) is dict for key in mapping]
    found.texts.difference_update([text for text in found.texts if "\0" in text or not text])
    return found


def may_hold_paths(request: Request, has_paths: Callable[[str], bool]) -> bool:
    """Whether arguments may, so that those of other batches need not be walked. `has_paths` searches a blob."""
    pieces = (piece for cell in _cells(request) for piece in (cell[0] if type(cell) is tuple else [cell]))
    return any(has_paths(piece) if type(piece) is str else names_paths(piece) for piece in pieces)


def names_paths(pickled: Any) -> bool:
    """A shared object may be a buffer of its own."""
    return bool(pickled.find(b"Path") >= 0 or pickled.find(b"load_shared") >= 0)


def _in_shared(digest: object, obj: object) -> Mentions:
    if digest not in _of_shared:
        _of_shared[digest] = NOTHING  # It may hold itself.
        _of_shared[digest] = mentions_in(obj)
    return _of_shared[digest]


def _parts(item: Any, found: Mentions) -> Iterable[Any]:
    cls = type(item)
    if issubclass(cls, pathlib.PurePath):
        (found.paths if issubclass(cls, pathlib.Path) else found.texts).add(str(item))
    elif issubclass(cls, str):
        found.texts.add(str.__str__(item))
    elif cls is types.FunctionType:
        return [item.__closure__, item.__defaults__]
    elif cls is residents.PerWorker:
        return [item._farcall_recipe]
    elif cls.__module__ == "numpy" and cls.__name__ == "ndarray":
        return item.ravel().tolist() if item.dtype.kind in "OU" else ()
    elif not is_opaque(cls):
        return gc.get_referents(item)
    return ()


def is_opaque(cls: type) -> bool:
    """Through these, all of the process could be reached."""
    kinds = type, types.ModuleType, types.FrameType, types.CodeType, types.BuiltinFunctionType, types.GeneratorType
    return issubclass(cls, kinds) or cls.__module__ in ("logging", "threading")


def _cells(request: Request) -> Iterator[Cell]:
    """The packed ones that the arguments are made from."""
    parts: list[Any] = [part for _, column in request.columns for part in column]
    cells = []
    for call in request.calls:
        cells += [call.function.bound, call.function.cell if call.function.single_use else None]
        cells += [cell for _, cell in call.groups]
        parts += call.sources
    for part in parts:
        if isinstance(part, Cells | Slices):
            cells += () if part.plain else part.cells
        elif not isinstance(part, Earlier):
            cells.append(part.cell)
            parts += getattr(part, "sources", ())
    return (cell for cell in cells if type(cell) in (bytes, tuple))
