"""The operations on files that each system does in its own way, under one name each."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import IO

if sys.platform == "win32":
    from .windows import files as _files
else:
    from .posix import files as _files

AnyPath = str | os.PathLike[str]

# A descriptor that does not keep others from removing the file.
open_to_read: Callable[[AnyPath], int] = _files.open_to_read
# A descriptor of a file's content that outlasts the file and its folder.
take_away: Callable[[Path], int] = _files.take_away
# Unbuffered, on that folder's disk, and gone when it is closed. It does not keep the folder from being removed.
nameless_file: Callable[[AnyPath], IO[bytes]] = _files.nameless_file
# The same, but on Linux it is in memory and leaves the folder alone, which may be on a file server.
memory_file: Callable[[AnyPath], IO[bytes]] = _files.memory_file
# At an offset, and safe beside other threads. They give a count, and on Windows they move the file's position.
read_into: Callable[[int, memoryview, int], int] = _files.read_into
write_at: Callable[[int, memoryview, int], int] = _files.write_at
# As in `os`, also of a file that is mapped or is being read.
unlink: Callable[[AnyPath], None] = _files.unlink
replace: Callable[[AnyPath, AnyPath], None] = _files.replace
# Gives the first file a second path, by which it is only read.
link: Callable[[AnyPath, AnyPath], None] = _files.link
# Makes a file, or the names in a folder, outlast a power cut.
sync: Callable[[AnyPath], None] = _files.sync
# `os.stat` of a path or a descriptor, with the time of the last change of any kind as `st_ctime`.
status_of: Callable[[AnyPath | int], os.stat_result] = _files.status_of
# Whether that is the status of a file of this user's.
is_own: Callable[[os.stat_result], bool] = _files.is_own
# Empty if the system does not say.
path_of_open_file: Callable[[int], str] = _files.path_of_open_file
is_on_network: Callable[[Path], bool] = _files.is_on_network


def read_at(fd: int, size: int, offset: int) -> bytes:
    """Read `size` bytes from an offset. There are fewer only at the end of the file."""
    data = memoryview(bytearray(size))
    filled = 0
    while filled < size and (count := read_into(fd, data[filled:], offset + filled)):
        filled += count
    return bytes(data[:filled])
