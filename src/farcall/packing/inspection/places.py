"""A quick check that some variables, attributes and containers still hold the very objects that they held.

It runs at every call, so its long loops run in C. This file has all that farcall knows of CPython's layout.
"""

import collections
import ctypes
import functools
import gc
import sys
from collections.abc import Callable, Iterable
from itertools import chain, compress, filterfalse
from operator import is_
from typing import Any

from .nature import ATOMS

# From this many items on, a container gets a check of its own, which is slower to start and far quicker for each item.
LARGE = 64
_ABSENT = object()
_BOUNDARY = (_ABSENT,)
_get = dict.get
# An `OrderedDict` is not among them, since it keeps its order apart.
_VERSIONED = dict, collections.defaultdict, collections.Counter
_PLAIN_CONTAINERS = frozenset({tuple, frozenset, list, set, dict})


class _DictHead(ctypes.Structure):
    """What follows the common header in a dict, up to Python 3.13. Each change gives it a new version (PEP 509)."""

    _fields_ = (("used", ctypes.c_ssize_t), ("version", ctypes.c_char * 8))


_HAS_VERSIONS = sys.version_info < (3, 14)
_VERSION_OFFSET = object.__basicsize__ + _DictHead.version.offset
_Version = ctypes.c_char * 8


class WatchedPlaces:
    """Collects places that can be rebound. `check` then gives the test that none of them has been."""

    def __init__(self) -> None:
        # Objects that are read with gc.get_referents, which gives all their fields in one call.
        self.holders: list[Any] = []
        # Live collections, such as a list or the values of a dict.
        self.views: list[Iterable[Any]] = []
        self.empty: list[Any] = []
        self.attributes: list[tuple[Any, str]] = []
        # Single entries of dicts, such as a module's globals.
        self.entries: list[tuple[dict[Any, Any], Any]] = []
        # Whole dicts that are not an instance's own, since Python changes those without giving them a new version.
        self.dicts: list[dict[Any, Any]] = []
        # Functions whose answers must stay equal.
        self.readers: list[Callable[[], object]] = []
        # The lists, sets and dicts that `add_nested` has found.
        self.nested: list[Any] = []

    def add(self, other: "WatchedPlaces") -> None:
        for name, places in vars(other).items():
            if name != "nested":
                getattr(self, name).extend(places)

    def add_cell(self, cell: object) -> None:
        self.holders += (cell, _BOUNDARY)

    def add_container(self, container: Any) -> None:
        """Watch which items a dict, list, set or deque has, and in which order."""
        if not container:
            self.empty.append(container)
        elif type(container) in _VERSIONED and len(container) >= LARGE:
            self.dicts.append(container)
        elif isinstance(container, dict):
            self.views += (container, dict.values(container), _BOUNDARY)
        else:
            self.views += (container, _BOUNDARY)

    def add_nested(self, container: Any) -> list[Any]:
        """Watch a plain container and all the plain containers within it. Returns the other objects that they hold."""
        if type(container) not in (tuple, frozenset):
            self.add_container(container)
        others: list[Any] = []
        seen, level = {id(container)}, [container]
        while level:
            held = gc.get_referents(*level)
            kinds = set(map(type, held))
            others += _of_types(held, kinds - ATOMS - _PLAIN_CONTAINERS)
            inner = _of_types(held, kinds & _PLAIN_CONTAINERS)
            by_id = dict(zip(map(id, inner), inner, strict=True))
            # In their order, which is mostly that of the memory. Any other is several times slower to read.
            level = list(map(by_id.__getitem__, filterfalse(seen.__contains__, by_id)))
            seen.update(by_id)
            if changeable := _of_types(level, kinds & {list, set, dict}):
                self.readers.append(_Contents(changeable).are_the_same)
                self.nested += changeable
        return list(dict(zip(map(id, others), others, strict=True)).values())

    def check(self) -> Callable[[], bool]:
        """A function that is true while every place holds what it holds now."""
        holders, views, empty = tuple(self.holders), list(self.views), tuple(self.empty)
        readers = list(dict.fromkeys(self.readers))
        if self.dicts:
            readers.append(version_reader(self.dicts))
        entries = [(space, name, _get(space, name, _ABSENT)) for space, name in self.entries]
        attributes = [(owner, name, getattr(owner, name, _ABSENT)) for owner, name in self.attributes]
        before = [*gc.get_referents(*holders), *chain.from_iterable(views)]
        answers = [(reader, reader()) for reader in readers]
        addresses = _addresses(before) if len(before) >= LARGE else None

        def is_unchanged() -> bool:
            for reader, answer in answers:
                if reader() != answer:
                    return False
            if empty and any(empty):
                return False
            for space, name, value in entries:
                if _get(space, name, _ABSENT) is not value:
                    return False
            for owner, name, value in attributes:
                if getattr(owner, name, _ABSENT) is not value:
                    return False
            if not (holders or views):
                return True
            now = gc.get_referents(*holders)
            try:
                for view in views:
                    now += view
            except RuntimeError:  # Another thread is resizing a container.
                return False
            if len(now) != len(before):
                return False
            return _addresses(now) == addresses if addresses else all(map(is_, now, before))

        return is_unchanged

    def wider_check(self) -> Callable[[], bool] | None:
        """A quicker check, which also fails when another entry changes in the dict of a watched one."""
        if not _HAS_VERSIONS:
            return None
        wider = WatchedPlaces()
        wider.add(self)
        wider.dicts = list({id(each): each for each in (*self.dicts, *(pair[0] for pair in self.entries))}.values())
        wider.entries = []
        return wider.check()


def version_reader(mappings: list[dict[Any, Any]]) -> Callable[[], object]:
    """A function whose answer changes when one of these dicts does. None may be an instance's `__dict__`."""
    if not _HAS_VERSIONS:
        return _Contents(mappings).are_the_same
    versions = [_Version.from_address(id(mapping) + _VERSION_OFFSET) for mapping in mappings]
    for version, mapping in zip(versions, mappings, strict=True):
        vars(version)["mapping"] = mapping  # So that the memory which is read stays the dict's.
    return functools.partial(b"".join, versions)


class _Contents:
    """The items of many lists, sets and dicts, which are read in a few calls however many there are."""

    def __init__(self, containers: list[Any]) -> None:
        self._containers = containers
        self._dicts = [container for container in containers if isinstance(container, dict)]
        self._others = tuple(container for container in containers if not isinstance(container, dict))
        self._items, self._sizes = self._read()
        self._addresses = _addresses(self._items)

    def _read(self) -> tuple[list[Any], list[int]]:
        items = gc.get_referents(*self._others)  # It makes no iterator for each, but would skip the keys of a dict.
        items += chain.from_iterable(self._dicts)
        items += chain.from_iterable(map(dict.values, self._dicts))
        return items, list(map(len, self._containers))

    def are_the_same(self) -> object:
        """Return True if nothing has changed, or else an object that is equal to no other answer."""
        try:
            items, sizes = self._read()
        except RuntimeError:  # Another thread is resizing a container.
            return object()
        return (sizes == self._sizes and _addresses(items) == self._addresses) or object()


def _addresses(items: list[Any]) -> bytes:
    """The addresses of the items of a list that no other thread has. They mean something only while those live."""
    first = ctypes.c_void_p.from_address(id(items) + object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t)).value
    return ctypes.string_at(first, len(items) * ctypes.sizeof(ctypes.c_void_p)) if first and items else b""


def _of_types(objects: list[Any], kinds: set[type]) -> list[Any]:
    return list(compress(objects, map(kinds.__contains__, map(type, objects)))) if kinds else []
