"""Packs the script's patches to libraries: the places that hold its code, and those to which its code writes."""

import functools
import sys
import types
from collections.abc import Callable, Container
from typing import Any, NamedTuple

from ...packing.inspection import nature
from ...packing.inspection.places import WatchedPlaces
from ...packing.inspection.unchanged import watch
from ...packing.state import attributes_of
from .applying import PATCH
from .changes import Change, can_travel, packed_change
from .edits import ASSIGNMENT, ATTRIBUTE, ITEM, Edit, Path, describe
from .makeup import digest_of_pickle
from .owners import library_of
from .patches import Sweeper, is_users_code
from .reach import SUBCLASSES, GlobalName, Links
from .script import script_code
from .states import ABSENT, rebinding, whole_content
from .subclasses import derived_classes
from .writes import ScriptWrites, WrittenPlace, mocked_places


class PackedPatch(NamedTuple):
    """Holds one patch to a library in the form in which it is sent, with what is needed to keep watching it."""

    module: str
    change: Change
    # What its value can reach, and where a change to it would show.
    links: frozenset[GlobalName]
    places: WatchedPlaces
    # If the script's code is known to write it.
    place: WrittenPlace | None = None

    def is_made_again(self, reached: Container[GlobalName], assigned: Container[str]) -> bool:
        """Whether the code that workers run writes there too. It has `reached` globals, and `assigned` names."""
        return bool(self.place and self.place.step and (self.place.writer in reached or self.place.step[1] in assigned))


class PatchFinder:
    """Finds the patches for one executor, again and again. It reads the script anew only when more of it has run."""

    def __init__(self) -> None:
        self._sweeper = Sweeper()
        self._read_from: object = None
        self._writes = ScriptWrites([])

    def patches(self, used: set[str], is_wanted: Callable[[str], bool]) -> list[PackedPatch]:
        """Those of the modules for which `is_wanted` is true, when tasks have `used` these libraries."""
        script = script_code()
        if (source := ([(part.code, part.stop) for part in script], len(sys.modules))) != self._read_from:
            self._read_from, self._writes = source, ScriptWrites(script)
        places = [*self._writes.so_far, *mocked_places(script)]
        written = {(id(place.namespace()), place.step) for place in places if place.step}
        found = [patch for place in places if is_wanted(place.module) and (patch := _of_place(place))]
        # A value goes with all that it holds, and a worker may have no such object until then.
        sent = [patch.place for patch in found if patch.place]
        whole = {(place.module, (*place.path, place.step)) for place in sent if place.step}
        found = [patch for patch in found if not _lies_within(patch.place, whole)]
        for swept in self._sweeper.patches(used):
            if is_wanted(swept.module) and (id(swept.namespace), swept.path[-1]) not in written:
                label, edit = describe(swept.module, swept.path), rebinding(swept.path, swept.value)
                found.append(_of_value(swept.module, label, edit, swept.value))
                found[-1].places.entries.append((swept.namespace, swept.path[-1][1]))
        if SUBCLASSES in used:
            found.append(_of_subclasses())
        return list({patch.change.label: patch for patch in found}.values())

    def places(self) -> WatchedPlaces:
        """Where the script's code writes, or is yet to."""
        places = WatchedPlaces()
        for place in self._writes.all:
            _watch_place(place, places)
        return places


def _of_subclasses() -> PackedPatch:
    """A worker keeps the classes in an attribute of `sys`, which every process has."""
    classes, places = derived_classes()
    edit = rebinding(((ATTRIBUTE, "_farcall_subclasses"),), classes)
    patch = _of_value("sys", "the classes that __subclasses__() lists", edit, classes)
    patch.places.add(places)
    return patch._replace(module=SUBCLASSES)


def _lies_within(place: WrittenPlace | None, others: Container[tuple[str, Path]]) -> bool:
    return bool(place and any((place.module, place.path[: end + 1]) in others for end in range(len(place.path))))


def _watch_place(place: WrittenPlace, places: WatchedPlaces) -> None:
    if not place.step:
        places.add_nested(place.owner)
    elif place.step[0] == ASSIGNMENT:
        places.readers.append(functools.partial(_pickle_behind_a_setter, place))
    elif place.step[0] == ITEM or issubclass(type(place.owner), type | types.ModuleType):
        places.entries.append((place.namespace(), place.step[1]))
    else:
        places.add_container(place.namespace())


def _pickle_behind_a_setter(place: WrittenPlace) -> object:
    """A getter may make an equal object anew each time."""
    value = place.value()
    return repr(value) if type(value) in nature.ATOMS else digest_of_pickle(value)


def _of_place(place: WrittenPlace) -> PackedPatch | None:
    if not place.step:
        return _of_container(place)
    path = (*place.path, place.step)
    value = place.value()
    if (value is ABSENT and not place.may_be_absent) or _is_the_librarys_own(value, place):
        return None
    patch = _of_value(place.module, describe(place.module, path), rebinding(path, value), value)
    _watch_place(place, patch.places)
    return patch._replace(place=place)


def _is_the_librarys_own(value: Any, place: WrittenPlace) -> bool:
    """Whether it is the function or class that the library defines there, as when a patch has been undone."""
    if not issubclass(type(value), type | types.FunctionType | types.BuiltinFunctionType) or not place.step:
        return False
    name = describe(place.module, (*place.path, place.step))
    if name != f"{value.__module__}.{value.__qualname__}":
        return False
    author = value.__globals__.get("__name__") if type(value) is types.FunctionType else value.__module__
    return library_of(str(author)) == library_of(place.module)


def _of_value(module: str, label: str, edit: Edit, value: object) -> PackedPatch:
    places = WatchedPlaces()
    is_unchanged = watch(value)  # First, so that a change by another thread meanwhile is noticed.
    change = packed_change(PATCH, module, label, [edit])
    if is_unchanged:
        places.readers.append(lambda: is_unchanged() or object())
    elif change.part:
        places.readers.append(lambda: packed_change(PATCH, module, label, [edit]).part == change.part or object())
    return PackedPatch(module, change, frozenset(Links().add_object(value).found if change.part else ()), places)


def _of_container(place: WrittenPlace) -> PackedPatch:
    """Which entries are the script's is not known, so all go. A worker keeps the others that it has in a table."""
    label, content = describe(place.module, place.path), place.owner.copy()
    edit = Edit(place.path, ITEM, dict(content)) if isinstance(content, dict) else whole_content(place.path, content)
    change = packed_change(PATCH, place.module, label, [edit])
    if change.refusal and isinstance(content, dict):
        content = {key: value for key, value in content.items() if _holds_users_code(value) or can_travel(value)}
        change = packed_change(PATCH, place.module, label, [edit._replace(values=content)])
    return PackedPatch(place.module, change, frozenset(Links().add_object(content).found), WatchedPlaces(), place)


def _holds_users_code(value: object) -> bool:
    return is_users_code(value) or (
        nature.is_plain(type(value)) and any(map(is_users_code, attributes_of(value).values()))
    )
