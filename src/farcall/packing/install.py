"""Hooks farcall's rules into pickle, each copy of cloudpickle, and multiprocessing's pickler.

This is the packing half of `farcall.install()`, by which a program that uses another library directly can send what
farcall can. No library is imported for this: each is hooked when the program imports it.
"""

import functools
import importlib
import pkgutil
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from ..errors import PackError
from . import pickler, registry, rules
from .hooks import foreign, plain_pickle
from .hooks.on_import import when_imported

T = TypeVar("T")

_CLOUDPICKLES = ("cloudpickle", "ray.cloudpickle", "numba.cloudpickle", "joblib.externals.cloudpickle")

_first_call = threading.Lock()
_rule_modules = [f"{rules.__name__}.{module.name}" for module in pkgutil.iter_modules(rules.__path__)]
_loaded: set[str] = set()
_due: dict[str, None] = {}


def hook_picklers() -> None:
    if not _first_call.acquire(blocking=False):
        return
    plain_pickle.finish_with(_with_hooks)
    for package in _CLOUDPICKLES:
        name = f"{package}.cloudpickle"
        when_imported(name, functools.partial(_hook_cloudpickle, name))
    when_imported("multiprocessing.reduction", _hook_multiprocessing)
    registry.on_register.append(_hook_registered)
    for cls in registry.registered():
        _hook_registered(cls)
    for name in _rule_modules:
        when_imported(name, functools.partial(_rule_module_loaded, name))
    for library, rule_file in registry.RULE_FILES.items():
        when_imported(library, functools.partial(_library_loaded, rule_file))


def after_hooks(value: T) -> T:
    hook_picklers()
    return value


def _with_hooks(reduced: Any) -> Any:
    """Have the receiver install the hooks too, so that it can send the object back."""
    if isinstance(reduced, tuple) and getattr(reduced[0], "__module__", None) not in ("copyreg", None):
        return _AfterHooks(reduced[0]), *reduced[1:]
    return reduced


class _AfterHooks:
    """A rebuild function that installs the hooks in whichever process unpickles it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return after_hooks, (self.function,)


def _hook_registered(cls: type) -> None:
    plain_pickle.hook_class(cls)
    subclasses: list[type] = type.__subclasses__(cls)
    for subclass in subclasses:
        _hook_registered(subclass)


def _library_loaded(rule_file: str) -> None:
    _due[rule_file] = None
    _hook_libraries()


def _rule_module_loaded(name: str) -> None:
    _loaded.add(name)
    _hook_libraries()


def _hook_libraries() -> None:
    # A rule file that is half loaded may be what imported the library. This runs again when it is done.
    if any(name in sys.modules and name not in _loaded for name in _rule_modules):
        return
    while _due:
        rule_file, _ = _due.popitem()
        try:
            module = importlib.import_module(f"{rules.__name__}.{rule_file}")
            getattr(module, "watch", lambda: None)()
            for cls in getattr(module, "classes", list)():
                plain_pickle.hook_class(cls)
        except Exception as error:  # This runs inside the user's import, which must not fail for it.
            warnings.warn(f"farcall.install() cannot cover {rule_file}: {error!r}", RuntimeWarning, stacklevel=1)


def _reduce(kind: foreign.PicklerKind, sender: Any, obj: Any) -> Any:
    cls = type(obj)
    if registry.installed_rule_for(cls) is None:
        return NotImplemented
    # The engine's own reducers come first: multiprocessing can pass on pipes, locks and shared memory.
    entry = getattr(sender, "dispatch_table", {}).get(cls)
    if _shares_nothing(entry, obj):
        return obj.__reduce_ex__(4)
    if entry and not plain_pickle.is_hook(entry):
        return NotImplemented
    return _with_hooks(foreign.reduce_for(kind, obj))


def _shares_nothing(reducer: object, obj: object) -> bool:
    """Return whether multiprocessing would mistake a plain ctypes array for a shared one.

    One shared array makes it take every array of that class for shared.
    """
    return getattr(reducer, "__module__", None) == "multiprocessing.sharedctypes" and not hasattr(obj, "_wrapper")


def _hook_cloudpickle(module_name: str) -> None:
    module = sys.modules[module_name]
    cls = getattr(module, "Pickler", None) or module.CloudPickler
    unhooked_override, unhooked_dump = cls.reducer_override, cls.dump

    @functools.wraps(unhooked_override)
    def reducer_override(self: Any, obj: Any) -> Any:
        if not isinstance(self, pickler.Pickler):
            reduced = _reduce("cloudpickle", self, obj)
            if reduced is not NotImplemented:
                return reduced
        return unhooked_override(self, obj)

    @functools.wraps(unhooked_dump)
    def dump(self: Any, obj: Any) -> Any:
        try:
            return unhooked_dump(self, obj)
        except PackError as error:
            if error.path or isinstance(self, pickler.Pickler):
                raise
            raise _with_path(error, obj) from None

    cls.reducer_override, cls.dump = reducer_override, dump


def _with_path(error: PackError, obj: object) -> PackError:
    from .check import check

    try:
        problems = foreign.run_as("cloudpickle", check, obj).problems
    except Exception:
        return error
    return next((PackError(p.reason, p.advice, p.path) for p in problems if p.reason == error.reason), error)


def _hook_multiprocessing() -> None:
    from multiprocessing.reduction import ForkingPickler

    def reducer_override(self: Any, obj: Any) -> Any:
        return _reduce("pickle", self, obj)

    ForkingPickler.reducer_override = reducer_override  # type: ignore[method-assign]
