"""Rules for exceptions, which keep their causes and notes, and for tracebacks, which leave their frames' variables
behind.

pickle rebuilds an exception by calling its class with its `args`, which fails or changes the message for most classes
that have their own constructor. So no constructor is called here.
"""

import contextlib
import functools
import itertools
import threading
import types
from typing import Any

from ...errors import PackError
from .. import context
from ..registry import Rule, foreign_reducer
from ..state import attributes_of, has_default, native_base, padded, set_attributes, set_state

# `obj` is whatever lacked an attribute, which can be anything at all. A group is made with its two fields.
_FIELDS_LEFT_OUT = ("obj", "message", "exceptions", "__suppress_context__", "__weakref__")
_ARGS = vars(BaseException)["args"]
_PLAIN = frozenset({str, int, float, bool, bytes, type(None)})


class _Probing(threading.local):
    """Says whether this thread is only trying out if a linked exception can travel, and so need not
    follow its links.
    """

    active = False


_probing = _Probing()


def rule_for(cls: type) -> Rule:
    return _reduce_exception


def installed_rule_for(cls: type) -> Rule | None:
    has_own_constructor = any(isinstance(getattr(cls, name), types.FunctionType) for name in ("__init__", "__new__"))
    return _reduce_if_constructor_misleads if has_own_constructor and not _has_own_recipe(cls) else None


def _has_own_recipe(cls: type) -> bool:
    owner = next(base for base in cls.__mro__ if "__reduce__" in vars(base))
    return (
        owner.__module__ != "builtins"
        or not has_default(cls, "__reduce_ex__")
        or native_base(cls).__module__ != "builtins"
    )


def _reduce_if_constructor_misleads(error: BaseException) -> Any:
    with contextlib.suppress(Exception):
        if type(error)(*error.__reduce__()[1]).args == error.args:
            return NotImplemented
    return _reduce_exception(error)


def _reduce_exception(error: BaseException) -> Any:
    cls = type(error)
    if reduce := foreign_reducer(cls):
        recipe = reduce(error)
    else:
        recipe = error.__reduce_ex__(5) if _has_own_recipe(cls) else _recipe_without_constructor(error)
    if not isinstance(recipe, tuple) or _probing.active:
        return recipe
    make, args, state, items, pairs, setter = padded(recipe)
    cause = _link(error.__cause__)
    links: dict[str, Any] = {
        "__cause__": cause,
        "__context__": cause if error.__context__ is error.__cause__ else _link(error.__context__),
        "__suppress_context__": error.__suppress_context__,
        "__traceback__": error.__traceback__,
    }
    if getattr(make, "__name__", "") in ("__new__", "__newobj__") and len(args) == 1:
        # The class's own recipe skips the constructor, and so loses the message. It may mean to drop what cannot go.
        links["args"] = tuple(itertools.takewhile(lambda arg: not _refusal_of(arg), _ARGS.__get__(error)))
    return make, args, (setter, state, links, vars(error).get("__notes__")), items, pairs, link_exception


def _recipe_without_constructor(error: Any) -> tuple[Any, ...]:
    cls = type(error)
    # A class may put an `args` of its own in front of the real one.
    fields = {"args": _ARGS.__get__(error)}
    for name, field in _builtin_fields(cls).items():
        with contextlib.suppress(AttributeError):
            if (value := field.__get__(error)) is not None:
                fields[name] = value
    args = (error.message, error.exceptions) if isinstance(error, BaseExceptionGroup) else ()
    says_its_state = isinstance(cls.__getstate__, types.FunctionType)
    state = error.__getstate__() if says_its_state else attributes_of(error)
    return make_exception, (cls, *args), (fields, state), None, None, fill_exception


@functools.cache
def _native_fields(native: type) -> dict[str, Any]:
    return {
        name: field
        for base in native.__mro__[:-2]
        for name, field in vars(base).items()
        if isinstance(field, types.MemberDescriptorType | types.GetSetDescriptorType) and name not in _FIELDS_LEFT_OUT
    }


def _builtin_fields(cls: type) -> dict[str, Any]:
    return {k: v for base in cls.__mro__ if base.__module__ == "builtins" for k, v in _native_fields(base).items()}


def make_exception(cls: type, *args: object) -> Any:
    if args:
        return BaseExceptionGroup.__new__(cls, *args)  # type: ignore[arg-type]
    # Only the base that fixes the layout may allocate, and with several bases that need not be the first.
    base: Any = cls
    while not isinstance(vars(base).get("__new__"), types.BuiltinFunctionType):
        base = base.__base__
    return base.__new__(cls)


def fill_exception(error: BaseException, parts: tuple[dict[str, Any], Any]) -> None:
    fields, state = parts
    descriptors = {**_builtin_fields(type(error)), "args": _ARGS}
    for name, value in fields.items():
        descriptors[name].__set__(error, value)
    if isinstance(type(error).__setstate__, types.FunctionType):
        error.__setstate__(state)
    elif state:
        set_attributes(error, state)


def link_exception(error: BaseException, parts: tuple[Any, Any, dict[str, Any], Any]) -> None:
    setter, state, links, notes = parts
    (setter or set_state)(error, state)
    for name, value in links.items():
        vars(BaseException)[name].__set__(error, value)
    if notes is not None:
        vars(error)["__notes__"] = notes


def _link(error: BaseException | None) -> BaseException | None:
    """An earlier exception that cannot travel is sent as its description, so that the later one still can."""
    if error is None or (
        type(error).__module__ == "builtins" and not vars(error) and _PLAIN.issuperset(map(type, _ARGS.__get__(error)))
    ):
        return error
    if not (refusal := _refusal_of(error)):
        return error
    import traceback

    stand_in = PackError(refusal.reason, traceback.format_exception_only(error)[0].strip(), refusal.path)
    stand_in.__cause__, stand_in.__context__ = error.__cause__, error.__context__
    stand_in.__suppress_context__ = error.__suppress_context__
    return stand_in.with_traceback(error.__traceback__)


def _refusal_of(obj: object) -> PackError | None:
    from ..pickler import dumps

    notes, context.current.notes, _probing.active = context.current.notes, None, True
    try:
        dumps(obj)
        return None
    except PackError as refusal:
        return refusal
    finally:
        context.current.notes, _probing.active = notes, False


def reduce_traceback(trace: types.TracebackType | None, *, with_first_lines: bool = False) -> Any:
    entries = []
    while trace:
        code, module = trace.tb_frame.f_code, trace.tb_frame.f_globals.get("__name__")
        entry = code.co_filename, trace.tb_lineno or 0, code.co_name, code.co_qualname, str(module)
        entries.append((*entry, code.co_firstlineno) if with_first_lines else entry)
        trace = trace.tb_next
    return make_traceback, (entries,)


# Where each function starts is for display only.
vars(reduce_traceback)["for_payloads"] = functools.partial(reduce_traceback, with_first_lines=True)


def _never_started() -> Any:
    yield


def _line_table(lines_down: int) -> bytes:
    """A location table that puts all of `_never_started` so far below its first line, with no columns.

    Each code unit has the tag 0xE8 and then its distance from the last, doubled, in groups of six bits.
    """
    distance, rest = bytearray(), lines_down << 1
    while rest >= 64:
        distance.append(64 | rest & 63)
        rest >>= 6
    distance.append(rest)
    return b"\xe8" + distance + b"\xe8\x00" * (len(_never_started.__code__.co_code) // 2 - 1)


def make_traceback(entries: list[tuple[Any, ...]]) -> types.TracebackType | None:
    """Rebuild a traceback from its entries.

    An entry may end with the line on which its function starts, from which IPython numbers the source.
    """
    trace = None
    for filename, line, name, qualname, module, *start in reversed(entries):
        first_line = max(min([line, *start]), 0)
        code = _never_started.__code__.replace(
            co_filename=filename,
            co_firstlineno=first_line,
            co_name=name,
            co_qualname=qualname,
            co_linetable=_line_table(max(line - first_line, 0)),
        )
        # A generator has a real frame that nothing has called, so it keeps none of this stack alive.
        frame = types.FunctionType(code, {"__name__": module})().gi_frame
        trace = types.TracebackType(trace, frame, 0, line)
    return trace
