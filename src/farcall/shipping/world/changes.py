"""Packs the edits to one global of a module, or says why they cannot travel.

Not every value that cannot travel is an obstacle. A connection that the module's own code has opened on first use is
left out, since the same code opens another on the worker. Any other is refused by name.
"""

import collections
import contextvars
import functools
import sys
import threading
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ...errors import PackError
from ...packing.inspection import nature
from ...packing.inspection.usage import usage_of
from ...packing.parts import Packed, pack
from .applying import EDITS, SETTINGS, WorldPart
from .baselines import Baseline, current_baseline
from .caches import CACHED_FUNCTION
from .edits import ASSIGNMENT, ATTRIBUTE, CONTENT, ENTRY, ITEM, Edit, Path, describe, follow
from .makeup import Makeup, makeup_of
from .owners import SCRIPT_NAMES, home_of, library_of
from .payloads import COPY, Substitutes, load_edits, pack_edits
from .script import names_that_the_script_assigns, script_code
from .statements import Action, statements_of
from .states import ABSENT

_ADVICE = "Have the module make it when it is first needed, in place of None, or assign farcall.per_worker(make)."


class Change(NamedTuple):
    """A change is all that the script has done to one global of a module, or to one place in a library."""

    # Such as "config.SCALE".
    label: str
    # The edits as plain tuples, or the settings. They hold the script's live objects, unless this is None.
    content: object
    # The part of the world that makes it on a worker, with the pickle within; or else why there is none.
    part: WorldPart | None = None
    packed: Packed | None = None
    refusal: PackError | None = None
    # By id, the objects in the pickle that another global may have too.
    held: Mapping[int, Any] = {}
    substitutes: Substitutes = types.MappingProxyType({})

    def edits(self) -> list[Edit]:
        return list(map(Edit._make, self.content)) if isinstance(self.content, list) else []

    def as_it_was(self) -> "Change":
        """This change for a later time, when its objects may have changed further."""
        return self._replace(content=None, held={}, substitutes={})

    def for_keys(self) -> object:
        return list(map(tuple, load_edits(self.part.payload))) if self.content is None and self.part else self.content

    def refuse(self) -> None:
        if self.refusal:
            raise PackError(self.refusal.reason, self.refusal.advice, self.refusal.path)


def change_of(baseline: Baseline, name: str, further: Sequence[Edit] = ()) -> Change | None:
    """None if the global has not changed, or only by values that stay the worker's own."""
    edits = [kept for edit in (*baseline.edits(name), *further) if (kept := _with_assigned_values(baseline, edit))]
    if not edits:
        return None
    label = f"{baseline.module}.{name}"
    change = packed_change(EDITS, baseline.module, label, edits)
    if change.refusal:
        stays = functools.partial(_stays, baseline, name)
        edits = [kept for edit in edits if (kept := _without_what_stays(baseline.module, edit, stays))]
        return packed_change(EDITS, baseline.module, label, edits) if edits else None
    return change


def packed_change(kind: str, module: str, label: str, edits: list[Edit]) -> Change:
    def roots() -> list[tuple[str, object]]:
        return [(describe(module, path), value) for edit in edits for path, value in _values(edit)]

    substitutes: dict[int, tuple[Any, ...]] = {}
    try:
        edits = [_detached(module, edit, substitutes) for edit in edits]
        payload, packed, met = pack_edits(edits, substitutes, roots)
    except PackError as error:
        reason = f"the script has put it there since the import of {module}, and {error.reason}"
        return Change(label, None, refusal=PackError(reason, _ADVICE, error.path or label))
    held = _shareable(met[1:], edits)
    part = WorldPart(kind, module, payload)
    return Change(label, list(map(tuple, edits)), part=part, packed=packed, held=held, substitutes=substitutes)


def change_of_settings(library: str, values: dict[str, Any]) -> Change:
    """Raises PackError if one cannot travel."""
    label = f"a setting of {library}"
    packed = pack(
        values, in_band=True, roots=lambda: [(f"the setting {key} of {library}", values[key]) for key in values]
    )
    return Change(label, values, WorldPart(SETTINGS, library, b"".join(packed.pieces)), packed._replace(pieces=[]))


def _with_assigned_values(baseline: Baseline, edit: Edit) -> Edit | None:
    """A library's object also changes by being used. So only what the user's code assigns by name is sent."""
    if edit.kind != ASSIGNMENT:
        return edit
    assigned = names_that_the_script_assigns()
    owner = functools.reduce(follow, edit.path, sys.modules[baseline.module])
    names = [name for name in edit.values if name in assigned or baseline.assigns(name)]
    values = {name: value for name in names if (value := getattr(owner, name, ABSENT)) is not ABSENT}
    return edit._replace(values=values) if values else None


def _shareable(objects: list[Any], edits: list[Edit]) -> dict[int, Any]:
    """By id: those that can change, and the functions and classes of modules that no name leads to."""
    kinds = {cls for cls in set(map(type, objects)) if makeup_of(cls) not in (Makeup.NONE, Makeup.WRAPPER)}
    found = [obj for obj in objects if type(obj) in kinds]
    counts = collections.Counter(map(id, found))
    counts.subtract(id(edit.values) for edit in edits)
    return {id(obj): obj for obj in found if counts[id(obj)] and not _is_named(obj)}


def _is_named(obj: Any) -> bool:
    if not issubclass(type(obj), type | types.FunctionType):
        return False
    return obj.__module__ in SCRIPT_NAMES or bool(home_of(obj)) or not nature.travels_by_value(obj)


def _values(edit: Edit) -> list[tuple[Path, Any]]:
    if edit.kind == CONTENT:
        return [(edit.path, edit.values)]
    return [((*edit.path, (edit.kind, key)), value) for key, value in edit.values.items()]


def _detached(module: str, edit: Edit, substitutes: dict[int, tuple[Any, ...]]) -> Edit:
    """A value that has taken the name of the one it replaces, as by `functools.wraps`, must not travel as that name.

    Its copy is added to `substitutes`, for the parts of the value that refer back to it.
    """
    if edit.kind != ATTRIBUTE:
        return edit
    values = dict(edit.values)
    for path, value in _values(edit):
        is_definition = issubclass(type(value), type | types.FunctionType) or type(value) is CACHED_FUNCTION
        if is_definition and _is_found_by_name(value, path):
            values[path[-1][1]] = _nameless_copy(value, describe(module, path))
            substitutes[id(value)] = COPY, values[path[-1][1]]
    return edit._replace(values=values)


def _is_found_by_name(definition: Any, path: Path) -> bool:
    names = str(getattr(definition, "__qualname__", "")).split(".")
    if names[-1] != path[-1][1] or definition.__module__ == "__main__":
        return False
    module = nature.module_of(definition, ".".join(names))  # One that `exec` has made may not say.
    found: Any = sys.modules.get(module)
    for name in names:
        found = getattr(found, name, None)
    return found is definition and not _is_defined_there(definition, module)


def _is_defined_there(definition: Any, module: str) -> bool:
    """Whether a worker has the same under its name: it is only being given a second name in another module."""
    name = definition.__qualname__.partition(".")[0]
    if baseline := current_baseline(module):
        path = tuple((ATTRIBUTE, part) for part in definition.__qualname__.split("."))
        return name not in baseline.assumptions and baseline.state(name).former(path) is definition
    return type(definition) is not CACHED_FUNCTION and _was_written_in(definition, module)


def _was_written_in(definition: Any, module: str) -> bool:
    """Or in another module of that library, as the wrapper is that one of its decorators has made."""
    return isinstance(definition, type) or library_of(str(definition.__globals__.get("__name__"))) == library_of(module)


def _nameless_copy(definition: Any, label: str) -> object:
    if type(definition) is CACHED_FUNCTION:
        return functools.lru_cache(**definition.cache_parameters())(definition.__wrapped__)
    if type(definition) is not types.FunctionType:
        raise PackError("this class has the name of one that a worker's module has, or lacks", _ADVICE, label)
    code, space = definition.__code__, definition.__globals__
    copy = types.FunctionType(code, space, definition.__name__, definition.__defaults__, definition.__closure__)
    copy.__kwdefaults__, copy.__module__ = definition.__kwdefaults__, definition.__module__
    copy.__qualname__, copy.__doc__ = definition.__qualname__, definition.__doc__
    vars(copy).update(vars(definition))
    return copy


def _without_what_stays(module: str, edit: Edit, stays: Callable[[Path], bool]) -> Edit | None:
    if edit.kind == CONTENT:
        if not isinstance(edit.values, dict):
            return edit
        by_item = edit._replace(kind=ITEM)
        kept = _without_what_stays(module, by_item, stays)
        return edit if kept and len(kept.values) == len(edit.values) else kept
    values = {path[-1][1]: value for path, value in _values(edit) if not stays(path) or can_travel(value)}
    return edit._replace(values=values) if values or edit.removed else None


def _stays(baseline: Baseline, name: str, path: Path) -> bool:
    """Whether the value at `path`, if it cannot travel, is one that the module has made for itself."""
    if path[-1][0] == ENTRY:
        return True
    key, state = path[-1][1], baseline.state(name)
    former = state.former(path)
    owner: Any = functools.reduce(follow, path[:-1], sys.modules[baseline.module])
    value = follow(owner, path[-1])
    assumption = baseline.assumptions.get(name)
    # It is still the object that the import made, and may have opened a connection since.
    if value is former and not (assumption and key in assumption.assigned):
        return True
    if type(owner) is contextvars.ContextVar:
        return "set" in usage_of(baseline.code).names
    if former is ABSENT and isinstance(owner, threading.local):  # Each thread starts without it.
        former = None
    if path[-1][0] == ITEM and isinstance(owner, dict) and _is_a_cache(baseline, path[-2][1]):
        return True
    if former is ABSENT:
        return type(getattr(type(owner), str(key), None)) is functools.cached_property
    if former is not None and not (assumption and baseline.literals.get(name, ABSENT) is None):
        return False
    makers = [baseline, current_baseline(getattr(owner if isinstance(owner, type) else type(owner), "__module__", ""))]
    return any(maker and maker.assigns(key) for maker in makers) and key not in names_that_the_script_assigns()


def _is_a_cache(baseline: Baseline, table: object) -> bool:
    """Return whether the module fills the dict of that name as it needs to, and the script puts nothing in it."""
    statements = (
        each for part in script_code() for code in nature.nested_code(part.code) for each in statements_of(code)
    )
    writes = (each for each in statements if each.action in (Action.SET_ITEM, Action.CHANGE))
    return table in baseline.caches and not any(each.names[-1] == table for each in writes)


def can_travel(value: object) -> bool:
    try:
        pack(value)
    except PackError:
        return False
    return True
