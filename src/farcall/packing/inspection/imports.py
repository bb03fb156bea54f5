"""Finds from bytecode the modules that a function imports when it runs.

A function that travels by value may have no source, as in a notebook. Its imports decide which of the user's modules go
with it, which count in its key, and which of the script's changes it can reach. For whole modules,
`shipping/sources.py` answers the same questions from the source.
"""

import dis
import functools
import importlib.machinery
import importlib.util
import sys
import types
from collections.abc import Iterator
from typing import NamedTuple

from .nature import nested_code

IMPORTERS = ("import_module", "__import__")
_NAME_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR", "LOAD_METHOD", "LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_DEREF")
_AFTER_WHOLE_ARGUMENT = ("PRECALL", "CALL", "KW_NAMES", "LOAD_CONST")


class Import(NamedTuple):
    """An import statement, or a call of an importing function with a literal name."""

    # It has leading dots if it is relative.
    module: str
    # The names after `from module import`.
    members: tuple[str, ...] = ()
    # The module that a plain `import` binds to a variable: "a" for `import a.b`, and "a.b" for `import a.b as c`.
    bound: str | None = None
    # The package from which a call says that its relative name starts.
    anchor: str | None = None


def imported_by(code: types.CodeType, package: str | None = None) -> set[str]:
    """The absolute names of the modules that `code`, or code nested in it, imports. Nothing is imported.

    `package` is the `__package__` that relative imports start from.
    """
    found = set()
    for each in imports_in(code):
        try:
            module = importlib.util.resolve_name(each.module, each.anchor or package)
        except ImportError:
            continue
        found.add(module)
        found.update(f"{module}.{member}" for member in each.members if _is_module(f"{module}.{member}"))
    return found


@functools.lru_cache(maxsize=4096)
def imports_in(code: types.CodeType) -> tuple[Import, ...]:
    """Return the imports that `code`, or code nested in it, spells out."""
    return tuple(each for part in nested_code(code) for each in _own_imports(part))


def computes_an_import(code: types.CodeType) -> bool:
    """Return whether `code`, or code nested in it, may import a module whose name it does not spell out."""
    return None in _names_given_to_importers(code)


def imports_by_computed_name(code: types.CodeType) -> bool:
    """Return whether `code` may import more than `imported_by` finds, which also skips names such as "01-setup"."""
    return not all(map(_is_dotted_name, _names_given_to_importers(code)))


@functools.lru_cache(maxsize=4096)
def takes_from_sys_modules(code: types.CodeType) -> bool:
    """Return whether `code`, or code nested in it, may get a module other than its own out of `sys.modules`."""
    for part in (part for part in nested_code(code) if "modules" in part.co_names):
        steps = _steps(part, "EXTENDED_ARG", "PUSH_NULL", "NOP")
        for owner, step, key in zip(steps, steps[1:], steps[2:], strict=False):
            is_imported = step.opname == "IMPORT_FROM" and "sys" in part.co_names
            if step.argval == "modules" and (is_imported or "sys" in owner.argrepr):
                is_own = key.opname in ("LOAD_GLOBAL", "LOAD_NAME") and key.argval == "__name__"
                if key.opname != "CONTAINS_OP" and not is_own:
                    return True
    return False


def _own_imports(code: types.CodeType) -> Iterator[Import]:
    steps = _steps(code, "EXTENDED_ARG", "PUSH_NULL")
    for at, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            level, members = steps[at - 2].argval, steps[at - 1].argval
            if members:
                yield Import("." * level + step.argval, members)
            else:
                is_renamed = steps[at + 1].opname == "IMPORT_FROM"
                yield Import(step.argval, bound=step.argval if is_renamed else step.argval.partition(".")[0])
        elif step.opname in _NAME_LOADS and step.argval in IMPORTERS:
            name, anchor = (*map(_text, steps[at + 1 : at + 3]), None, None)[:2]
            if name and _is_dotted_name(name):
                yield Import(name, anchor=anchor)


@functools.lru_cache(maxsize=4096)
def _names_given_to_importers(code: types.CodeType) -> tuple[str | None, ...]:
    """Return the first argument at each use of an importing function, or None where that is more than one literal."""
    names = []
    for part in nested_code(code):
        steps = _steps(part, "EXTENDED_ARG", "PUSH_NULL", "NOP")
        for step, name, after in zip(steps, steps[1:], [*steps[2:], steps[-1]], strict=False):
            if step.opname.startswith("LOAD_") and step.opname != "LOAD_CONST" and step.argval in IMPORTERS:
                is_literal = name.opname == "LOAD_CONST" and after.opname in _AFTER_WHOLE_ARGUMENT
                names.append(str(name.argval) if is_literal else None)
    return tuple(names)


def _steps(code: types.CodeType, *skipped: str) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname not in skipped]


def _is_dotted_name(name: str | None) -> bool:
    return name is not None and all(part.isidentifier() for part in name.lstrip(".").split("."))


def _text(step: dis.Instruction) -> str | None:
    return step.argval if step.opname == "LOAD_CONST" and isinstance(step.argval, str) else None


def _is_module(name: str) -> bool:
    return name in sys.modules or _locations(name) is not None


def _locations(name: str) -> list[str] | None:
    """Where the submodules of `name` are: an empty list for a plain module, and None for no module."""
    if name in sys.modules:
        return list(getattr(sys.modules[name], "__path__", ()))
    parent, _, last = name.rpartition(".")
    if not parent:
        spec = importlib.util.find_spec(name)
    elif places := _locations(parent):
        spec = importlib.machinery.PathFinder.find_spec(last, places)
    else:
        return None
    return list(spec.submodule_search_locations or ()) if spec else None
