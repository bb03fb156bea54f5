"""This module reads a stored result without any of its code, as far as a table shows it.

A pickle names the classes and functions that rebuild its objects. Here none of those is imported or called. Each
object becomes a *sketch*, which only notes its class's name and what it was given, except for a few kinds of plain
value. So a result can be read where its libraries are missing, and a hostile pickle runs nothing.
"""

import datetime
import decimal
import fractions
import io
import itertools
import pathlib
import pickle
import struct
import zoneinfo
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...protocol.cells import Cell
from .spreading import MOST_ITEMS, ObjectView, described_array

# By "module.Class": the names of the fields of a named tuple or a dataclass, whose pickle may have only their values.
FieldNames = Mapping[str, Sequence[str]]

_MOST_LEVELS, _MOST_PARTS = 24, 256
_MOST_VISITS = 20_000
_EPOCH = datetime.datetime(1970, 1, 1)
_NOT_A_TIME = -(1 << 63)
_NUMBERS = {"b1": "?", "f2": "e", "f4": "f", "f8": "d", "i1": "b", "i2": "h", "i4": "i", "i8": "q"}
_NUMBERS |= {"u1": "B", "u2": "H", "u4": "I", "u8": "Q", "M8": "q", "m8": "q", "c8": "ff", "c16": "dd"}
_DTYPES = {"f": "float", "i": "int", "u": "uint", "c": "complex"}
_MICROSECONDS = {b"D": 86400 * 10**6, b"h": 3600 * 10**6, b"m": 60 * 10**6, b"s": 10**6, b"ms": 1000, b"us": 1}


class Sketch:
    """A sketch notes what a pickle does to make one object. A subclass stands for each class or function it names."""

    module = name = ""
    field_names: Sequence[str] = ()
    args: tuple[Any, ...]
    pairs: dict[Any, Any]
    items: list[Any]
    state: Any = None
    # Whether its class was called, and not only its `__new__`, as for a named tuple.
    was_called = False

    def __new__(cls, *args: Any, **_: Any) -> Any:
        sketch = object.__new__(cls)
        sketch.args, sketch.pairs, sketch.items = args, {}, []
        return sketch

    def __init__(self, *args: Any, **_: Any) -> None:
        self.was_called = True

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs[key] = value

    def extend(self, items: Any) -> None:
        self.items.extend(items)

    def append(self, item: Any) -> None:
        self.items.append(item)

    add = append

    def __call__(self, *args: Any, **_: Any) -> Any:
        return type(self)(*args)


def _class(module: str, name: str) -> type[Sketch]:
    return type("Sketch", (Sketch,), {"module": str(module), "name": str(name)})


def _is_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Sketch)


def _make_class(token: str, metaclass: Any, name: str, bases: Any, namespace: dict[str, Any], *_: Any) -> type[Sketch]:
    cls = _class(namespace["__module__"], name)
    cls.field_names = next((base.field_names for base in bases if _is_class(base) and base.field_names), ())
    return cls


def _fill_class(cls: type[Sketch], state: Any) -> None:
    cls.field_names = tuple(state[0].get("_fields") or state[0].get("__dataclass_fields__") or cls.field_names)


def _make(cls: type[Sketch], *args: Any) -> Any:
    """Stand in for the functions that make an empty object, or a subclass of a number, text or tuple."""
    return cls.__new__(cls, *(args[-1] if args and type(args[-1]) is tuple else ()))


def _fill_container(sketch: Sketch, state: Any) -> None:
    if state[0].name.lower().endswith("dict"):
        sketch.pairs = dict(state[1])
    else:
        sketch.items = list(state[1])


def _member(owner: Any, name: str) -> Any:
    """Stand in for `getattr` and `getitem`, by which a pickle names a method or the member of an enum."""
    return _time_zone if name == "_unpickle" else _class(owner.module, name)


def _time_zone(key: str, *_: Any) -> datetime.tzinfo:
    return zoneinfo.ZoneInfo(key)


def _duration(count: int, resolution: int) -> datetime.timedelta:
    return datetime.timedelta(microseconds=count * 10**6 // 1000 ** (resolution - 7))


def _timestamp(count: int, _: Any, zone: Any, resolution: int) -> datetime.datetime:
    moment = _EPOCH + _duration(count, resolution)
    return moment.replace(tzinfo=datetime.UTC).astimezone(zone) if zone else moment


def _numbers(dtype: Sketch, data: Any) -> list[Any]:
    code, order = dtype.args[0], ">" if dtype.state[1] == ">" else "<"
    if code.startswith("U"):
        text, width = bytes(data).decode("utf-32-be" if order == ">" else "utf-32-le"), int(code[1:]) or 1
        return [text[start : start + width].rstrip("\0") for start in range(0, len(text) or 1, width)]
    unpacked = struct.iter_unpack(order + _NUMBERS[code], data)
    if code.startswith("c"):
        return list(itertools.starmap(complex, unpacked))
    if code in ("M8", "m8"):
        return [_time(count, code, dtype.state[8][1][0]) for (count,) in unpacked]
    return [number for (number,) in unpacked]


def _time(count: int, code: str, unit: bytes) -> object:
    if count == _NOT_A_TIME:
        return None
    span = datetime.timedelta(microseconds=count // 1000 if unit == b"ns" else count * _MICROSECONDS[unit])
    if code == "m8":
        return span
    return (_EPOCH + span).date() if unit == b"D" else _EPOCH + span


def _array(data: Any, dtype: Sketch, shape: tuple[int, ...], *_: Any) -> object:
    code = dtype.args[0]
    if len(shape) > 1 or sum(shape) > MOST_ITEMS or not (code in _NUMBERS or code.startswith("U")):
        name = f"{_DTYPES[code[0]]}{8 * int(code[1:])}" if code[0] in _DTYPES else {"b1": "bool"}.get(code, code)
        return described_array(shape, name)
    return _numbers(dtype, data) if shape else _numbers(dtype, data)[0]


def _path(*parts: str) -> pathlib.Path:
    return pathlib.Path(*map(str.__str__, parts))


# What stands in for a name, by its library and its last part. None of these has any effect but to give a value.
_STAND_INS: dict[tuple[str, str], Callable[..., Any]] = {
    ("_operator", "getitem"): lambda owner, key: owner[key] if type(owner) is tuple else _member(owner, key),
    ("builtins", "complex"): complex,
    ("builtins", "range"): lambda *bounds: repr(range(*bounds)),
    ("builtins", "getattr"): _member,
    ("builtins", "object.__new__"): _make,
    ("copyreg", "__newobj__"): lambda cls, *args: _make(cls, args),
    ("copyreg", "_reconstructor"): lambda cls, base, state: _make(cls, () if state is None else (state,)),
    ("datetime", "date"): datetime.date,
    ("datetime", "datetime"): datetime.datetime,
    ("datetime", "time"): datetime.time,
    ("datetime", "timedelta"): datetime.timedelta,
    ("datetime", "timezone"): datetime.timezone,
    ("decimal", "Decimal"): decimal.Decimal,
    ("fractions", "Fraction"): fractions.Fraction,
    ("numpy", "_frombuffer"): _array,
    ("numpy", "scalar"): lambda dtype, data: _numbers(dtype, data)[0],
    ("pandas", "_unpickle_timestamp"): _timestamp,
    ("pandas", "_timedelta_unpickle"): _duration,
    ("pandas", "_nat_unpickle"): lambda _: None,
    ("farcall", "fill_class"): _fill_class,
    ("farcall", "fill_container"): _fill_container,
    ("farcall", "make_class"): _make_class,
    ("farcall", "make_enum"): _make_class,
    ("farcall", "make_exception"): lambda cls, *_: f"<{cls.name}>",
    ("farcall", "make_hashable"): lambda cls, early: _make(cls),
    ("farcall", "make_immutable"): _make,
    ("farcall", "make_value"): _make,
    ("farcall", "set_attributes"): Sketch.__setstate__,
    ("farcall", "set_state"): Sketch.__setstate__,
}
_STAND_INS |= {("pathlib", f"{kind}{system}Path"): _path for kind in ("", "Pure") for system in ("Posix", "Windows")}


class _SketchingUnpickler(pickle.Unpickler):
    """This unpickler asks `find` about every name, and so imports nothing."""

    find: Callable[[str, str], Any]

    def find_class(self, module: str, name: str) -> Any:
        return self.find(module, name)


class Sketcher:
    """A sketcher reads the cells of one run's results. `read` gives the content of a blob."""

    def __init__(self, read: Callable[[str], Any], field_names: FieldNames) -> None:
        self._read, self._field_names = read, field_names
        self._found: dict[tuple[str, str], Any] = {}
        self._definitions: dict[Cell, Any] = {}
        self._externals: Sequence[Any] = ()
        self._visits = 0

    def cells(self, data: bytes) -> list[Cell]:
        """Return the cells of a record."""
        try:
            return list(self._load(data, []))
        except (pickle.UnpicklingError, EOFError) as error:
            raise ValueError(error) from error

    def value(self, cell: Cell) -> object:
        """Return plain values, containers and an `ObjectView` for anything else, for `spread` to take."""
        if type(cell) is not bytes and type(cell) is not tuple:
            return cell
        data, buffers, externals = self._parts(cell)
        try:
            self._externals = [self._definition(definition) for definition in externals]
            self._visits = 0
            return self._finished(self._load(data, buffers), 0)
        except Exception:  # An object may be rebuilt in any way at all.
            return "<a value that needs its code>"

    def _parts(self, cell: Cell) -> tuple[bytes, list[bytes], Sequence[Any]]:
        if type(cell) is bytes:
            return cell, [], ()
        pieces, buffers, externals = cell
        # A buffer that lies apart is large, so its content would not be shown.
        data = b"".join([self._read(piece) if type(piece) is str else piece for piece in pieces])
        return data, [b""] * len(buffers), externals

    def _definition(self, definition: tuple[str, str, bytes]) -> Any:
        module, name, data = definition
        if data not in self._definitions:
            try:
                self._definitions[data] = self._load(data, [])
            except Exception:
                self._definitions[data] = _class(module, name)
        return self._definitions[data]

    def _load(self, data: bytes, buffers: list[bytes]) -> Any:
        unpickler = _SketchingUnpickler(io.BytesIO(data), buffers=buffers)
        unpickler.find = self._find
        return unpickler.load()

    def _find(self, module: str, name: str) -> Any:
        if (module, name) not in self._found:
            self._found[module, name] = self._stand_in(module, name)
        return self._found[module, name]

    def _stand_in(self, module: str, name: str) -> Any:
        cls, library = _class(module, name), module.partition(".")[0]
        cls.field_names = self._field_names.get(f"{module}.{name}", ())
        if (library, name) == ("farcall", "external"):
            return lambda position: self._externals[position]
        if (library, name) == ("pandas", "NA"):
            return None
        if not (function := _STAND_INS.get((library, name))):
            return cls

        # Not the function itself, since a pickle can set the attributes of whatever it is given.
        def stand_in(*args: Any) -> Any:
            try:
                return function(*args)
            except Exception:
                return cls(*args)

        return stand_in

    def _finished(self, value: Any, level: int) -> Any:
        """Replace the sketches in a value, as far as it may be spread."""
        cls = type(value)
        if cls in (float, int, str):
            return value
        self._visits += 1
        if level > _MOST_LEVELS or self._visits > _MOST_VISITS:
            return "<...>"
        if cls is dict and len(value) <= _MOST_PARTS:
            return {key: self._finished(part, level + 1) for key, part in value.items()}
        if cls in (list, tuple) and len(value) <= MOST_ITEMS:
            return cls([self._finished(part, level + 1) for part in value])
        if _is_class(value):
            return value.name
        if not isinstance(value, Sketch):
            return value
        content = _content(value)
        if type(content) is not ObjectView:
            return self._finished(content, level + 1)
        # Of private attributes, only those of OmegaConf's nodes are ever shown.
        shown = {k: v for k, v in content.attributes.items() if k in ("_content", "_val") or str(k)[:1] != "_"}
        return ObjectView(content.module, content.name, self._finished(shown, level + 1))


def _content(sketch: Sketch) -> Any:
    """Return what a sketch stands for: a container, a value that it only wraps, or an object with attributes."""
    args, state, names = sketch.args, sketch.state, sketch.field_names
    if sketch.pairs or sketch.items:
        return sketch.pairs or sketch.items
    if sketch.name == "_reconstruct" and sketch.module.startswith("numpy"):
        return _array(state[4], state[2], state[1])
    if sketch.name == "Counter" and sketch.module == "collections":
        return args[0]
    if names and len(args) == len(names) and not sketch.was_called:
        return dict(zip(names, args, strict=True))
    is_class = sketch.name.rpartition(".")[2][:1].isupper()
    if args and state is None and is_class:
        if len(args) == 1 and type(args[0]) in (int, float, str):  # An enum, or a subclass of such a type.
            return args[0]
        if not sketch.was_called:
            return args[0] if len(args) == 1 and type(args[0]) is tuple else args
    if type(state) is list and len(state) == len(names):  # A frozen dataclass with slots.
        state = dict(zip(names, state, strict=True))
    elif type(state) is tuple and len(state) == 2 and type(state[1]) is dict:  # Its dict and its slots.
        state = {**(state[0] if type(state[0]) is dict else {}), **state[1]}
    elif type(state) is dict and type(state.get("__dict__")) is dict:  # A model of pydantic's.
        state = state["__dict__"]
    name = sketch.name.rpartition(".")[2] if is_class else f"{sketch.module.partition('.')[0]} object"
    return ObjectView(sketch.module, name, state if type(state) is dict else {})
