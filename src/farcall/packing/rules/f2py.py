"""Sends Fortran routines that f2py wrapped, such as SciPy's BLAS and LAPACK, by name.

They do not know their own module, so the extension modules are searched for them.
"""

import importlib.machinery
from typing import Any

from ...errors import PackError
from ..native import naming
from ..registry import Rule

_EXTENSIONS = tuple(importlib.machinery.EXTENSION_SUFFIXES)
# By id. Extension modules are never unloaded, so neither are their routines.
_names: dict[int, tuple[str, str]] = {}


def rule_for(cls: type) -> Rule:
    return _reduce


def _is_fortran(obj: object) -> bool:
    return (type(obj).__module__, type(obj).__name__) == ("builtins", "fortran")


def _reduce(routine: Any) -> Any:
    if not hasattr(routine, "__name__"):
        raise PackError(
            "a Fortran module or common block can hold variables, which belong to this process",
            "Import it inside the task, and set its variables there.",
        )
    if id(routine) not in _names:
        _list_routines()
    if id(routine) not in _names:
        raise PackError("no imported extension module holds this Fortran routine", "Import it inside the task.")
    return naming.by_name(*_names[id(routine)])


def _list_routines() -> None:
    for module, namespace in naming.namespaces():
        if not str(namespace.get("__file__")).endswith(_EXTENSIONS):
            continue
        for name, value in list(namespace.items()):
            if _is_fortran(value):
                _names.setdefault(id(value), (module, name))
                for inner, member in value.__dict__.items():
                    if _is_fortran(member):
                        _names.setdefault(id(member), (module, f"{name}.{inner}"))
