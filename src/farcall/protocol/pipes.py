"""What a supervisor and its child share: messages on a pipe, marks in the output, and two numbers in memory."""

import os
import struct

# Slots of the shared array in which a child shows its supervisor where it is.
ROW, CALLED_AT = 0, 1
NOT_STARTED, UNTRACKED = -1, -2

# Written into the child's output when another task starts to print.
ROW_MARK = "\0\1{}\2"

# The stream on which a child sends log records, a line of JSON each.
LOG = "log"

_LENGTH = struct.Struct("<Q")


def send(fd: int, data: bytes) -> None:
    view = memoryview(_LENGTH.pack(len(data)) + data)
    while view:
        view = view[os.write(fd, view) :]


def take_frame(received: bytearray) -> bytearray | None:
    """Remove the first message from `received`, if all of it is there."""
    if len(received) < _LENGTH.size:
        return None
    end = _LENGTH.size + _LENGTH.unpack_from(received)[0]
    if len(received) < end:
        return None
    frame = received[_LENGTH.size : end]
    del received[:end]
    return frame
