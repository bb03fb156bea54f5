"""Tells the user's own modules, and the code in them, from the libraries'.

The two are treated differently everywhere. The user's modules have baselines, and any change to them is found.
Libraries are far too large for that, so only their settings and the script's patches to them are looked for.
"""

import contextlib
import functools
import sys
import types
from typing import Any

from ...packing.inspection.ownership import is_installed
from ..origins import is_recorded_file

# What serves to run tasks, and not to compute their answers.
MACHINERY = frozenset(
    {"farcall", "cloudpickle", "distributed", "dask_jobqueue", "dask_gateway", "ray", "dispy", "pycos", "hyperqueue"}
    | {"IPython", "ipykernel", "pytest", "_pytest", "sitecustomize", "usercustomize"}
)
SCRIPT_NAMES = ("__main__", "__mp_main__")


def library_of(module: str) -> str:
    return module.partition(".")[0]


def namespace_of(module: object) -> dict[str, Any]:
    """The globals of a module, without waking one that loads lazily. Anything else has none."""
    if not issubclass(type(module), types.ModuleType):
        return {}
    namespace: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return namespace


def name_of(module: object) -> str:
    return str(namespace_of(module).get("__name__"))


def is_own_source(module: str, path: object) -> bool:
    """Whether the module of this name, in that file, is Python source of the user's, other than the script."""
    if type(path) is not str or not path.endswith(".py") or module in SCRIPT_NAMES or library_of(module) in MACHINERY:
        return False
    return _is_own_file(path)


@functools.cache
def _is_own_file(path: str) -> bool:
    return not is_installed(path) and not is_recorded_file(path)


def is_library(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of a module that is installed or built in."""
    path = namespace.get("__file__")
    return not _is_own_file(path) if type(path) is str else namespace.get("__name__") in sys.builtin_module_names


def is_own_module(name: str) -> bool:
    """Whether a module that has been imported under this name is the user's."""
    namespace = namespace_of(sys.modules.get(name))
    return is_own_source(name, namespace.get("__file__")) and namespace.get("__name__") == name


def own_modules() -> list[str]:
    """Return the user's modules that a computed name may stand for. Those that a test runner has loaded are not."""
    loaders = {
        name: namespace_of(sys.modules.get(name)).get("__loader__") for name in list(sys.modules) if is_own_module(name)
    }
    return [name for name, loader in loaders.items() if library_of(type(loader).__module__) != "_pytest"]


def is_users_namespace(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of the script or of one of the user's modules."""
    name = str(namespace.get("__name__"))
    return name in SCRIPT_NAMES or is_own_source(name, namespace.get("__file__"))


def is_users_function(value: Any) -> bool:
    return type(value) is types.FunctionType and is_users_namespace(value.__globals__)


def closure_of(function: Any) -> dict[str, Any]:
    """Return the closure variables of a function that have a value."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is empty.
            found[name] = cell.cell_contents
    return found


def is_users_class(cls: type) -> bool:
    module = type.__dict__["__dict__"].__get__(cls).get("__module__")
    return type(module) is str and (module in SCRIPT_NAMES or is_own_module(module))


def home_of(definition: Any) -> tuple[str, str] | None:
    """The module and the global under which a function or class of the user's modules is found, if there is one."""
    module, name = getattr(definition, "__module__", None), getattr(definition, "__qualname__", None)
    if type(module) is not str or type(name) is not str or not is_own_module(module):
        return None
    found: Any = sys.modules[module]
    for part in name.split("."):
        if not issubclass(type(found), type | types.ModuleType):
            return None
        found = vars(found).get(part)
    return (module, name.partition(".")[0]) if found is definition else None
