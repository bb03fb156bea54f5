"""Encodes and decodes bundles, the bytes in which files travel: a header in JSON, and then the files' contents."""

import json
import os
from typing import NamedTuple

from ..errors import UnpackError
from ..system.foreign_paths import from_windows, is_from_windows

_LENGTH_SIZE = 8


class File(NamedTuple):
    """One file of a bundle."""

    path: str  # Absolute, on the sender
    content: bytes | memoryview | None  # None if the worker is to read the original
    is_executable: bool = False


class Layout(NamedTuple):
    """What a bundle's files are for. All paths are the sender's."""

    # Bundles of one tree are unpacked side by side, so that relative paths between them hold.
    tree: str
    # Name -> (its file, or None for a namespace package; its folders, if it is a package)
    modules: dict[str, tuple[str | None, list[str]]]
    folders: list[str]
    import_archives: list[str]
    # An entry of `files=` as it was given -> its path
    listed: dict[str, str]
    # Another path of a file or folder, through a link -> the path under which it is sent
    aliases: dict[str, str]
    # The name of an editable install -> its metadata
    distributions: dict[str, str]
    # What `~` means, wherever a task runs.
    home: str

    @classmethod
    def empty(cls, tree: str) -> "Layout":
        return cls(tree, {}, [], [], {}, {}, {}, os.path.expanduser("~"))


def encode(layout: Layout, files: list[File]) -> bytes:
    entries = [(path, None if content is None else len(content), mode) for path, content, mode in files]
    header = json.dumps([layout, entries]).encode()
    contents = [file.content for file in files if file.content is not None]
    return b"".join([len(header).to_bytes(_LENGTH_SIZE), header, *contents])


def decode(data: bytes | memoryview) -> tuple[Layout, list[File]]:
    """Return what a bundle holds. Raises `UnpackError` if it is damaged, or names a path outside its own folder."""
    view = memoryview(data).cast("B")
    position = _LENGTH_SIZE + int.from_bytes(view[:_LENGTH_SIZE])
    files = []
    try:
        fields, entries = json.loads(bytes(view[_LENGTH_SIZE:position]))
        layout = Layout(*fields)
        for path, size, is_executable in entries:
            files.append(File(path, None if size is None else view[position : position + size], is_executable))
            position += size or 0
    except (ValueError, TypeError) as error:
        raise UnpackError(f"a bundle of the user's files is damaged: {error}") from error
    if position != len(view):
        raise UnpackError(f"a bundle of the user's files has {len(view)} bytes instead of {position}")
    if is_from_windows(layout.home):
        layout, files = _translated(layout), [file._replace(path=from_windows(file.path)) for file in files]
    if not layout.tree.isalnum():
        raise UnpackError(f"a bundle names the folder {layout.tree!r}, which is not one of its own")
    for path in [*(file.path for file in files), *layout.folders]:
        if not os.path.isabs(path) or os.pardir in path.split(os.sep):
            raise UnpackError(f"a bundle names the path {path!r}, which could lead out of its folder")
    return layout, files


def _translated(layout: Layout) -> Layout:
    here = from_windows
    return layout._replace(
        modules={name: (file and here(file), list(map(here, some))) for name, (file, some) in layout.modules.items()},
        folders=list(map(here, layout.folders)),
        import_archives=list(map(here, layout.import_archives)),
        listed={here(given): here(path) for given, path in layout.listed.items()},
        aliases={here(alias): here(path) for alias, path in layout.aliases.items()},
        home=here(layout.home),
    )
