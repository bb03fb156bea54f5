"""Tells the user's own files from those that are installed, which workers are expected to have."""

import os
import re
import sys

_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_SYSTEM_FOLDERS = tuple(
    os.path.join(prefix, name, "")
    for prefix in {"/", "/usr", "/usr/local", sys.prefix, sys.base_prefix, sys.base_exec_prefix}
    for name in ("lib", "lib32", "lib64")
)
_ON_WINDOWS = [
    os.path.join(*folder, "")
    for folder in ([os.environ.get("SYSTEMROOT", "C:\\Windows")], [sys.base_prefix, "DLLs"], [sys.prefix, "Library"])
    if sys.platform == "win32"
]
_INSTALLED_FOLDERS = tuple(
    map(os.path.normcase, (*_SYSTEM_FOLDERS, os.path.join(_STANDARD_LIBRARY, ""), "/nix/store/", *_ON_WINDOWS))
)
_SITE, _DIST = f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}"


def is_installed(path: str) -> bool:
    path = os.path.normcase(path)
    return path.startswith(_INSTALLED_FOLDERS) or _SITE in path or _DIST in path


def own_libraries(path: str) -> list[str]:
    """The shared library at `path` and those near it that it links to, leaving out installed ones."""
    found = [os.path.abspath(path)] if os.sep in path and _is_own_file(os.path.abspath(path)) else []
    for library in found:
        found += [other for other in _linked(library) if other not in found and _is_own_file(other)]
    return found


def _is_own_file(path: str) -> bool:
    return os.path.isfile(path) and not is_installed(path) and not is_installed(os.path.realpath(path))


def _linked(library: str) -> list[str]:
    """Reads names and `$ORIGIN` search paths from the dynamic string table, near the start of the file."""
    try:
        with open(library, "rb") as file:
            head = file.read(8 << 20)
    except OSError:
        return []
    folders = [b"", *re.findall(rb"\$(?:ORIGIN|\{ORIGIN\})([\w./+-]*)", head)]
    names = re.findall(rb"\0(lib[\w.+-]+\.so[\d.]*)(?=\0)", head)
    here = os.path.dirname(library)
    paths = (f"{here}/{folder.decode()}/{name.decode()}" for name in names for folder in folders)
    return list(dict.fromkeys(map(os.path.normpath, paths)))
