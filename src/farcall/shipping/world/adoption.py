"""Makes baselines for modules whose import farcall did not see, because it was itself imported later.

Nothing shows what such a module was like. So a global counts as changed if the script's code, as far as it has run,
assigns it or can reach something changeable in it; unless it still has the literal value that the source gives it.
"""

import dis
import enum
import functools
import sys
import types
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ...packing.inspection.nature import ATOMS
from ...packing.inspection.usage import Usage, usage_of_statements
from .baselines import Assumption, Baseline, baselines, current_baseline
from .changes import change_of
from .edits import ATTRIBUTE, Edit
from .makeup import is_a_librarys, may_change_within
from .owners import home_of, is_own_module, is_users_class, namespace_of, own_modules
from .reach import ANY_MODULE, WHOLE, GlobalName, Links, links_of_global
from .script import ScriptCode, script_code
from .states import rebinding, state_fields, whole_value

_DYNAMIC = frozenset({"setattr", "vars", "__dict__", "globals", "patch", "exec"})


def is_importing(module: str) -> bool:
    return bool(getattr(namespace_of(sys.modules.get(module)).get("__spec__"), "_initializing", False))


def baseline_of(module: str) -> Baseline | None:
    """None if it is not one of the user's, or is still being imported."""
    if not current_baseline(module) and is_own_module(module) and not is_importing(module):
        adopt([module])
    return current_baseline(module)


def adopt(modules: list[str]) -> None:
    """`modules` are in the order in which their imports ended."""
    script = script_code()
    touched = _Touched((part.usage_so_far(), part.namespace) for part in script)
    adopted = []
    for module in modules:
        try:
            text = Path(str(namespace_of(sys.modules[module])["__file__"])).read_bytes()
        except OSError:  # It is in a zip file, or gone.
            text = b""
        baseline = baselines[module] = Baseline(module, text)
        baseline.was_seen = False
        adopted.append(baseline)
        for name in baseline.names():
            if assumption := _assumption(baseline, name, touched):
                baseline.assumptions[name] = assumption
    if len(adopted) > 1 and any(baseline.assumptions for baseline in adopted):
        _note_earlier_changes(adopted, [part for part in script if not part.is_function])


class _Touched:
    """What some code may have changed."""

    def __init__(self, code: Iterable[tuple[Usage, dict[str, Any]]]) -> None:
        start = Links()
        for usage, namespace in code:
            chains = tuple(chain for chain in usage.chains if chain.is_assigned or not chain.is_only_bound)
            start.add_code(usage._replace(chains=chains), namespace)
        self.assigned, names = set(start.assigned), set(start.names)
        self.globals: set[GlobalName] = set(start.found)
        pending = list(start.found)
        for module, name in pending:
            if (module, name) == ANY_MODULE:
                wholes = {(each, WHOLE) for each in own_modules()} - self.globals
                pending += wholes
                self.globals |= wholes
            elif name == WHOLE or not name.startswith("<"):
                links = links_of_global(module, name)
                self.assigned |= links.assigned
                names |= links.names
                pending += links.found - self.globals
                self.globals |= links.found
        self.is_dynamic = not _DYNAMIC.isdisjoint(names)
        self.values = {id(namespace_of(sys.modules.get(module)).get(name)) for module, name in self.globals}


def _assumption(baseline: Baseline, name: str, touched: _Touched) -> Assumption | None:
    value, path = baseline.value(name), ((ATTRIBUTE, name),)
    assigned, is_reached = frozenset(touched.assigned), (baseline.module, name) in touched.globals
    is_literal = name in baseline.literals
    if is_literal and type(value) is type(baseline.literals[name]) and _is_equal(value, baseline.literals[name]):
        return None
    # What it has taken from another module is that one's value from before or after the assignment.
    is_copy = name in baseline.imported_names and any(each == name for _, each in touched.globals)
    if (is_reached or is_copy) and name in assigned:
        return Assumption(lambda now: [rebinding(path, now)], assigned)
    if is_literal and type(baseline.literals[name]) in ATOMS and not baseline.assigns(name):
        return Assumption(lambda now: [rebinding(path, now)], assigned | {name})
    if issubclass(type(value), type | types.FunctionType) and home_of(value):
        fields = _fields_that_may_differ(value, touched) if id(value) in touched.values else []
        return Assumption(functools.partial(_with_fields, name, fields), assigned) if fields else None
    if may_change_within(value) and not is_a_librarys(name, value) and id(value) in touched.values:
        return Assumption(functools.partial(whole_value, path), assigned)
    if touched.is_dynamic and (baseline.module, WHOLE) in touched.globals and not _is_imported(value):
        return Assumption(lambda now: [rebinding(path, now)], assigned)
    return None


def _is_equal(value: object, literal: object) -> bool:
    """Unlike `==`, it tells 1 from 1.0, and runs nothing of the user's."""
    if type(value) is not type(literal):
        return False
    if isinstance(value, dict) and isinstance(literal, dict):
        return _is_equal(list(value.items()), list(literal.items()))
    if isinstance(value, list | tuple) and isinstance(literal, list | tuple):
        return len(value) == len(literal) and all(map(_is_equal, value, literal))
    return value == literal


def _is_imported(value: Any) -> bool:
    """Whether it is code, of this module or another, and not the script's."""
    is_code = callable(value) or bool(namespace_of(value)) or type(value).__module__ in ("typing", "__future__")
    return is_code and getattr(value, "__module__", None) != "__main__"


def _fields_that_may_differ(definition: Any, touched: _Touched) -> list[str]:
    if isinstance(definition, type) and (issubclass(definition, enum.Enum) or not is_users_class(definition)):
        return []
    return [
        name
        for name, value in state_fields(definition).items()
        if (name in touched.assigned and type(value) not in (property, types.MemberDescriptorType))
        or (not name.startswith("__") and (may_change_within(value) or (touched.is_dynamic and type(value) in ATOMS)))
    ]


def _with_fields(name: str, fields: list[str], definition: object) -> list[Edit]:
    now = state_fields(definition)
    return [Edit(((ATTRIBUTE, name),), ATTRIBUTE, {field: now[field] for field in fields if field in now})]


def _note_earlier_changes(adopted: list[Baseline], script: list[ScriptCode]) -> None:
    """A module that the script imported below a change was imported with that change in force."""
    order = {baseline.module: at for at, baseline in enumerate(adopted)}
    done, so_far = 0, list[tuple[Usage, dict[str, Any]]]()
    for part in script:
        for step in dis.get_instructions(part.code):
            if step.opname == "IMPORT_NAME" and step.offset < part.stop:
                names = [name for name in order if name == step.argval or name.rpartition(".")[0] == step.argval]
                if step.argval in order:
                    names = [step.argval]
                end = max([done, *(order[name] + 1 for name in names)])
                touched = _Touched([*so_far, (usage_of_statements(part.code, 0, step.offset), part.namespace)])
                earlier = {
                    (baseline.module, name): change
                    for baseline in adopted[:done]
                    for name in baseline.assumptions
                    if end > done
                    and (baseline.module, name) in touched.globals
                    and (change := change_of(baseline, name))
                }
                for baseline in adopted[done:end]:
                    baseline.earlier = earlier
                done = end
        so_far.append((part.usage_so_far(), part.namespace))
