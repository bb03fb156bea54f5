"""Puts a bundle to use on a worker, and finds the entries of `files=`.

A worker that already sees the same files at the same paths uses them in place. Any other unpacks copies, in a tree that
mirrors the sender's paths, so that relative paths between the files still hold.
"""

import contextlib
import copy
import importlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ..errors import UnpackError
from ..packing import copied_paths
from ..packing.pickler import this_process
from ..packing.relocation import for_a_while, relocate
from ..system import disk
from ..system.files import atomic_write, read_file
from ..system.foreign_paths import below_root, from_windows
from ..system.validation import path_text
from . import bundles
from .importing import finder
from .world.applying import MARK, world

if TYPE_CHECKING:
    from pathlib import Path

# A name that `locate` accepts -> the places that it may mean.
_listed: dict[str, list[str]] = {}


def activate_all(names: Sequence[str], active: list[str], folder: str) -> None:
    """Put to use a batch's bundles, which are in `folder`. `active` lists those in use, and is updated.

    The script's world then waits for `world.settle`, which may import the user's code.
    """
    if names != active:
        gone = world.keep_only(names)
        active[:] = [name for name in active if name not in gone]
        for name in names:
            if name not in active:
                data = bytes(read_file(os.path.join(folder, name)))
                if data.startswith(MARK):
                    world.add(name, data)
                else:
                    activate(data, folder)
                active.append(name)


def activate(bundle_data: bytes | memoryview, folder: str) -> None:
    """Make a bundle's modules importable and its files findable. Other processes may share `folder`."""
    if bytes(bundle_data[: len(MARK)]) == MARK:
        world.add(object(), bundle_data)
        world.settle()
        return
    layout, files = bundles.decode(bundle_data)
    place: Callable[[str], str]
    if all(map(_is_here, files)) and all(map(os.path.isdir, layout.folders)):
        place = str
    else:
        place = _unpack(layout, files, os.path.join(os.path.abspath(folder), layout.tree))
        for original in [*layout.folders, *(file.path for file in files)]:
            relocate(original, place(original))
        for alias, original in layout.aliases.items():
            relocate(alias, place(original))
    if layout.modules:
        for path, content, _ in files:
            if path.endswith(".py") and content is not None:
                finder.sources[place(path)] = bytes(content)
                if place is not str:
                    finder.originals[os.path.realpath(place(path))] = path
                if copied_paths.is_in_project(path):
                    finder.in_copy[place(path)] = copied_paths.in_copy(path)
            elif copied_paths.is_in_project(path) and ".so." in f"{os.path.basename(path)}.":
                finder.libraries[copied_paths.in_copy(path)] = place(path)
    for name, (file, folders) in layout.modules.items():
        finder.add(name, file and place(file), list(map(place, folders)))
    finder.distributions.update(layout.distributions)
    sys.path[:0] = map(place, layout.import_archives)
    listed = {
        given: copied_paths.in_copy(path) if copied_paths.is_in_project(path) else place(path)
        for given, path in layout.listed.items()
    }
    make_locatable(listed, layout.home)
    importlib.invalidate_caches()


@contextlib.contextmanager
def borrowed(bundles_data: Sequence[bytes], folder: str) -> Iterator[None]:
    """Within, this process imports the bundles' modules in place of its own."""
    code = [data for data in bundles_data if not data.startswith(MARK)]
    names = tuple(f"{name}." for data in code for name in bundles.decode(data)[0].modules)

    def take_out() -> dict[str, Any]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if f"{name}.".startswith(names)}

    own = take_out()
    shipped, listed, search_path = copy.deepcopy((vars(finder), _listed, sys.path))
    try:
        with for_a_while(), world.borrowed():
            for data in bundles_data:
                activate(data, folder)
            yield
    finally:
        take_out()
        sys.modules.update(own)
        vars(finder).update(shipped)
        _listed.clear()
        _listed.update(listed)
        sys.path[:] = search_path


def _is_here(file: bundles.File) -> bool:
    if file.content is None:
        if not os.access(file.path, os.R_OK):
            raise UnpackError(f"{file.path} is too large to send, and {this_process()} cannot read it")
        return True
    try:
        if not os.path.isfile(file.path) or os.path.getsize(file.path) != len(file.content):
            return False
        with open(file.path, "rb") as original:
            return original.read() == bytes(file.content)
    except OSError:
        return False


def _unpack(layout: bundles.Layout, files: list[bundles.File], root: str) -> Callable[[str], str]:
    def place(path: str) -> str:
        return os.path.join(root, below_root(path))

    for folder in {*layout.folders, *(os.path.dirname(file.path) for file in files)}:
        os.makedirs(place(folder), exist_ok=True)
    for file in files:
        if os.path.lexists(place(file.path)):
            continue
        # The draft lies outside the tree, where a task that lists a folder cannot see it.
        with atomic_write(place(file.path), stem=root) as draft:
            if file.content is None:
                _is_here(file)
                disk.link(file.path, draft)
            else:
                draft.write_bytes(file.content)
                draft.chmod(0o700 if file.is_executable else 0o600)
    return place


def make_locatable(listed: dict[str, str], home: str) -> None:
    """Let `locate` find each path of `listed` by its key, with `~` or `home`, and by that key's base name."""
    by_base_name: dict[str, list[str]] = {}
    for path in dict.fromkeys(listed.values()):
        by_base_name.setdefault(os.path.basename(path), []).append(path)
    _listed.update(by_base_name)
    for given, path in listed.items():
        name, home = os.path.normpath(given), os.path.join(home, "")
        whole = home + name[2:] if name.startswith(f"~{os.sep}") else name
        short = f"~{os.sep}{whole.removeprefix(home)}" if whole.startswith(home) else name
        _listed.update({spelling: [path] for spelling in (name, whole, short)})


def listed_in_project() -> set[str]:
    """Return the client's paths of the entries of `files=` that belong in this process's copy of the project."""
    places = (place for places in _listed.values() for place in places)
    return {copied_paths.at_home(place) for place in places if copied_paths.is_in_copy(place)}


def locate(name: str | os.PathLike[str]) -> "Path":
    """Where an entry of `Executor(files=...)` is in this process, or a path under a listed folder.

    `name` is the entry as it was given, or its base name.
    """
    from pathlib import Path  # Slow to import, and every worker imports this module.

    text = path_text("name", name)
    wanted = Path(
        os.path.normpath(from_windows(text) if "\\" in text and text not in _listed and os.sep == "/" else text)
    )
    for entry in (wanted, *wanted.parents):
        below = wanted.relative_to(entry)
        places = [] if os.pardir in below.parts else _listed.get(str(entry), [])
        found = [path for place in places if (path := Path(place, below)).exists()]
        if len(found) == 1:
            return found[0]
        if found:
            raise FileNotFoundError(
                f"{os.fspath(name)!r} fits {len(found)} entries of files=; give its path as it was listed"
            )
    known = ", ".join(map(repr, sorted(_listed))) or "nothing"
    raise FileNotFoundError(
        f"{os.fspath(name)!r} is not in Executor(files=...), nor in a folder listed there. Listed: {known}"
    )
