"""Rules for functions under `wrapt` decorators, and for its other proxies, which refuse pickling and
hide their state.
"""

import ctypes
import inspect
import sys
from typing import Any

from ..native.naming import find, has_name
from ..registry import Rule
from ..state import slot_descriptors

# A proxy's `__dict__` is that of the object inside.
_generic_dict = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)
)
# These hold more than their attributes show, or make a class for each instance.
_LEFT_ALONE = ("AutoObjectProxy", "PartialCallableObjectProxy", "WeakFunctionProxy")


def _proxy_base() -> Any:
    import wrapt

    return getattr(wrapt, "BaseObjectProxy", wrapt.ObjectProxy)


def rule_for(cls: type) -> Rule | None:
    wrapt: Any = sys.modules.get("wrapt")
    if not wrapt or not issubclass(cls, _proxy_base()) or any(slot_descriptors(cls)):
        return None
    if issubclass(cls, tuple(getattr(wrapt, name, ()) for name in _LEFT_ALONE)):
        return None
    if issubclass(cls, wrapt.BoundFunctionWrapper):
        return _reduce_bound
    return _reduce_function if issubclass(cls, wrapt.FunctionWrapper) else _reduce_proxy


def installed_rule_for(cls: type) -> None:
    return None


def _reduce_bound(bound: Any) -> Any:
    instance = bound._self_instance
    owner = bound._self_owner if hasattr(bound, "_self_owner") else type(instance)
    return bind, (bound._self_parent, instance, owner)


def bind(wrapper: Any, instance: object, owner: type | None) -> Any:
    return wrapper.__get__(instance, owner)


def _reduce_function(function: Any) -> Any:
    module, name = getattr(function, "__module__", ""), getattr(function, "__qualname__", "")
    if not has_name(function, module, name):
        return _reduce_proxy(function, function._self_wrapper, function._self_enabled)
    owner, _, last = name.rpartition(".")
    return (inspect.getattr_static, (find(module, owner), last)) if owner else name


def _reduce_proxy(proxy: Any, *decoration: object) -> Any:
    own = {name: value for name, value in _generic_dict(proxy, None).items() if name != "__wrapped__"}
    return make_proxy, (type(proxy), proxy.__wrapped__, *decoration), own, None, None, fill_proxy


def make_proxy(cls: type, wrapped: object, *decoration: object) -> Any:
    import wrapt

    base = wrapt.FunctionWrapper if decoration else _proxy_base()
    proxy = base.__new__(cls)
    base.__init__(proxy, wrapped, *decoration)
    return proxy


def fill_proxy(proxy: object, own: dict[str, Any]) -> None:
    _generic_dict(proxy, None).update(own)
