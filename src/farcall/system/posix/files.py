"""The Linux and macOS side of `system/disk.py` and `system/turns.py`, which say what each function is for."""

import contextlib
import fcntl
import os
import re
from pathlib import Path
from typing import IO

from . import procfs, ps

_NETWORK_FILESYSTEM = r"nfs\d*|cifs|smb.*|lustre|gpfs|beegfs|ceph|panfs|wekafs|afs|9p|fuse\..*|afpfs|webdav|macfuse"
# What `mount` prints: "A on B type KIND (...)" on Linux, and "A on B (KIND, ...)" on macOS.
_LISTED_MOUNT = r"(?m) on (/.*?) (?:type (?=\S+ \([^(]*$)|\((?=[^(]*$))([^\s,)]+)"
_MOUNTS = "/proc/self/mounts"

unlink, replace, link, status_of, write_at = os.unlink, os.replace, os.symlink, os.stat, os.pwrite


def open_to_read(path: str | os.PathLike[str]) -> int:
    return os.open(path, os.O_RDONLY)


take_away = open_to_read


def read_into(fd: int, view: memoryview, offset: int) -> int:
    return os.preadv(fd, [view[: 1 << 30]], offset)  # macOS refuses 2 GiB.


def nameless_file(folder: str | os.PathLike[str]) -> IO[bytes]:
    import tempfile  # Slow to import, and every worker imports this module.

    return tempfile.TemporaryFile(dir=folder, buffering=0)


def memory_file(folder: str | os.PathLike[str]) -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("farcall"), "r+b", buffering=0)
    return nameless_file(folder)


def sync(path: str | os.PathLike[str]) -> None:
    fd = open_to_read(path)
    try:
        os.fsync(fd)
        if hasattr(fcntl, "F_FULLFSYNC"):  # On macOS the data is otherwise left in the drive's cache.
            with contextlib.suppress(OSError):  # Not every file system has it.
                fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
    finally:
        os.close(fd)


def path_of_open_file(fd: int) -> str:
    with contextlib.suppress(OSError):
        if hasattr(fcntl, "F_GETPATH"):
            return os.fsdecode(fcntl.fcntl(fd, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
        return os.readlink(f"/proc/self/fd/{fd}")
    return ""


def is_on_network(path: Path) -> bool:
    if procfs.IS_THERE:
        lines = Path(_MOUNTS).read_text(errors="surrogateescape").replace("\\040", "\0").splitlines()
        kinds = {Path(line.split()[1].replace("\0", " ")): line.split()[2] for line in lines}
    else:
        kinds = {Path(folder): kind for folder, kind in re.findall(_LISTED_MOUNT, ps.output_of("mount"))}
    kind = next((kinds[folder] for folder in path.parents if folder in kinds), "")
    return re.fullmatch(_NETWORK_FILESYSTEM, kind) is not None


def is_own(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid()


def lock(fd: int, *, shared: bool = False, wait: bool = False) -> bool:
    try:
        fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    return True


def lock_for_this_process(fd: int) -> bool:
    try:
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def is_locked(fd: int) -> bool:
    try:
        os.lockf(fd, os.F_TEST, 0)
    except (BlockingIOError, PermissionError):
        return True
    return False
