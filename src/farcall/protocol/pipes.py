"""What a supervisor and its child share: messages on a pipe, marks in the output, and a file that both map."""

import os
import struct

# The numbers at the start of that file. The child shows the position of the running task, when a timed task was called,
# the position of the last that returned, and its phase. The supervisor says in WISH what it wants of the task.
# It sets LOOK to ask for the stack, and the thread whose id is in LOOKOUT clears that once it has written one.
# Stacks follow the numbers: then, on a signal, and when the child crashes.
# A watcher of the child's files says in SUSPENDED whether a signal has stopped the child, which the system then hides.
# It says in HALTED why it has ended the child: NEEDS_PRIVILEGES, or one more than a position in `Watching.overwritten`.
# HAS_CONSUMED says that the task had by then changed a file that it had read, so it cannot simply start again.
ROW, CALLED_AT, RETURNED, PHASE, WISH, LOOK, LOOKOUT, SUSPENDED, HALTED, HAS_CONSUMED = range(10)
BOARD_SIZE = 10 * 8
NEEDS_PRIVILEGES = -1
NOT_STARTED, UNTRACKED = -1, -2
SERVING, INSTALLING, INITIALIZING = range(3)
GO_ON, SAVE_AND_MOVE, STOP = range(3)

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
