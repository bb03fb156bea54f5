"""Finds the files that this process holds open, on the systems that have /dev/fd."""

import contextlib
import os


def inodes_being_written(device: int) -> list[int]:
    """Return the inodes of the files on a device that this process holds open for writing, such as a log."""
    import fcntl  # Windows has none.

    inodes = []
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # That of the listing itself is closed by now.
            status = os.fstat(descriptor)
            if status.st_dev == device and fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_WRONLY | os.O_RDWR):
                inodes.append(status.st_ino)
    return inodes


def inodes_mapped_for_writing() -> set[int]:
    """Return the inodes of the files that this process can change through memory, which may leave their times alone."""
    with contextlib.suppress(FileNotFoundError), open("/proc/self/maps", "rb") as maps:
        return {int(line.split()[4]) for line in maps if b" rw-s " in line}
    return set()
