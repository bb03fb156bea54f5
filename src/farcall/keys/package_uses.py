"""Finds what a function that travels by value takes from a package, so that its other modules need not count.

A script's function that calls `lab.sim.run` holds all of `lab` as a global. Without this, any edit in that package
would rerun it.
"""

import dis
import functools
import types
from typing import Any, NamedTuple

from ..packing.inspection import nature
from ..packing.inspection.imports import imported_by, imports_in
from ..shipping.origins import private_origins

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


class PackageParts(NamedTuple):
    """The parts of a package that a function uses, each as "module" or "module:name". They count in its place."""

    names: list[str]


def imports_of(function: types.FunctionType) -> set[str]:
    """The modules that the function imports. `from lab import sim` gives "lab:sim" and "lab.sim", but not "lab"."""
    modules = imported_by(function.__code__, function.__globals__.get("__package__"))
    if not modules:
        return modules
    imports = imports_in(function.__code__)
    held = {each.bound for each in imports if each.bound}
    for each in imports:
        package = each.module.lstrip(".")
        if package not in held and package in modules and any(name.startswith(f"{package}.") for name in modules):
            modules.update(f"{package}:{member}" for member in each.members)
    narrowed = {name.partition(":")[0] for name in modules if ":" in name}
    return (modules - narrowed) | held


def used_part(function: types.FunctionType, name: str, value: Any) -> Any:
    """What counts of the function's global: the value, unless it is a package of which only named parts are used."""
    if not (_is_package(value) and vars(value).get("__file__") and _is_the_users(value.__name__)):
        return value
    used = set()
    for chain in _attribute_chains(function.__code__, name):
        module, attributes = value, list(chain)
        while attributes and _is_package(module) and type(vars(module).get(attributes[0])) is types.ModuleType:
            module = vars(module)[attributes.pop(0)]
        is_one_name = _is_package(module) and attributes and not attributes[0].startswith("__")
        used.add(f"{module.__name__}:{attributes[0]}" if is_one_name else module.__name__)
    # The package's own source counts in any case, since it says what its attributes are.
    return PackageParts([f"{value.__name__}:__name__", *sorted(used)])


def _is_package(value: Any) -> bool:
    return type(value) is types.ModuleType and "__path__" in vars(value) and not nature.travels_by_value(value)


def _is_the_users(module: str) -> bool:
    return bool(private_origins(module))


@functools.lru_cache(maxsize=4096)
def _attribute_chains(code: types.CodeType, name: str) -> frozenset[tuple[str, ...]]:
    """For each use of the global, the attributes that are taken from it at once: ("sim", "run") for `lab.sim.run`."""
    chains = set()
    for part in nature.nested_code(code):
        steps = [step for step in dis.get_instructions(part) if step.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            if step.opcode in dis.hasname and step.argval == name and step.opname not in _ATTRIBUTE_LOADS:
                end = at + 1
                while steps[end].opname in _ATTRIBUTE_LOADS:
                    end += 1
                chains.add(tuple(load.argval for load in steps[at + 1 : end]))
    return frozenset(chains)
