"""Reads the memory and the open files of a traced thread, through /proc, while it is stopped."""

import contextlib
import functools
import os
import stat
import struct

from .kernel import AT_FDCWD

_SHORT_TEXT, _LONGEST_TEXT = 256, 128 << 10


class TracedThread:
    """A thread that the watcher traces.

    Its methods raise `OSError` if it has gone, or if its process forbids reading.
    """

    def __init__(self, id: int) -> None:
        self.id = id
        self._memory = os.open(f"/proc/{id}/mem", os.O_RDONLY)
        self._working_folder = f"/proc/{id}/cwd"
        # The path that it has just asked about, and a listing that may be that of an import.
        self.asked_about = ""
        self.held_listing = ""

    def close(self) -> None:
        os.close(self._memory)

    @functools.cached_property
    def process(self) -> int:
        with open(f"/proc/{self.id}/status", "rb") as status:
            return next(int(line.split()[1]) for line in status if line.startswith(b"Tgid:"))

    @functools.cached_property
    def runs_python(self) -> bool:
        return os.path.basename(os.readlink(f"/proc/{self.id}/exe")).startswith("python")

    def text_at(self, address: int) -> str:
        """Return a C string of the thread's. It is empty for a bad address, with which the call will fail."""
        data = self.bytes_at(address, _SHORT_TEXT)
        if (end := data.find(0)) < 0:
            data = self.bytes_at(address, _LONGEST_TEXT)
            end = max(0, data.find(0))
        return data[:end].decode(errors="surrogateescape")

    def texts_at(self, address: int) -> list[str]:
        """Return the strings of an array that ends in a null pointer."""
        texts: list[str] = []
        while len(data := self.bytes_at(address + 8 * len(texts), 8)) == 8 and any(data):
            texts.append(self.text_at(struct.unpack("q", data)[0]))
        return texts

    def bytes_at(self, address: int, count: int) -> bytes:
        try:
            # On aarch64 the top byte of a pointer may be a tag.
            return os.pread(self._memory, count, address & (1 << 56) - 1)
        except OSError:
            return b""

    def path_of(self, descriptor: int) -> str:
        """Return where a descriptor leads, or the working folder. It is empty if that has no path."""
        descriptor = (descriptor + (1 << 31)) % (1 << 32) - (1 << 31)  # The upper half of its register means nothing.
        try:
            path = os.readlink(self._working_folder if descriptor == AT_FDCWD else f"/proc/{self.id}/fd/{descriptor}")
        except FileNotFoundError:
            return ""
        return path if path.startswith("/") else ""


def open_for_writing(process: int) -> set[str]:
    """Return the paths of the files that a process can write to now."""
    paths = set()
    with contextlib.suppress(OSError):  # It has ended.
        for entry in os.scandir(f"/proc/{process}/fd"):
            with contextlib.suppress(OSError):  # It has just closed this one.
                if (path := os.readlink(entry.path)).startswith("/") and os.lstat(entry.path).st_mode & stat.S_IWUSR:
                    paths.add(path)
    return paths


def open_or_mapped(process: int) -> set[str]:
    """Return the paths of the files that a process can read from now. Raise `OSError` if they cannot all be seen."""
    try:
        paths = {os.readlink(entry.path) for entry in os.scandir(f"/proc/{process}/fd")}
        with open(f"/proc/{process}/maps", "rb") as maps:
            return paths | {os.fsdecode(line.rstrip(b"\n").split(maxsplit=5)[-1]) for line in maps}
    except FileNotFoundError:
        if os.path.exists(f"/proc/{process}"):  # It has just closed one.
            raise
        return set()
