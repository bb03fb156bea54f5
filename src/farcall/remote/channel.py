"""The protocol between a client and its agent: frames of JSON, of a file's content, or of a standard stream.

None of it is a pickle, so the two sides need not run the same Python.
"""

import contextlib
import json
import struct
import sys
import threading
from collections.abc import Iterator
from typing import IO, Any

from ..errors import FarcallError

MESSAGE, CONTENT = b"m", b"c"
STDIN, STDOUT, STDERR = b"0", b"1", b"2"
OUTPUT = STDOUT, STDERR

_HEAD = struct.Struct("<cI")
_PART = 1 << 20


def frame(kind: bytes, data: bytes) -> bytes:
    return _HEAD.pack(kind, len(data)) + data


def whole_frames(data: bytes) -> bytes:
    """The start of `data`, without a last frame that is still being written."""
    end = 0
    while end + _HEAD.size <= len(data):
        if (following := end + _HEAD.size + _HEAD.unpack_from(data, end)[1]) > len(data):
            break
        end = following
    return data[:end]


class HostsError(FarcallError):
    """Raised on the client if the agent has reported an error, in place of what was due."""


def message_in(data: bytes) -> dict[str, Any]:
    message: dict[str, Any] = json.loads(data)
    if "error" in message:
        raise HostsError(message["error"])
    return message


class SshChannel:
    """One side of a connection, over the standard streams of `ssh`.

    Any thread may send. Receiving raises `EOFError` once the other side has gone. Sending to a side that has gone does
    nothing, since its last words may still be there to read.
    """

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self._incoming, self._outgoing = incoming, outgoing
        self._sending = threading.Lock()

    def widen(self) -> None:
        """Let the pipes hold more. In a long transfer their two ends would otherwise mostly wait for each other."""
        if sys.platform == "linux":
            import fcntl

            for pipe in self._incoming, self._outgoing:
                with contextlib.suppress(OSError):  # It is a socket, or this user's pipes hold too much already.
                    fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PART)

    def write(self, *frames: bytes) -> bool:
        try:
            with self._sending:
                self._outgoing.writelines(frames)
                self._outgoing.flush()
        except (ConnectionError, ValueError):
            return False
        return True

    def write_frame(self, kind: bytes, start: bytes, rest: bytes) -> bool:
        """Send a frame with these two as its data, without copying the second."""
        return self.write(_HEAD.pack(kind, len(start) + len(rest)) + start, rest)

    def say(self, **message: object) -> None:
        self.write(frame(MESSAGE, json.dumps(message).encode()))

    def send_file(self, file: IO[bytes]) -> None:
        while (part := file.read(_PART)) and self.write(frame(CONTENT, part)):
            pass
        self.write(frame(CONTENT, b""))

    def receive(self) -> tuple[bytes, bytes]:
        kind, size = _HEAD.unpack(self._exactly(_HEAD.size))
        return kind, self._exactly(size)

    def hear(self) -> dict[str, Any]:
        return message_in(self._next(MESSAGE))

    def receive_file(self, file: IO[bytes]) -> None:
        file.writelines(self.parts())

    def parts(self) -> Iterator[bytes]:
        """Yield the content of the next file."""
        while part := self._next(CONTENT):
            yield part

    def _next(self, wanted: bytes) -> bytes:
        kind, data = self.receive()
        if kind != wanted:
            if kind == MESSAGE:
                message_in(data)
            raise EOFError
        return data

    def _exactly(self, size: int) -> bytes:
        if len(data := self._incoming.read(size)) < size:
            raise EOFError
        return data
