"""The ways in which a supervisor and its child talk: messages on pipes, marks in the output, and shared status."""

import os
import struct
from typing import Any

# The shared status is an array of floats at the start of a file that both processes map. Either reads it without asking
# the other, so it also tells where a child was that is frozen or dead. The child's stacks follow it in that file.
SharedStatus = Any
STATUS_SIZE = 15 * 8

# The child writes these positions of it.
ROW = 0  # The position of the running task in its batch, or else NOT_STARTED or UNTRACKED.
CALLED_AT = 1  # When a task with a timeout was called, by `time.monotonic`; 0 while none runs.
RETURNED = 2  # The position of the last such task that has returned.
LAST_CALLED_AT = 13  # As CALLED_AT, but it stays when the task has returned.
PHASE = 3  # SERVING, INSTALLING or INITIALIZING.
SAMPLER_THREAD = 6  # The system's id of the thread that writes the stack on request.
FAILED_AT = 11  # When the function of a rank was first seen to raise, by `time.time`.
GOT_SIGTERM = 14  # Whether it has lived on after a SIGTERM from someone else, so that its task could save.
# The supervisor writes these.
WISH = 4  # What it wants of the task: GO_ON, SAVE_AND_MOVE or STOP.
STACK_WANTED = 5  # The sampler clears this once it has written a stack.
LONGEST_SAVING_PAUSE = 10  # The seconds to which the pause between checkpoints grows as a task gets older.
INPUTS_WANTED = 12  # The number of the checkpoint for which a rank is to send its `UsedSoFar`.
# The watcher of the child's files writes these.
SUSPENDED = 7  # Whether a signal has stopped the child. The system hides that of a process which is traced.
HALTED = 8  # Why it has ended the child: NEEDS_PRIVILEGES, or one more than a position in `Watching.overwritten`.
HAS_CHANGED_INPUTS = 9  # Whether the task had by then changed a file that it had read, so that it cannot start again.

NOT_STARTED, UNTRACKED = -1, -2
SERVING, INSTALLING, INITIALIZING = range(3)
GO_ON, SAVE_AND_MOVE, STOP = range(3)
NEEDS_PRIVILEGES = -1

# The child writes this into its output, with a task's position, when another task starts to print.
ROW_MARK = "\0\1{}\2"

# Beside "stdout" and "stderr", output has two streams. The first has log records, as a line of JSON each.
LOG = "log"
# The second has the present state of the lines that a task keeps redrawing. A blank text says that there are none left.
BARS = "bars"

# Where children work in copies of the project, this variable names the socket of the process that keeps those.
COPIES_VARIABLE = "FARCALL_COPIES"

# After this request a child runs tasks concurrently. Each further message is then a *seat*, which is the number of a
# task, with an encoded `Request` or one of the other words. Seats stand for positions in the marks of its output.
BE_CONCURRENT = b"be concurrent"
LOCATE, CANCEL, FINISH = "locate", "cancel", "finish"
NO_SEAT = 0

_LENGTH = struct.Struct("<Q")


def framed(data: bytes) -> bytes:
    """Return a message as it goes through a pipe: its length, and then itself."""
    return _LENGTH.pack(len(data)) + data


def send(fd: int, data: bytes) -> None:
    """Write a message, and wait until the pipe has taken all of it."""
    view = memoryview(framed(data))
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
