"""Finds the modules that a piece of code imports when it runs."""

import dis
import functools
import importlib.machinery
import importlib.util
import sys
import types
from collections.abc import Iterator

IMPORTERS = ("import_module", "__import__")
_NAME_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR", "LOAD_METHOD", "LOAD_FAST", "LOAD_DEREF")


def imported_by(code: types.CodeType, package: str | None = None) -> set[str]:
    """The absolute names of the modules that `code`, or code nested in it, imports. Nothing is imported.

    `package` is the `__package__` that relative imports start from.
    """
    found = set()
    for name, members, anchor in _scan(code):
        try:
            module = importlib.util.resolve_name(name, anchor or package)
        except ImportError:
            continue
        found.add(module)
        found.update(f"{module}.{member}" for member in members if _is_module(f"{module}.{member}"))
    return found


@functools.lru_cache(maxsize=4096)
def _scan(code: types.CodeType) -> tuple[tuple[str, tuple[str, ...], str | None], ...]:
    return tuple(_imports(code))


def _imports(code: types.CodeType) -> Iterator[tuple[str, tuple[str, ...], str | None]]:
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    for at, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            level, members = steps[at - 2].argval, steps[at - 1].argval
            yield "." * level + step.argval, members or (), None
        elif step.opname in _NAME_LOADS and step.argval in IMPORTERS:
            name, anchor = (*map(_text, steps[at + 1 : at + 3]), None, None)[:2]
            if name and all(part.isidentifier() for part in name.lstrip(".").split(".")):
                yield name, (), anchor
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _scan(constant)


@functools.lru_cache(maxsize=4096)
def imports_by_computed_name(code: types.CodeType) -> bool:
    """Whether `code`, or code nested in it, uses an importing function with anything but a literal name."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    for at, step in enumerate(steps):
        if step.opname in _NAME_LOADS and step.argval in IMPORTERS:
            name = _text(steps[at + 1])
            if not (name and all(part.isidentifier() for part in name.lstrip(".").split("."))):
                return True
    return any(imports_by_computed_name(inner) for inner in code.co_consts if isinstance(inner, types.CodeType))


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
