"""Names the parts of a call in the user's words, so that a later run can say why a task runs again.

A key says only that something differs. An *outline* is a tree of the call's parts, such as "the global SCALE", each
with a short digest. The journal stores it, and comparing two outlines finds the part that changed. Outlines only
explain: they never decide whether a result is reused, so they may be cut short.
"""

import collections
import functools
import inspect
import json
import operator
import sys
import time
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import xxhash

from ..packing.binding import unbind
from ..packing.inspection import nature
from ..packing.residents import PerWorker, ResidentMethod, Shared
from ..packing.state import attributes_of
from . import anatomy, forms, package_uses
from .code import CodeDigests, NamedDigest

NamedParts = Iterable[tuple[str, Any]]
# By what the user would call it, each part of a call: a short digest, and the parts within it.
Outline = dict[str, tuple[str, list[str]]]

ROOT = ""
# Stands for the name of a row's column.
ROW = "\0"
# In the outline of an array's function. Its parts are the names of the columns, in order, and have no entries.
COLUMNS = "columns"
_MOST_PARTS, _MOST_BRANCHES, _LONGEST_KEY = 600, 200, 40
_MOST_OF_A_KIND, _MOST_IN_A_RUN = 200, 5000
# Of CPU time: for all the outlines of one name, and for going into the parts of one.
_SECONDS_FOR_A_NAME, _SECONDS_FOR_ONE = 0.25, 0.5
_DIGEST_BYTES = 4


class Outliner:
    """Makes and keeps a run's outlines, each under a tag: the key, or the part of a key, that it explains.

    `changes_of` gives the script's changes to modules that something can reach. None of the three functions that it is
    given may raise. Any thread may use it.
    """

    def __init__(
        self,
        fingerprint: Callable[[Any], bytes],
        files_of: Callable[[str], list[NamedDigest]],
        changes_of: Callable[[object], list[NamedDigest]],
    ) -> None:
        self._fingerprint, self._files_of, self._changes_of = fingerprint, files_of, changes_of
        self._known: dict[object, Outline] = {}
        self.unsaved: collections.deque[tuple[object, str]] = collections.deque()
        self._made: collections.Counter[tuple[str, object]] = collections.Counter()
        self._seconds: dict[str, float] = collections.defaultdict(float)

    def has_room(self, name: str, kind: object) -> bool:
        """Return whether to make another outline. Only the first calls of each name get one, so they cost little."""
        made = self._made.get((name, kind), 0)
        if made >= _MOST_OF_A_KIND or len(self._known) >= _MOST_IN_A_RUN:
            return False
        return not made or self._seconds[name] < _SECONDS_FOR_A_NAME

    def known(self, tag: object) -> Outline | None:
        return self._known.get(tag)

    def merge(self, tag: object, name: str, *tags: object) -> None:
        """Keep under `tag` the parts of those of `tags` that have outlines."""
        outlines = [outline for outline in map(self._known.get, tags) if outline]
        if outlines and len(self._known) < _MOST_IN_A_RUN:
            merged = {label: entry for outline in reversed(outlines) for label, entry in outline.items()}
            self._keep(tag, name, merged | {ROOT: ("", [label for outline in outlines for label in outline[ROOT][1]])})

    def take_unsaved(self) -> list[tuple[str, int, str]]:
        """Return the new outlines as JSON, each after its name and its tag's number. Only one thread may call this."""
        names = dict(self.unsaved.popleft() for _ in range(len(self.unsaved)))
        return [(name, number_of(tag), json.dumps(self._known[tag])) for tag, name in names.items()]

    def _keep(self, tag: object, name: str, outline: Outline) -> None:
        self._known[tag] = outline
        self.unsaved.append((tag, name))

    def add(self, tag: object, name: str, kind: object, roots: NamedParts, columns: Sequence[str] = ()) -> None:
        """Make the outline of `roots`, breadth first, until it is too large or has taken too long."""
        self._made[name, kind] += 1
        if tag in self._known:
            return
        started, queue = time.thread_time(), list(roots)
        outline: Outline = {ROOT: ("", [label for label, _ in queue])}
        if columns:
            outline[COLUMNS] = "", list(columns)
        outline |= {label: (self._digest(obj), []) for label, obj in queue}
        for label, obj in queue:
            if len(outline) > _MOST_PARTS or time.thread_time() - started > _SECONDS_FOR_ONE:
                break
            parts = list(self._parts(label, obj))
            if len(parts) <= _MOST_BRANCHES:
                outline[label][1].extend(label for label, _ in parts)
                for part in parts:
                    if part[0] not in outline:
                        outline[part[0]] = self._digest(part[1]), []
                        queue.append(part)
        self._seconds[name] += time.thread_time() - started
        self._keep(tag, name, outline)

    def _digest(self, obj: Any) -> str:
        return (obj.digest if type(obj) is NamedDigest else self._fingerprint(obj))[:_DIGEST_BYTES].hex()

    def _parts(self, label: str, obj: Any) -> NamedParts:
        cls = type(obj)
        if cls in nature.ATOMS:
            return ()
        if cls is NamedDigest:
            return _named(obj.parts)
        if cls is package_uses.PackageParts:
            return [part for name in obj.names for part in _named(self._files_of(name))]
        if cls is types.ModuleType:
            return _named(self._files_of(obj.__name__))
        if cls is types.FunctionType or issubclass(cls, type):
            if not nature.travels_by_value(obj):
                name = f"{obj.__module__}:{obj.__qualname__.partition('.')[0]}"
                # A library's has no files. Without any part, a setting that it gains would not be named.
                return *_named(self._files_of(name)), (f"the module {obj.__module__}", obj.__module__)
            parts = self._of_function(obj) if cls is types.FunctionType else _of_class(obj)
            return *parts, *_named(self._changes_of(obj))
        if forms.is_a(cls, "BatchedCalls") and len(obj):
            from .forms.joblib import calls_in

            fn, args, keywords = calls_in(obj)[0]
            return *of_callable(fn), *of_arguments(fn, args, keywords)
        return _of_binder(label, obj) or _of_container(label, obj) or _of_instance(label, obj)

    def _of_function(self, function: types.FunctionType) -> NamedParts:
        code, name, space = function.__code__, function.__qualname__.rpartition("<locals>.")[2], function.__globals__
        yield f"the function {name}", NamedDigest("", self._fingerprint((code, function.__doc__)))
        positional = zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
        for parameter, value in (*positional, *(function.__kwdefaults__ or {}).items()):
            yield f"{name}'s default {parameter}", value
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            yield f"{name}'s variable {variable}", anatomy.of_cell(cell)[0]
        for each in nature.global_names(code):
            if each in space:
                yield f"the global {each}", package_uses.used_part(function, each, space[each])
        for module in sorted(package_uses.imports_of(function)):
            yield from _named(self._files_of(module))


def number_of(tag: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(tag).encode()) >> 1


def of_callable(fn: Any) -> NamedParts:
    code, args, keywords, _ = unbind(fn)
    if code is operator.call and args:
        return ("the callable", args[0]), *of_arguments(None, args[1:], keywords)
    return ("its function", code), *of_arguments(code, args, keywords)


def of_arguments(fn: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Return each argument with its label, by its parameter's name if possible. The positional ones come first."""
    function, bound, _, owner = unbind(fn)
    if function is operator.call and bound:
        function = inspect.getattr_static(owner, "__call__", None)
    function = attributes_of(function).get("__wrapped__", function)
    code = function.__code__ if type(function) is types.FunctionType else None
    names = code.co_varnames[len(bound) : code.co_argcount] if code else ()
    labels = [f"the argument {names[at]}" if at < len(names) else f"argument {at + 1}" for at in range(len(args))]
    return [*zip(labels, args, strict=True), *((f"the keyword {name}", value) for name, value in keywords.items())]


def of_environment(
    initializer: object, initargs: tuple[Any, ...], variables: Mapping[str, bytes], common: Mapping[str, bytes]
) -> NamedParts:
    """Yield the parts of what an executor sets up for all its tasks.

    `variables` and `common` hold fingerprints. So little of each is kept that no value could be confirmed by it.
    """
    if initializer:
        yield from (("the initializer", initializer), ("initargs", initargs))
    yield from _named(NamedDigest(f"the variable {name} of env=", digest[:2]) for name, digest in variables.items())
    yield from _named(NamedDigest(label, digest[:2]) for label, digest in common.items())


def of_surroundings(code: CodeDigests) -> NamedParts:
    return ("the version of Python", sys.version_info[:2]), *_named(code.listed_files())


def _named(digests: Iterable[NamedDigest]) -> NamedParts:
    return [(named.name, named) for named in digests]


def _of_class(cls: type) -> NamedParts:
    own = {name: value for name, value in vars(cls).items() if not name.startswith(("__", "_abc")) or callable(value)}
    bases = [(f"the class {base.__name__}", base) for base in cls.__bases__]
    return *((f"the attribute {cls.__name__}.{name}", value) for name, value in own.items()), *bases


def _of_binder(label: str, obj: Any) -> NamedParts:
    cls = type(obj)
    if cls is Shared:
        return _of_container(label, obj._farcall_object) or list(_of_instance(label, obj._farcall_object))
    if cls is PerWorker:
        factory, args, keywords, _ = obj._farcall_recipe
        return _of_binder(label, functools.partial(factory, *args, **keywords))
    if cls is ResidentMethod:
        return [(f"{label}.__self__", obj._farcall_handle)]
    if cls is types.MethodType:
        return (f"the method {getattr(obj, '__qualname__', '')}", obj.__func__), (f"{label}.__self__", obj.__self__)
    if cls is functools.partial:
        bound = [(f"{label}.args[{at}]", value) for at, value in enumerate(obj.args)]
        bound += [(f"{label}.keywords[{name!r}]", value) for name, value in obj.keywords.items()]
        return (f"{label}.func", obj.func), *bound
    inner = {classmethod: "__func__", staticmethod: "__func__", property: "fget"}.get(cls)
    return [(f"{label}.{inner}", getattr(obj, inner))] if inner else ()


def _of_container(label: str, obj: Any) -> NamedParts:
    cls = type(obj)
    base = next((base for base in (dict, list, tuple) if issubclass(cls, base)), None)
    if base is None or base.__len__(obj) > _MOST_BRANCHES:
        return ()
    if nature.is_named_tuple(cls):
        return [(f"{label}.{name}", value) for name, value in zip(obj._fields, obj, strict=True)]
    items = dict.items(obj) if base is dict else enumerate(base.__iter__(obj))
    return [(f"{label}[{repr(key)[:_LONGEST_KEY]}]", value) for key, value in items if type(key) in nature.ATOMS]


def _of_instance(label: str, obj: Any) -> Iterator[tuple[str, Any]]:
    is_users = nature.travels_by_value(type(obj))
    for name, value in attributes_of(obj).items():
        if type(name) is str and (name == "__wrapped__" or not name.startswith("__" if is_users else "_")):
            yield f"{label}.{name}", value
    yield f"the class {type(obj).__name__}", type(obj)
