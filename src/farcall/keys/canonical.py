"""Writes an object graph in a form that depends only on its content and on what is shared within it.

The hash of that form is the object's fingerprint, so every tag and every order in this file is part of the journal's
format. `anatomy.py` says which parts each kind of object has.
"""

import enum
import itertools
import marshal
import pickle
import types
import typing
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from ..former_names import NAME_IN_KEYS
from ..packing.context import Incidental
from ..packing.inspection import nature
from ..packing.inspection.imports import computes_an_import
from ..packing.residents import Shared
from . import anatomy, bytecode
from .dialect import Dialect, is_outdated
from .errors import Unstable
from .package_uses import PackageParts

# Types that version 2 of marshal writes exactly, and with no regard to interning or identity.
FLAT = frozenset({type(None), bool, int, float, complex, str})
_STANDARD_METACLASSES = frozenset({"builtins", "abc", "enum", "typing"})
_SORT_KEY_STEPS = 2000
_SORT_KEY_NESTING = 4


class Walked(NamedTuple):
    """The summary of a function or class, which is walked by itself so that the result can be kept.

    It lists the mutable objects within, because a walk that uses the summary must notice those that it also meets
    elsewhere.
    """

    digest: bytes
    mutables: list[Any]
    ids: list[int]
    left_out: list[Any]


class Digests(Protocol):
    """What a walk asks of its surroundings: the digests that are costly, and so are kept from one walk to the next."""

    dialect: Dialect
    leave_out: tuple[type, ...]
    hash: Callable[[Any], bytes]

    def module_digest(self, name: str) -> bytes: ...
    def changes_digest(self, obj: object) -> bytes: ...
    def buffer_digest(self, buffer: pickle.PickleBuffer) -> bytes: ...
    def summary(self, definition: Any) -> Walked: ...
    def shared_digest(self, handle: Shared) -> bytes: ...
    def met_class(self, cls: type) -> None: ...


class _TupleEnd(NamedTuple):
    """A mark on the stack that says that all the items of a tuple or frozenset have been written."""

    value: Any
    start: int
    numbered: int


class Walk:
    """One pass over an object graph, which writes a token for each thing that it meets.

    It visits depth first, without recursion. A mutable object that is met again is written as its number, so `[a, a]`
    differs from `[a, copy(a)]`. With `summarise`, each function or class that travels by value is written as its kept
    summary.
    """

    def __init__(self, around: Digests, *, summarise: bool) -> None:
        self.around, self.summarise = around, summarise
        self.dialect, self.project = around.dialect, around.dialect.project
        self.out: list[bytes] = []
        self.stack: list[Any] = []
        self.numbers: dict[int, int] = {}
        self.mutables: list[Any] = []  # Also keeps temporary objects alive, so that no id is used twice.
        self.left_out: list[Any] = []
        self.constants: dict[int, tuple[Any, bytes]] = {}
        self.is_in_pickle_order = True

    def run(self, root: Any) -> bytes:
        stack = self.stack
        stack.append(root)
        while stack:
            self.visit(stack.pop())
        return self.around.hash(b"".join(self.out))

    def write(self, *fields: Any) -> None:
        """Add a token.

        Every token is a marshalled value, and so delimits itself. Only tags are written as lists.
        """
        self.out.append(marshal.dumps(list(fields), 2))

    def open(self, tag: str, parts: Any) -> None:
        """Write the tag of something that has parts, and visit those next."""
        self.out.append(marshal.dumps([tag, len(parts)], 2))
        self.stack += reversed(parts)

    def is_new(self, obj: Any) -> bool:
        """Number a mutable object and return True; or, if it has a number already, write that and return False."""
        number = self.numbers.setdefault(id(obj), len(self.mutables))
        if number < len(self.mutables):
            self.write("again", number)
            return False
        self.mutables.append(obj)
        return True

    def visit(self, obj: Any) -> None:
        cls = type(obj)
        if cls is str and (below := self.project.below(obj)) is not None:
            self.write("in the project", below)
        elif cls in FLAT:
            self.out.append(marshal.dumps(obj, 2))
        elif id(obj) in self.constants:
            self.out.append(self.constants[id(obj)][1])
        elif cls is tuple or cls is frozenset:
            self._frozen(obj)
        elif cls is _TupleEnd:
            self._close(obj)
        elif cls is bytes:
            self.write("bytes", self.around.hash(obj))
        elif cls is PackageParts:
            self.write("package", *[(name, self.around.module_digest(name)) for name in obj.names])
        elif cls is Incidental:
            self.write("incidental")
        elif cls is types.CodeType:
            self.write("code", bytecode.code_digest(obj))
        elif cls is pickle.PickleBuffer:
            self.write("buffer", obj.raw().readonly, self.around.buffer_digest(obj))
        elif cls is list or cls is dict or cls is set:
            if self.is_new(obj):
                self._container(obj)
        elif issubclass(cls, self.around.leave_out):
            if self.is_new(obj):
                self.left_out.append(obj)
                self.write("left out")
        elif nature.is_immutable(cls):
            self._immutable(obj)
        elif (other := self.dialect.stand_in(obj)) is not obj or (other := _reloaded(obj)) is not obj:
            self.stack.append(other)
        elif (cls is type or cls is types.FunctionType) and not nature.travels_by_value(obj):
            self._name(nature.module_of(obj, obj.__qualname__), obj.__qualname__)
            self.constants[id(obj)] = obj, self.out[-1]
        elif self.is_new(obj):
            self.is_in_pickle_order = False
            self._object(obj)

    def _frozen(self, obj: Any) -> None:
        is_short = type(obj) is tuple and len(obj) < 16 and FLAT.issuperset(map(type, obj))
        if not (is_short and self._write_flat(obj)):
            self.stack.append(_TupleEnd(obj, len(self.out), len(self.mutables)))
            self._container(obj)

    def _close(self, end: _TupleEnd) -> None:
        """Replace the tokens of a tuple by their hash.

        A tuple's identity must not count, yet one that is held many times must not be walked as often.
        """
        token = marshal.dumps(["frozen", self.around.hash(b"".join(self.out[end.start :]))], 2)
        self.out[end.start :] = [token]
        if len(self.mutables) == end.numbered:
            self.constants[id(end.value)] = end.value, token

    def _container(self, obj: Any) -> None:
        tag = type(obj).__name__
        is_flat = FLAT.issuperset(map(type, obj))
        if isinstance(obj, set | frozenset):
            if not (is_flat and self._write_flat([tag, sorted([marshal.dumps(member, 2) for member in obj])])):
                self.open(tag, self.in_order(obj))
            return
        is_flat = is_flat and (tag != "dict" or FLAT.issuperset(map(type, obj.values())))
        if not (is_flat and self._write_flat(["flat", obj])):
            self.open(tag, [part for pair in obj.items() for part in pair] if tag == "dict" else obj)

    def _write_flat(self, values: Any) -> bool:
        """Write simple values as one token.

        Return False if one may be a path in the project, and needs its own visit.
        """
        token = marshal.dumps(values, 2)
        if self.project.may_be_in(token):
            return False
        self.out.append(token)
        return True

    def in_order(self, members: Iterable[Any], nesting: int = 0) -> list[Any]:
        """Return the members of a set in an order that is the same in every process, or raise `Unstable`."""
        keyed: dict[bytes, list[Any]] = {}
        for member in members:
            glance = _Glance(self.around, nesting)
            equals = keyed.setdefault(glance.run(member), [])
            if glance.left_out:
                raise Unstable("a set holds a future or a handle, and sets have no fixed order")
            if equals and glance.is_partial and not nesting:
                raise Unstable(f"a set holds {type(member).__name__} objects that cannot be put in order")
            equals.append(member)
        return [member for key in sorted(keyed) for member in keyed[key]]

    def _immutable(self, obj: Any) -> None:
        alone = Walk(self.around, summarise=self.summarise)
        alone._object(obj)
        token = marshal.dumps(["immutable", alone.run(None)], 2)
        self.constants[id(obj)] = obj, token
        self.out.append(token)

    def _object(self, obj: Any) -> None:
        cls = type(obj)
        is_class = issubclass(cls, type)
        if cls is types.FunctionType or (is_class and nature.library_of(cls) in _STANDARD_METACLASSES):
            self._definition(obj)
        elif is_class:
            recipe = anatomy.by_rule(obj)
            if recipe is NotImplemented:
                self._definition(obj)
            else:
                self._recipe(obj, recipe)
        elif cls is types.ModuleType:
            if nature.travels_by_value(obj):
                self.open("module", anatomy.of_module(obj))
            else:
                self.write("module", obj.__name__, self.around.module_digest(obj.__name__))
                # Within a definition, the summary counts only those of the module's globals that the code uses.
                if self.summarise and (changes := self.around.changes_digest(obj)):
                    self.write("changes", changes)
        elif cls is types.CellType:
            self.open("cell", anatomy.of_cell(obj))
        elif cls is bytearray:
            self.write("bytearray", self.around.hash(obj))
        elif cls is typing.TypeVar:
            self.open("type variable", anatomy.of_type_variable(obj))
        elif issubclass(cls, enum.Enum):
            self.open("member", anatomy.of_enum_member(obj))
        elif cls is Shared:
            self.write("share", self.around.shared_digest(obj))
        else:
            self._recipe(obj, self.dialect.recipe(obj))

    def _recipe(self, obj: Any, recipe: Any) -> None:
        if isinstance(recipe, str):
            self._name(nature.module_of(obj, recipe), recipe)
        else:
            self.open("recipe", anatomy.of_recipe(obj, recipe))

    def _name(self, module: str, name: str) -> None:
        digest = self.around.module_digest(f"{module}:{name.partition('.')[0]}")
        self.write("name", NAME_IN_KEYS.get(module, module), name, digest)

    def _definition(self, obj: Any) -> None:
        if isinstance(obj, type) and self.dialect.counts_outdated_classes and is_outdated(obj):
            self.write("outdated")
        if not nature.travels_by_value(obj):
            self._name(nature.module_of(obj, obj.__qualname__), obj.__qualname__)
        elif self.summarise:
            self._summary(obj)
        else:
            self.by_value(obj)

    def by_value(self, obj: Any) -> None:
        if isinstance(obj, type):
            self.around.met_class(obj)
            self.open("class", self.dialect.class_parts(obj))
            return
        if self.dialect.counts_code and computes_an_import(obj.__code__):
            raise Unstable(f"{obj.__qualname__} imports a module by a name that it computes")
        for name in sorted(self.dialect.imports_of(obj)):
            if digest := self.around.module_digest(name):
                self.write("import", digest)
        self.open("function", self.dialect.function_parts(obj))

    def _summary(self, obj: Any) -> None:
        summary = self.around.summary(obj)
        self.write("summary", summary.digest)
        if self.numbers.keys().isdisjoint(summary.ids):
            self.numbers.update(zip(summary.ids, itertools.count(len(self.mutables))))
            self.mutables += summary.mutables
            self.left_out += summary.left_out
            return
        left_out = set(map(id, summary.left_out))
        for position, part in enumerate(summary.mutables):
            if id(part) in self.numbers:
                self.write("shared", position, self.numbers[id(part)])
            elif self.is_new(part) and id(part) in left_out:
                self.left_out.append(part)


class _Glance(Walk):
    """A bounded look at one member of a set, enough to sort it among the others."""

    def __init__(self, around: Digests, nesting: int) -> None:
        super().__init__(around, summarise=False)
        self.nesting, self.steps, self.is_partial = nesting, 0, False

    def visit(self, obj: Any) -> None:
        self.steps += 1
        if self.steps > _SORT_KEY_STEPS:
            self.is_partial = True
            self.stack.clear()
        else:
            super().visit(obj)

    def in_order(self, members: Iterable[Any], nesting: int = 0) -> list[Any]:
        """Sort the members of a set within the member.

        Only constants are followed into a further set, as objects may lead back round.
        """
        members = list(members)
        if self.nesting < _SORT_KEY_NESTING and all(map(_is_constant, members)):
            return super().in_order(members, self.nesting + 1)
        self.is_partial = True
        return [None] * len(members)

    def by_value(self, obj: Any) -> None:
        code = getattr(obj, "__code__", None)
        if not self.dialect.counts_code:
            self.open(obj.__qualname__, [obj.__closure__] if code else [])
            return
        self.open(obj.__qualname__, [code, obj.__defaults__, obj.__closure__] if code else [])


def _reloaded(obj: Any) -> Any:
    """Return the function that has taken the name of this one, if IPython's autoreload has made the two alike."""
    if type(obj) is not types.FunctionType or obj.__closure__:
        return obj
    new = obj.__globals__.get(obj.__qualname__)
    fields = "__code__", "__globals__", "__dict__", "__defaults__", "__kwdefaults__"
    return new if type(new) is type(obj) and all(getattr(new, name) is getattr(obj, name) for name in fields) else obj


def _is_constant(obj: Any) -> bool:
    if type(obj) in (tuple, frozenset):
        return all(map(_is_constant, obj))
    return issubclass(type(obj), enum.Enum | type) or nature.is_immutable(type(obj))
