"""Works out which paths a call names in its arguments, and which function it is a call of.

If each call of a function reads the file that it is given, a later call does not depend on the earlier ones' files,
although one process read them all. That exception is made only for paths that the arguments name and the code does not.
"""

import functools
import os
import re
import types
from collections.abc import Hashable, Iterable
from typing import Any

from ....system.file_states import folders_above
from .mentions import Mentions, mentions_in, spelled_by

_MOST_LINKS, _MANY_FILES = 40, 1000
_IN_QUOTES = re.compile(r"""(?=["']([^"'\n]+)["'])""")


class Naming:
    """Gives a number to each function of a process. A call that is given functions counts as a call of those too."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        # By number and folders: the paths that the code itself spells out.
        self._spelled: dict[tuple[int, tuple[str, ...]], set[str]] = {}
        self._inputs: dict[tuple[int, tuple[str, ...]], set[str]] = {}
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
        """Return the paths in the call's code, and the names within them. Every call of the function may use those."""
        key = call.number, call.places
        if key not in self._spelled:
            texts = _texts_in_code(call)
            paths = {self.without_links(path) for place in call.places for path in paths_from(place, texts)}
            self._spelled[key] = {*call.places, *paths, *(name for text in texts for name in re.split(r"[/\\]", text))}
        return self._spelled[key]

    def spelled_inputs(self, call: "NamedCall") -> set[str]:
        """Return what the call's code names and may read unseen: files, and the folders outside the project's.

        Folders within it mostly take outputs too, and the client compares them between runs.
        """
        key = call.number, call.places
        if key in self._inputs:
            return self._inputs[key]
        texts, within = _texts_in_code(call), tuple(os.path.join(place, "") for place in call.places)
        inputs = set()
        for path in set().union(*(existing_in(place, texts) for place in call.places)):
            # A folder at the top, such as /tmp, holds much besides one task's input.
            is_outside = not os.path.join(path, "").startswith(within) and path.count(os.sep) > 1
            if not path.endswith(".log") and (is_outside or os.path.isfile(path)):
                inputs.add(path)
        # Later calls depend on a long list of files as their process first found it.
        self._inputs[key] = inputs if len(inputs) <= _MANY_FILES else set()
        return inputs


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
        """The paths that its arguments may name. They are spelled without links, as facts are."""
        paths = paths_from(self.places[0], self.mentions.paths | self.mentions.texts)
        return {self._naming.without_links(path) for path in paths}

    def alone_names(self, path: str) -> bool:
        """Return whether the arguments name the path, or a folder above it, and the function's code does not."""
        if not self.paths or (path not in self.paths and self.paths.isdisjoint(folders_above(path))):
            return False
        spelled = self._naming.spelled(self)
        # The code may join names to a folder, as in DATA / "train.csv".
        while path not in spelled:
            path, name = os.path.split(path)
            if not name or name not in spelled:
                return True
        return False


def identity_of(function: Any) -> Hashable:
    """Return what a function has in common with the copies that other batches bring."""
    while isinstance(function, functools.partial):
        function = function.func
    if type(function) in (types.FunctionType, types.MethodType) and hasattr(function, "__code__"):
        return function.__code__  # type: ignore[no-any-return]
    return function.__qualname__ if type(function) in (type, types.BuiltinFunctionType) else type(function).__qualname__


def paths_from(folder: str, texts: Iterable[str]) -> set[str]:
    return {os.path.normpath(os.path.join(folder, text)) for text in texts}


def existing_in(folder: str, texts: Iterable[str]) -> set[str]:
    """Return what the texts name, as a library may read them: from `folder`, after ~, or in quotes, as in SQL.

    A pattern stands for the folder that it starts from.
    """
    names = set()
    for text in texts:
        for name in text, *_IN_QUOTES.findall(text):
            start, star, _ = os.path.expanduser(name).partition("*")
            names.add(os.path.dirname(start) if star else start)
    # A lone ~ is more often part of a formula than a wish for the whole home folder.
    return set(filter(os.path.lexists, paths_from(folder, names - {""}))) - {os.path.expanduser("~")}


def _texts_in_code(call: NamedCall) -> set[str]:
    return spelled_by([*mentions_in(call.function).functions, *call.mentions.functions])
