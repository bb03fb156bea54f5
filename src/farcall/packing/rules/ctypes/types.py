"""Sends ctypes classes.

One that cannot be imported travels as a description, because layouts must be built in order.
"""

import ctypes
import pkgutil
import sys
import types
import weakref
from typing import Any, NamedTuple

from ....errors import UnpackError
from ...native import naming, tokens
from ...native.standins import this_worker

FunctionPointer: Any = ctypes._CFuncPtr  # type: ignore[attr-defined]
_RECORDS = (ctypes.Structure, ctypes.Union)
METACLASSES = tuple(
    type(cls)
    for cls in (
        *_RECORDS,
        ctypes.BigEndianStructure,
        ctypes.LittleEndianStructure,
        ctypes.BigEndianUnion,
        ctypes.LittleEndianUnion,
        ctypes.Array,
        ctypes._Pointer,
        ctypes.c_int,
        FunctionPointer,
    )
)

# Read when the class is created.
_SETTINGS = (
    *("__module__", "__qualname__", "__slots__", "_align_", "_anonymous_", "_check_retval_", "_flags_"),
    *("_layout_", "_length_", "_pack_", "_swappedbytes_"),
)
_DESCRIBED = ("_type_", "_restype_", "_argtypes_", "_fields_")
_GENERATED = (
    "__ctype_be__",
    "__ctype_le__",
    "__dict__",
    "__weakref__",
    "__slotnames__",
    "__firstlineno__",
    "__pointer_type__",
)

_copies: weakref.WeakSet[type] = weakref.WeakSet()

# ("is", object), ("array", item, length), ("pointer", target), ("prototype", flags, result, arguments),
# ("swapped", attribute, class) or ("class", position in the table of definitions).
Description = tuple[Any, ...]


class Definition(NamedTuple):
    """What it takes to make one ctypes class again.

    Stored payloads hold these, so the name and the fields must stay.
    """

    token: Any
    metaclass: type | None  # None for those of ctypes, which have no importable name.
    name: str
    bases: list[Description]
    settings: dict[str, Any]
    described: dict[str, Any]
    size: int | None


def reduce_class(cls: type) -> Any:
    if sys.platform == "win32" and cls in (ctypes.c_long, ctypes.c_ulong):
        # They are also its `c_int` and `c_uint`, and their own names mean 64 bits elsewhere.
        return pkgutil.resolve_name, ("ctypes:c_int32" if cls is ctypes.c_long else "ctypes:c_uint32",)
    if naming.has_name(cls, cls.__module__, cls.__qualname__):
        return NotImplemented
    describer = _Describer()
    description = describer.describe(cls)
    if not describer.positions:
        return rebuild_class, (description, [])
    attributes = [_attributes(each) for each in describer.positions]
    built = (description, describer.table)
    return rebuild_class, built, (built, attributes), None, None, furnish


def _attributes(cls: type) -> dict[str, Any]:
    generated = (types.GetSetDescriptorType, types.MemberDescriptorType)
    return {
        name: value
        for name, value in vars(cls).items()
        if name not in (*_SETTINGS, *_DESCRIBED, *_GENERATED)
        and not isinstance(value, generated)
        and type(value).__name__ != "CField"
    }


def prototype(flags: int, result: Any, arguments: Any) -> Any:
    if flags & ctypes._FUNCFLAG_PYTHONAPI:  # type: ignore[attr-defined]
        return ctypes.PYFUNCTYPE(result, *arguments)
    return ctypes.CFUNCTYPE(
        result,
        *arguments,
        use_errno=bool(flags & ctypes._FUNCFLAG_USE_ERRNO),  # type: ignore[attr-defined]
        use_last_error=bool(flags & ctypes._FUNCFLAG_USE_LASTERROR),  # type: ignore[attr-defined]
    )


class _Describer:
    """Describes a class, and collects in a table the definitions of all the classes that it refers to."""

    def __init__(self) -> None:
        self.positions: dict[type, int] = {}
        self.table: list[Definition | None] = []

    def describe(self, cls: Any) -> Description:
        if not isinstance(cls, METACLASSES) or naming.has_name(cls, cls.__module__, cls.__qualname__):
            return "is", cls
        return self._describe_derived(cls) or ("class", self._define(cls))

    def _describe_derived(self, cls: Any) -> Description | None:
        """The classes that ctypes derives from others, and keeps one of each."""
        own = vars(cls)
        if cls.__bases__ == (ctypes.Array,) and cls is cls._type_ * cls._length_:
            return "array", self.describe(cls._type_), cls._length_
        if cls.__bases__ == (ctypes._Pointer,) and "_type_" in own and cls is ctypes.POINTER(cls._type_):
            return "pointer", self.describe(cls._type_)
        if cls.__bases__ == (FunctionPointer,) and cls.__name__ == "CFunctionType":
            arguments = [self.describe(each) for each in cls._argtypes_]
            return "prototype", cls._flags_, self.describe(cls._restype_), arguments
        for attribute, other in ("__ctype_be__", "__ctype_le__"), ("__ctype_le__", "__ctype_be__"):
            if own.get(attribute) is cls and cls.__name__ == own[other].__name__ + attribute[7:10]:
                return "swapped", attribute, self.describe(own[other])
        return None

    def _define(self, cls: Any) -> int:
        if cls in self.positions:
            return self.positions[cls]
        position = self.positions[cls] = len(self.table)
        self.table.append(None)
        own = {**vars(cls), "__qualname__": cls.__qualname__}
        described: dict[str, Any] = {key: self.describe(own[key]) for key in ("_type_", "_restype_") if key in own}
        if "_argtypes_" in own:
            described["_argtypes_"] = [self.describe(each) for each in own["_argtypes_"]]
        if "_fields_" in own:
            described["_fields_"] = [(name, self.describe(kind), *bits) for name, kind, *bits in own["_fields_"]]
        self.table[position] = Definition(
            tokens.token_of(cls),
            None if type(cls) in METACLASSES else type(cls),
            cls.__name__,
            [self.describe(base) for base in cls.__bases__],
            {key: own[key] for key in _SETTINGS if key in own},
            described,
            ctypes.sizeof(cls) if "_fields_" in own else None,
        )
        return position


class _Builder:
    """Makes classes from their descriptions.

    Using a structure by value freezes its layout, so it gets its fields first. A pointer to it can wait, which lets a
    structure point to itself.
    """

    def __init__(self, table: list[Definition]) -> None:
        self.table = table

    def build(self, description: Description, *, complete: bool = True) -> Any:
        match description:
            case "array", item, length:
                return self.build(item) * length
            case "pointer", target:
                return ctypes.POINTER(self.build(target, complete=False))
            case "prototype", flags, result, arguments:
                result, *arguments = (self.build(each, complete=False) for each in (result, *arguments))
                return prototype(flags, result, arguments)
            case "swapped", attribute, native:
                return getattr(self.build(native), attribute)
            case "class", position:
                definition = self.table[position]
                cls = tokens.once(definition.token, lambda: self._declare(definition))
                if complete and definition.size is not None:
                    self._lay_out(cls, definition)
                return cls
        return description[1]

    def _declare(self, definition: Definition) -> type:
        namespace, described = dict(definition.settings), definition.described
        # With no fields yet, ctypes would find nothing to make anonymous.
        namespace.pop("_anonymous_", None)
        bases = tuple(map(self.build, definition.bases))
        if "_type_" in described:
            is_array = any(issubclass(base, ctypes.Array) for base in bases)
            namespace["_type_"] = self.build(described["_type_"], complete=is_array)
        if "_restype_" in described:
            namespace["_restype_"] = self.build(described["_restype_"], complete=False)
        if "_argtypes_" in described:
            namespace["_argtypes_"] = tuple(self.build(each, complete=False) for each in described["_argtypes_"])
        keywords = {"metaclass": definition.metaclass} if definition.metaclass else {}
        cls = types.new_class(definition.name, bases, keywords, lambda body: body.update(namespace))
        _copies.add(cls)
        return cls

    def _lay_out(self, cls: Any, definition: Definition) -> None:
        if "_fields_" not in vars(cls):
            fields = [(name, self.build(kind), *bits) for name, kind, *bits in definition.described["_fields_"]]
            with tokens.lock():
                if "_fields_" not in vars(cls):
                    if "_anonymous_" in definition.settings:
                        cls._anonymous_ = definition.settings["_anonymous_"]
                    cls._fields_ = fields
        if ctypes.sizeof(cls) != definition.size:
            raise UnpackError(
                f"the structure {definition.name} has {ctypes.sizeof(cls)} bytes on {this_worker()}, "
                f"and {definition.size} at the sender"
            )


def rebuild_class(description: Description, table: list[Definition]) -> Any:
    builder = _Builder(table)
    for position in range(len(table)):
        builder.build(("class", position))
    return builder.build(description)


def furnish(_: type, state: Any) -> None:
    """Give the rebuilt classes their methods and other attributes, which may refer to the classes."""
    (_, table), attributes = state
    builder = _Builder(table)
    for position, values in enumerate(attributes):
        cls = builder.build(("class", position))
        if cls in _copies:
            for name, value in values.items():
                setattr(cls, name, value)
