"""A Windows client's paths on other systems, where `C:\\a\\b` is known as `/C:/a/b`."""

import os
import re
import sys

_DRIVE = re.compile(r"[A-Za-z]:[\\/]|\\\\")


def is_from_windows(path: str) -> bool:
    """Whether it is an absolute path of Windows, and this is another system."""
    return sys.platform != "win32" and bool(_DRIVE.match(path))


def from_windows(path: str) -> str:
    spelled = path.replace("\\", "/")
    return spelled if not _DRIVE.match(path) else f"/UNC:{spelled[1:]}" if spelled[0] == "/" else f"/{spelled}"


def to_windows(path: str) -> str:
    """Undo `from_windows`, if this is Windows. Other paths stay as they are."""
    if not (found := re.match(r"/([A-Za-z]|UNC):(?=/)", path)) or os.name != "nt":
        return path
    return os.path.normpath(f"/{path[5:]}" if found[1] == "UNC" else path[1:])


def below_root(path: str) -> str:
    """An absolute path as a relative one. A drive becomes a folder."""
    drive, rest = os.path.splitdrive(path)
    return os.path.join(drive.strip(":\\"), rest.lstrip(os.sep))


def relative(path: str, start: str) -> str:
    """As `os.path.relpath`, but a path on another drive stays whole."""
    try:
        return os.path.relpath(path, start)
    except ValueError:
        return path
