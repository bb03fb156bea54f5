"""Keeps what globals have in common: an object that the script has put in two places, or an array and its views.

Each change is packed by itself, which would give a worker a copy for each. So changes that have something in common are
packed again as one, and an object that an import has made is sent as the path to the worker's own.
"""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...packing.views.kinds import kind_of
from .applying import EDITS, PLUG_IN, WorldPart
from .baselines import current_baseline
from .changes import Change
from .edits import CONTENT, MODULE, Edit, Path
from .graph import LinkState
from .payloads import ORIGINAL, VIEW, pack_edits
from .reach import GlobalName
from .states import is_replaced


class _Original(NamedTuple):
    """An original is an object that is still where an import has put it, so that a worker has its own."""

    owner: GlobalName
    path: Path
    obj: Any


class _Group(NamedTuple):
    """Holds changes that must be packed as one, and what stands for the originals that they hold or view."""

    changes: list[Change]
    substitutes: dict[int, tuple[Any, ...]]
    owners: set[GlobalName]


class Joiner:
    """Gives the changes to send, for one executor. It remembers the latest, so that nothing is packed twice."""

    def __init__(self) -> None:
        self._states: list[LinkState] = []
        self._answer: list[Change] = []
        self._joined: dict[object, tuple[_Group, list[Change]]] = {}

    def changes(self, reached: dict[GlobalName, LinkState]) -> list[Change]:
        states = list(reached.values())
        if list(map(id, states)) != list(map(id, self._states)):
            known, self._joined = self._joined, {}
            for group in _groups(reached):
                key = tuple(map(id, group.changes)), frozenset(group.substitutes), frozenset(group.owners)
                self._joined[key] = known.get(key) or (group, _joined(group))
            replaced = {id(change) for group, _ in self._joined.values() for change in group.changes}
            alone = [each.change for each in states if each.change and id(each.change) not in replaced]
            self._answer = [*alone, *(change for _, joined in self._joined.values() for change in joined)]
            self._states = states
        return self._answer


def described(reached: dict[GlobalName, LinkState]) -> Iterator[tuple[str, object]]:
    """For a journal's keys: which of these globals have something in common, after a label."""
    for group in _groups(reached):
        labels = sorted({*(change.label for change in group.changes), *map(".".join, group.owners)})
        yield f"what {' and '.join(labels)} have in common", True


def _groups(reached: dict[GlobalName, LinkState]) -> list[_Group]:
    changes = [each.change for each in reached.values() if each.change and each.change.held]
    if not changes:
        return []
    held = {key: obj for change in changes for key, obj in change.held.items()}
    originals = dict(_originals(reached, set(held)))
    stand_ins = {key: (found, _reference(found)) for key, found in originals.items()}
    stand_ins |= _views_of_originals(reached, [obj for key, obj in held.items() if key not in originals])
    memory = _shared_memory([obj for key, obj in held.items() if key not in stand_ins])
    groups: list[tuple[set[int], list[Change]]] = []
    for change in changes:
        own = change.held.keys() - stand_ins.keys()
        marks = own | {memory[key] for key in own & memory.keys()}
        members = [change]
        apart = []
        for other_marks, others in groups:
            if marks.isdisjoint(other_marks):
                apart.append((other_marks, others))
            else:
                marks, members = marks | other_marks, others + members
        groups = [*apart, (marks, members)]
    found = []
    for _, members in groups:
        used = {key: stand_ins[key] for change in members for key in change.held.keys() & stand_ins.keys()}
        if used or len(members) > 1:
            substitutes = {id(original.obj): _reference(original) for original, _ in used.values()}
            substitutes |= {key: substitute for key, (_, substitute) in used.items()}
            found.append(_Group(members, substitutes, {original.owner for original, _ in used.values()}))
    return found


def _originals(reached: dict[GlobalName, LinkState], wanted: set[int] | None) -> Iterator[tuple[int, _Original]]:
    """Yield the originals with one of these ids, or else all arrays. Of an object's places, the nearest comes last."""
    for (module, name), each in reversed(reached.items()):
        baseline = current_baseline(module)
        if not baseline or not each.places.entries or (each.change and each.change.refusal):
            continue
        state = baseline.state(name)
        edits = each.change.edits() if each.change else []
        objects = state.arrays() if wanted is None else state.find(wanted)
        for path, obj in objects:
            if not is_replaced(path, edits):
                yield id(obj), _Original((module, name), path, obj)


def _reference(original: _Original) -> tuple[Any, ...]:
    module, name = original.owner
    baseline = current_baseline(module)
    return ORIGINAL, module, original.path, sorted(baseline.extended_by.get(name, ()) if baseline else ())


def _views_of_originals(
    reached: dict[GlobalName, LinkState], objects: list[Any]
) -> dict[int, tuple[_Original, tuple[Any, ...]]]:
    """By id, the arrays among `objects` that lie within an original: that, and the view to make of it."""
    ndarray = getattr(sys.modules.get("numpy"), "ndarray", None)
    views = [obj for obj in objects if type(obj) is ndarray and obj.base is not None and not obj.dtype.hasobject]
    if not views:
        return {}
    from ...packing.views.numpy import extent_of

    found = {}
    for _, original in _originals(reached, None):
        if type(original.obj) is ndarray and original.obj.flags.forc and (whole := extent_of(original.obj)):
            start, stop = whole.bounds()
            for view in views:
                if (part := extent_of(view)) and start <= part.bounds()[0] and part.bounds()[1] <= stop:
                    place = part.address - start, part.shape, part.strides, part.is_writable
                    found[id(view)] = original, (VIEW, original.obj, view.dtype, *place)
    return found


def _shared_memory(objects: list[Any]) -> dict[int, int]:
    """By id, for each of the arrays and tensors that overlap: the id of one that stands for them all."""
    kinds = {cls: kind for cls in set(map(type, objects)) if (kind := kind_of(cls))}
    if not kinds:
        return {}
    from ...packing.views.extents import Extent, overlapping

    viewers: dict[Extent, list[int]] = {}
    for obj in objects:
        kind = kinds.get(type(obj))
        if kind and any(view is obj for view in kind.views_in(obj)) and (extent := kind.extent_of(obj)):
            viewers.setdefault(extent, []).append(id(obj))
    groups = overlapping([extent for extent, keys in viewers.items() for _ in keys])
    return {key: viewers[group[0]][0] for group in groups for extent in group for key in viewers[extent]}


def _joined(group: _Group) -> list[Change]:
    """One change to the first module, and for each other module one that has a worker import the first after it."""
    modules = [change.part.module for change in group.changes if change.part]
    edits = []
    for module, change in zip(modules, group.changes, strict=True):
        for edit in change.edits():
            edits.append(_moved(edit, group, () if module == modules[0] else ((MODULE, module),)))
    substitutes = {key: value for change in group.changes for key, value in change.substitutes.items()}
    payload, packed, _ = pack_edits(edits, substitutes | group.substitutes)
    packed.modules.update(modules, (module for module, _ in group.owners))
    label = " and ".join(change.label for change in group.changes)
    others = [WorldPart(PLUG_IN, module, modules[0]) for module in dict.fromkeys(modules) if module != modules[0]]
    return [Change(label, None, part, packed) for part in (WorldPart(EDITS, modules[0], payload), *others)]


def _moved(edit: Edit, group: _Group, start: Path) -> Edit:
    # The new content of an array is the array itself, which must not be sent as the path to the worker's.
    is_its_own_content = edit.kind == CONTENT and id(edit.values) in group.substitutes
    return edit._replace(path=(*start, *edit.path), values=edit.values.copy() if is_its_own_content else edit.values)
