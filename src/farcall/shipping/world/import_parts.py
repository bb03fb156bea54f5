"""Turns the records of the client's imports into a part of the world, and into what counts in a journal's keys.

`circumstances` makes those records. Workers need them to repeat an import, and a journal needs them because a module
that was imported in other circumstances may hold other values.
"""

import contextlib
import os
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ...errors import PackError
from ...packing.parts import Packed, pack
from ...system.working_folder import working_folder
from . import libraries
from .applying import CHECKSUMS, CIRCUMSTANCES, WorldPart
from .baselines import baselines, current_baseline
from .circumstances import Circumstances, ImportRecord, records
from .graph import LinkState
from .makeup import only_reports
from .owners import is_users_class, namespace_of
from .reach import ARGUMENTS, IMPORT, GlobalName
from .reenacting import ClientsImport
from .states import state_fields
from .unseen_draws import checksum
from .variables import FIRST_FOLDER

Reached = Mapping[GlobalName, LinkState]
AT_IMPORT = "@"


class Confirmation(NamedTuple):
    """Wraps a value that counts only in keys of the present format, since earlier results were right without it."""

    value: object


def forerunners(modules: Iterable[str], plug_ins: Iterable[tuple[str, str | None]]) -> dict[str, list[str]]:
    """For each of `modules` and of their forerunners: the modules that had added to the same table before it did.

    A worker imports those first, in the client's order, so that the same one has the last word.
    """
    extending: dict[str, set[str]] = {}
    for module, extends in plug_ins:
        if extends:
            extending.setdefault(extends, set()).add(module)
    tables = [names for baseline in list(baselines.values()) for names in list(baseline.extended_by.values())]
    groups = [group & records.keys() for group in (*extending.values(), *tables) if len(group) > 1]
    found: dict[str, list[str]] = {}
    pending = [module for module in modules if module in records]
    while groups and pending:
        if (module := pending.pop()) not in found:
            others = set[str]().union(*(group for group in groups if module in group))
            earlier = [other for other in others if _was_imported_before(other, module)]
            found[module] = in_import_order(earlier)
            pending += earlier
    return {module: earlier for module, earlier in found.items() if earlier}


def _was_imported_before(other: str, module: str) -> bool:
    """Of an import that was not seen only the end is known, so a module that it names may have been within it."""
    baseline = baselines.get(module)
    is_named = baseline and not baseline.was_seen and other.rpartition(".")[2].encode() in baseline.text
    return records[other].ended < records[module].started and not (is_named or other.startswith(f"{module}."))


def in_import_order(modules: Iterable[str]) -> list[str]:
    return sorted(modules, key=lambda module: (records[module].started if module in records else -1, module))


def part_for(used: Collection[str], earlier: Mapping[str, list[str]]) -> WorldPart:
    """The circumstances of all imports. Only those of the `used` modules come with the files that they have read."""
    payload = {}
    for module, record in _current(list(records)):
        sequels = [(line, other, _plain(changes)) for line, other, changes in record.sequels]
        files = list(map(tuple, record.files)) if module in used else []
        told = ClientsImport(
            start=_plain(record.start),
            sequels=sequels,
            files=files,
            entropy=record.entropy,
            was_seen=record.was_seen,
            forerunners=earlier.get(module, []),
        )
        payload[module] = tuple(told)
    return WorldPart(CIRCUMSTANCES, "", payload)


def checksum_parts(reached: Reached) -> list[WorldPart]:
    """For the modules that were imported before farcall: how a worker can tell that it has drawn other numbers."""
    unseen = {module: record for module, record in _current(list(records)) if not record.was_seen}
    found: dict[str, dict[str, int]] = {}
    for module, name in sorted(_used_globals(reached, unseen)):
        baseline, known = current_baseline(module), unseen[module].checksums
        if baseline and name not in known:
            is_as_imported = name not in baseline.literals and not baseline.edits(name)
            known[name] = checksum(baseline.value(name)) if is_as_imported else 0
        if known.get(name):
            found.setdefault(module, {})[name] = known[name]
    return [WorldPart(CHECKSUMS, module, checksums) for module, checksums in found.items()]


def for_keys(reached: Reached, uses_library: Callable[[str], bool]) -> Iterator[tuple[str, object]]:
    """What the imports that a task can reach have depended on, and no other part of its key has. Each has a label."""
    imported = dict(_current(module for module, name in reached if name == IMPORT))
    folder, loaded = working_folder(), libraries.loaded()
    settings = {name: libraries.changed(name) for name in loaded if name in libraries.ever_changed and imported}
    for module, record in imported.items():
        start, when = record.start, f"at the import of {module}"
        if ARGUMENTS in reached and start.argv is not None and start.argv[1:] != sys.argv[1:]:
            yield f"sys.argv {when}", start.argv[1:]
        if start.folder and start.folder not in (folder, FIRST_FOLDER):
            yield f"the working folder {when}", start.folder.removeprefix(f"{FIRST_FOLDER}{os.sep}")
        for name, now in settings.items():
            if (then := (start.settings or {}).get(name, {})) != now and uses_library(name):
                yield f"a setting of {name} {when}", then or Confirmation(then)
        for file in record.files:
            if file.digest:
                yield f"the file {file.from_module} {when}", Confirmation(file.digest)
    drawn = {module: record for module, record in imported.items() if record.has_drawn or record.entropy}
    for module, name in _used_globals(reached, drawn):
        if baseline := current_baseline(module):
            data = _data_in(baseline.state(name).value, set(), with_generators=not drawn[module].entropy)
            if data is not None:
                is_known = not drawn[module].depends_on_earlier_draws
                yield f"{module}.{name}, of a module that draws on import", Confirmation(data) if is_known else data


def _current(modules: Iterable[str]) -> Iterator[tuple[str, ImportRecord]]:
    for module in modules:
        if (record := records.get(module)) and record.namespace is namespace_of(sys.modules.get(module)):
            yield module, record


def _plain(circumstances: Circumstances) -> tuple[Any, ...]:
    if not circumstances.settings:
        return tuple(circumstances)
    settings = {}
    for library, values in circumstances.settings.items():
        with contextlib.suppress(PackError):  # It is refused by name if it is still in force at a call.
            settings[library] = b"".join(pack(values, in_band=True).pieces)
    return tuple(circumstances._replace(settings=settings))


def _used_globals(reached: Reached, modules: Collection[str]) -> set[GlobalName]:
    """The globals of `modules` that tasks can reach, or that the import of another module has used."""
    if not modules:
        return set()
    found = {link for link in reached if not link[1].startswith(AT_IMPORT)}
    for (importer, name), state in reached.items():
        if name == IMPORT:
            pending, seen = list(state.links), set(state.links)
            for link in pending:
                if link[1].startswith(AT_IMPORT):
                    pending += reached[link].links - seen
                    seen |= reached[link].links
            found.update((module, each.removeprefix(AT_IMPORT)) for module, each in seen if module != importer)
    return {link for link in found if link[0] in modules and not link[1].startswith("<")}


def _data_in(value: Any, seen: set[int], *, with_generators: bool) -> object:
    """The value without its code and without what cannot travel, or None if nothing is left."""
    if id(value) in seen or type(value) is object or namespace_of(value) or only_reports(type(value)):
        return None
    seen.add(id(value))
    if type(value) is types.FunctionType:
        cells = [state_fields(cell).get("cell_contents") for cell in value.__closure__ or ()]
        parts = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values(), *cells]
    elif issubclass(type(value), type):
        parts = list(state_fields(value).values()) if is_users_class(value) else []
    elif (packed := _packed(value)) and (with_generators or not packed.generators):
        return value
    elif isinstance(value, dict | list | tuple):
        parts = list(value.values() if isinstance(value, dict) else value)
    else:
        parts = list(state_fields(value).values()) if is_users_class(type(value)) else []
    found = [_data_in(part, seen, with_generators=with_generators) for part in parts]
    return [data for data in found if data is not None] or None


def _packed(value: object) -> Packed | None:
    try:
        return pack(value)
    except PackError:
        return None
