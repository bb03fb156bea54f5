"""Works out which paths a call names in its arguments, and which function it is a call of."""

import functools
import os
import types
from collections.abc import Hashable, Iterable
from typing import Any

from ....system.file_states import folders_above
from .mentions import Mentions, mentions_in, spelled_by

_MOST_LINKS = 40


class Naming:
    """Gives a number to each function of a process. A call that is given functions counts as a call of those too."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        # By number and folders: the paths that the code itself spells out.
        self._spelled: dict[tuple[int, tuple[str, ...]], set[str]] = {}
        self._outside: dict[tuple[int, tuple[str, ...]], set[str]] = {}
        # The links that tasks have followed, with their targets. Asking the system would take a call for each text.
        self.links: dict[str, str] = {}

    def without_links(self, path: str) -> str:
        for _ in range(_MOST_LINKS if self.links else 0):
            link = next((place for place in reversed([path, *folders_above(path)]) if place in self.links), "")
            if not link:
                break
            path = os.path.normpath(os.path.join(os.path.dirname(link), self.links[link]) + path[len(link) :])
        return path

    def number(self, function: Any, given: Iterable[types.FunctionType]) -> int:
        key = identity_of(function), frozenset(other.__code__ for other in given)
        return self._numbers.setdefault(key, len(self._numbers) + 1)

    def spelled(self, call: "NamedCall") -> set[str]:
        """Return the paths in the call's code. Every call of the function may use those."""
        key = call.number, call.places
        if key not in self._spelled:
            texts = spelled_by([*mentions_in(call.function).functions, *call.mentions.functions])
            self._spelled[key] = {
                self.without_links(path) for place in call.places for path in paths_from(place, texts)
            }
        return self._spelled[key]

    def spelled_outside(self, call: "NamedCall") -> set[str]:
        """Return those of the paths in the call's code that lead to something outside the project's folder."""
        key = call.number, call.places
        if key not in self._outside:
            within = tuple(os.path.join(place, "") for place in call.places)
            outside = (path for path in self.spelled(call) if not path.startswith(within))
            # A folder at the top, such as /tmp, holds much besides one task's input.
            self._outside[key] = {path for path in outside if path.count(os.sep) > 1 and os.path.lexists(path)}
        return self._outside[key]


class NamedCall:
    """A call whose arguments are looked through only if that is needed. `places` start with the working folder."""

    def __init__(self, naming: Naming, places: tuple[str, ...], function: Any, arguments: object) -> None:
        self._naming, self.places, self.function, self._arguments = naming, places, function, arguments

    @functools.cached_property
    def mentions(self) -> Mentions:
        return mentions_in(self._arguments)

    @functools.cached_property
    def number(self) -> int:
        return self._naming.number(self.function, self.mentions.functions)

    @functools.cached_property
    def paths(self) -> set[str]:
        """These are spelled without links, as facts are."""
        paths = paths_from(self.places[0], self.mentions.paths | self.mentions.texts)
        return {self._naming.without_links(path) for path in paths}

    def alone_names(self, path: str) -> bool:
        """Return whether the arguments name the path, or a folder above it, and the function's code does not."""
        if not self.paths or (path not in self.paths and self.paths.isdisjoint(folders_above(path))):
            return False
        return path not in self._naming.spelled(self)


def identity_of(function: Any) -> Hashable:
    """Return what a function has in common with the copies that other batches bring."""
    while isinstance(function, functools.partial):
        function = function.func
    if type(function) in (types.FunctionType, types.MethodType) and hasattr(function, "__code__"):
        return function.__code__  # type: ignore[no-any-return]
    return function.__qualname__ if type(function) in (type, types.BuiltinFunctionType) else type(function).__qualname__


def paths_from(folder: str, texts: Iterable[str]) -> set[str]:
    return {os.path.normpath(os.path.join(folder, text)) for text in texts}
