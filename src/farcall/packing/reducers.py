"""Decides, once for each type, how the pickler takes its instances apart.

A *reducer* is a rule as the pickler calls it. It tries the type's rule, if it has one, and then what cloudpickle or the
class itself would do. On the way it notes the modules, functions and paths that the payload holds.
"""

import dis
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from ..errors import PackError
from . import annotations, context, copied_paths, pools, singletons
from . import cloudpickle_internals as internals
from .classes import reduce_class
from .inspection.compiled import home_of
from .inspection.imports import imported_by
from .inspection.nature import DISPATCHER_CODE, global_names, is_compiled
from .inspection.texts import names_in_texts
from .refusals.paths import PER_WORKER_ADVICE
from .refusals.tracer import whichmodule
from .registry import Rule, foreign_reducer, reduce_made_class, rule_for
from .state import has_default, set_attributes
from .views.kinds import kind_of

# Takes the pickler and the object, and answers as `reducer_override` does.
Reducer = Callable[[Any, Any], Any]

_CO_OPTIMIZED = 1
# farcall's own rebuild functions are in most payloads, and need to be looked up only once.
_rebuilders: set[types.FunctionType] = set()


class WeakReferenceFound(Exception):
    """Ends a dump at its first weak reference: the pickler must first learn which objects the payload
    holds strongly.
    """


def reducer_for(cls: type) -> Reducer | None:
    """Return the reducer for instances of `cls`, or None to leave them to the C pickler."""
    usual, kind = _usual_reducer(cls), kind_of(cls)
    if kind is None:
        return usual

    def reduce_view(pickler: Any, obj: Any) -> Any:
        pickler.views.append(obj)
        recipe = kind.reduce(obj, pickler.overlaps)
        return usual(pickler, obj) if recipe is NotImplemented and usual else recipe

    return reduce_view


def _usual_reducer(cls: type) -> Reducer | None:
    rule, standard = rule_for(cls), _standard_reducer(cls)
    if standard and cls in (types.MethodType, types.BuiltinMethodType, functools.partial):
        standard = functools.partial(_reduce_binder, standard)
    # Importing pathlib would slow every worker's start.
    if standard and (pathlib := sys.modules.get("pathlib")) and issubclass(cls, getattr(pathlib, "Path", ())):
        standard = functools.partial(_reduce_path, standard)
    if rule is None:
        return standard
    # A rule may have a fuller form, with details that keys leave out.
    rule = getattr(rule, "for_payloads", rule)
    if getattr(rule, "is_weak", False):
        return functools.partial(_reduce_weak, rule)

    def by_rule(pickler: Any, obj: Any) -> Any:
        reduced = rule(obj)
        if reduced is NotImplemented:
            return standard(pickler, obj) if standard else NotImplemented
        return _by_name(obj, reduced) if type(reduced) is str else reduced

    return by_rule


def _standard_reducer(cls: type) -> Reducer | None:
    if issubclass(cls, type):
        return _reduce_class
    if cls is types.FunctionType:
        return _reduce_function
    if cls is types.CodeType:
        return lambda _, code: internals.reduce_code(code)
    if issubclass(cls, types.ModuleType) and cls.__reduce__ is object.__reduce__:
        return _reduce_module
    if reduce := internals.REDUCERS.get(cls) or foreign_reducer(cls):
        return _calling(reduce)
    if not has_default(cls, "__reduce_ex__", "__reduce__"):
        return _reduce_by_its_own_method
    rule = singletons.rule_for(cls)
    return _calling(rule) if rule else None


def _calling(reduce: Rule) -> Reducer:
    def reducer(_: Any, obj: Any) -> Any:
        reduced = reduce(obj)
        return _by_name(obj, reduced) if type(reduced) is str else reduced

    return reducer


def _reduce_by_its_own_method(_: Any, obj: Any) -> Any:
    reduced = obj.__reduce_ex__(5)
    return _by_name(obj, reduced) if type(reduced) is str else reduced


def _by_name(obj: Any, name: str) -> Any:
    module = getattr(obj, "__module__", None)
    if module in sys.modules and not singletons.is_imported_there(module):
        return singletons.reduce_unimportable(obj, name)
    if notes := context.current.notes:
        notes.modules.add(module or whichmodule(obj, name))
    return name


def _reduce_binder(reduce: Reducer, pickler: Any, obj: Any) -> Any:
    owner = getattr(obj, "__self__", None)
    if (notes := context.current.notes) and type(owner) not in (types.ModuleType, type):
        if rule_for(type(owner)) is pools.reduce_pool:
            return pools.reduce_pool(owner)
        notes.callables.append(obj)
    return reduce(pickler, obj)


def _reduce_path(reduce: Reducer, pickler: Any, path: Any) -> Any:
    if notes := context.current.notes:
        notes.paths.append(str(path))
    return reduce(pickler, copied_paths.to_send(path))


def _reduce_weak(rule: Any, pickler: Any, obj: Any) -> Any:
    if pickler.surveying:
        return int, ()
    if pickler.held is None:
        raise WeakReferenceFound
    return rule(obj, pickler.held)


def _reduce_class(_: Any, cls: type) -> Any:
    if cls in internals.UNNAMED_TYPES:
        return internals.reduce_unnamed_type(cls)
    if internals.is_importable(cls):
        if notes := context.current.notes:
            notes.modules.add(cls.__module__)
        return NotImplemented
    if is_compiled(cls):
        module = sys.modules.get(cls.__module__)
        for name, value in list(getattr(module, "__dict__", {}).items()):
            if value is cls:
                return getattr, (module, name)
        if (home := home_of(cls)) and home[1] == cls.__name__:
            return getattr, (sys.modules[home[0]], home[1])
        raise PackError(
            f"{cls.__module__}.{cls.__qualname__} is a compiled type that cannot be imported by name",
            PER_WORKER_ADVICE,
        )
    recipe = reduce_made_class(cls)
    return reduce_class(cls) if recipe is NotImplemented else recipe


def _reduce_function(pickler: Any, function: types.FunctionType) -> Any:
    if function in _rebuilders:
        return NotImplemented
    notes = context.current.notes
    if function.__module__ != "__main__" and internals.is_importable(function):
        if str(function.__module__).startswith("farcall.packing."):
            _rebuilders.add(function)
        elif notes:
            notes.modules.add(function.__module__ or whichmodule(function, function.__qualname__))
        return NotImplemented
    code = function.__code__
    if code is DISPATCHER_CODE:
        from .rules.functools import reduce_dispatcher

        return reduce_dispatcher(function)
    if annotations.is_annotator(function):
        return functools.partial, (annotations.annotate, annotations.results_of(function))
    if notes:
        notes.callables.append(function)
        notes.modules |= imported_by(code, function.__globals__.get("__package__"))
    if module := _module_at_the_receiver(pickler, function.__globals__):
        internals.share_globals(pickler, vars(module), _Namespace(module))
    recipe = internals.reduce_function(
        pickler, annotations.readable(function), pickler.cells, _overlooked_globals(code)
    )
    return internals.without_globals(recipe) if module else recipe


def _module_at_the_receiver(pickler: Any, namespace: dict[str, Any]) -> types.ModuleType | None:
    """Return the module that has these globals, if its functions are to use those of the receiver's."""
    name, receiver_has = str(namespace.get("__name__")), getattr(pickler, "receiver_has", None)
    return sys.modules[name] if receiver_has and receiver_has(name) and vars(sys.modules[name]) is namespace else None


@functools.lru_cache(maxsize=4096)
def _overlooked_globals(code: types.CodeType) -> tuple[str, ...]:
    """The globals that `code` may use, of which cloudpickle does not find all."""
    if "globals" in global_names(code):
        return global_names(code)
    return *_globals_of_class_bodies(code), *names_in_texts(code).names


def _globals_of_class_bodies(code: types.CodeType) -> tuple[str, ...]:
    """Return the globals that the classes defined within `code` read.

    A class statement inside a function reads globals by an instruction that cloudpickle overlooks.
    """
    names: list[str] = []
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            names += _globals_of_class_bodies(inner)
    if not code.co_flags & _CO_OPTIMIZED:
        stored = set()
        for step in dis.get_instructions(code):
            if step.opname == "STORE_NAME":
                stored.add(step.argval)
            elif step.opname == "LOAD_NAME" and step.argval not in stored and step.argval[:2] != "__":
                names.append(step.argval)
    return tuple(names)


def _reduce_module(pickler: Any, module: types.ModuleType) -> Any:
    if internals.is_importable(module):
        context.needs_module(module.__name__)
        return internals.REDUCERS[types.ModuleType](module)
    internals.share_globals(pickler, vars(module), _Namespace(module))
    members = {name: value for name, value in vars(module).items() if name != "__builtins__"}
    return types.ModuleType, (module.__name__,), members, None, None, set_attributes


class _Namespace(dict[str, Any]):
    """Loads as the very globals of a module, so that it sees what its functions assign."""

    def __init__(self, module: types.ModuleType) -> None:
        super().__init__(__name__=module.__name__)
        self.module = module

    def __reduce__(self) -> tuple[Any, ...]:
        return vars, (self.module,)
