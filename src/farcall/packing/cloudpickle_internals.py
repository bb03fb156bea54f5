"""Holds every use of cloudpickle's private API, so that a new version of it can break only this file."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from cloudpickle import cloudpickle as _cloudpickle

# Reducers by exact type. Users add to it through `cloudpickle.Pickler.dispatch_table`.
REDUCERS: dict[type, Callable[[Any], Any]] = _cloudpickle.Pickler._dispatch_table

# The names of the modules that `register_pickle_by_value` was given.
BY_VALUE_MODULES: set[str] = _cloudpickle._PICKLE_BY_VALUE_MODULES

# Built-in types, such as that of functions, that cannot be imported under their own name.
UNNAMED_TYPES = frozenset(_cloudpickle._BUILTIN_TYPE_NAMES)

reduce_unnamed_type: Callable[[type], Any] = _cloudpickle._class_reduce

# One table of by-value classes for both libraries, so that a class is itself whichever of them brought it.
token_of_class: Callable[[type], str] = _cloudpickle._get_or_create_tracker_id
class_of_token: Callable[[str], type | None] = _cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.get
track_class: Callable[[str, type], type] = _cloudpickle._lookup_class_or_track


def is_importable(definition: Any) -> bool:
    """Whether a function, class or module is sent as its name."""
    if not _cloudpickle._should_pickle_by_reference(definition):
        return False
    is_module = issubclass(type(definition), types.ModuleType)
    return not _was_made_by_hand(definition if is_module else sys.modules.get(definition.__module__))


def _was_made_by_hand(module: Any) -> bool:
    """Whether the program filled a new module and put it in `sys.modules`, where no import would find it."""
    if type(module) is not types.ModuleType or module.__spec__ is not None:
        return False
    name, members = module.__name__, vars(module)
    if "__file__" in members or "__path__" in members or "." in name or name.startswith("_"):
        return False
    return any(
        type(member) is types.FunctionType and member.__globals__ is members for member in list(members.values())
    )


def share_globals(pickler: Any, namespace: dict[str, Any], stand_in: object) -> None:
    """From now on, functions that have `namespace` as their globals get what `stand_in` loads as."""
    pickler.globals_ref.setdefault(id(namespace), stand_in)


def class_attributes(cls: type) -> dict[str, Any]:
    """What `cls` itself defines. The virtual subclasses of an abstract class are under `_abc_impl`."""
    # cloudpickle leaves out what any base has too, although another base may come first.
    attributes: dict[str, Any] = {"".join(name): value for name, value in sorted(vars(cls).items())}
    if "_abc_impl" in attributes:
        registered = (ref() for ref in _cloudpickle.abc._get_dump(cls)[0])
        attributes["_abc_impl"] = [subclass for subclass in registered if subclass is not None]
    return attributes


def reduce_function(
    pickler: Any, function: types.FunctionType, cells: dict[int, Any], more_globals: tuple[str, ...]
) -> tuple[Any, ...]:
    """cloudpickle's recipe, except that functions which shared a closure variable still share it."""
    make, args, state, _, _, set_state = pickler._dynamic_function_reduce(function)
    if closure := function.__closure__:
        # The original cell is kept too, so that its id is not used again.
        shared = [cells.setdefault(id(old), (new, old))[0] for old, new in zip(closure, args[4], strict=True)]
        args = (*args[:4], tuple(shared))
    for name in more_globals:
        if name in function.__globals__:
            state[1]["__globals__"][name] = function.__globals__[name]
    return make, args, state, None, None, set_state


def without_globals(recipe: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return a function's recipe without the copies of the globals that it uses."""
    recipe[2][1]["__globals__"].clear()
    return recipe


def reduce_code(code: types.CodeType) -> tuple[Any, ...]:
    """cloudpickle's recipe with the real file name, without which a traceback shows no source."""
    make, args = _cloudpickle._code_reduce(code)
    return make, (*args[:10], code.co_filename, *args[11:])


def before_filling_functions(adjust: Callable[[dict[str, Any], dict[str, Any]], None]) -> Callable[[], None]:
    """Call `adjust(its namespace, the globals that it is about to get)` for each function that is unpickled.

    Returns the function that ends this.
    """
    fill = _cloudpickle._function_setstate

    @functools.wraps(fill)
    def adjust_and_fill(function: types.FunctionType, state: tuple[Any, dict[str, Any]]) -> None:
        adjust(function.__globals__, state[1]["__globals__"])
        fill(function, state)

    _cloudpickle._function_setstate = adjust_and_fill
    return lambda: setattr(_cloudpickle, "_function_setstate", fill)


def show_unpickled_code(listener: Callable[[types.CodeType], object]) -> None:
    """Call `listener` with the code of each function that is unpickled from now on."""
    fill = _cloudpickle._function_setstate

    @functools.wraps(fill)
    def show_and_fill(function: types.FunctionType, state: tuple[Any, dict[str, Any]]) -> None:
        listener(function.__code__)
        fill(function, state)

    _cloudpickle._function_setstate = show_and_fill
