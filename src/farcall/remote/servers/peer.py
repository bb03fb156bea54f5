"""Lets each end of a connection call the other's methods, from many threads at once.

Messages are pickles, since both ends run the same Python and the same farcall. A call may also stream bytes back to its
caller, in parts that other messages can come between.
"""

import contextlib
import functools
import itertools
import pickle
import struct
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ...errors import BackendError
from ...system.threads import Threads
from ..channel import SshChannel

Write = Callable[[bytes], object]

_CALL, _STREAMING_CALL, _NOTICE, _ANSWER, _PART, _PULSE = b"C", b"S", b"N", b"A", b"P", b"."
_NUMBER = struct.Struct("<Q")


class FarEndGone(BackendError):
    """The connection has ended."""


class FarEnd:
    """The other end of a connection. The thread in `listen` never sends, so the two ends cannot block each other."""

    def __init__(self, channel: SshChannel) -> None:
        self._channel, self._numbers, self._lock = channel, itertools.count(), threading.Lock()
        # By number: the calls that await an answer, each with what takes its stream.
        self._calls: dict[int, tuple[Future[Any], Write | None]] = {}
        self._ended = threading.Event()
        channel.widen()
        self._silent_seconds = 0
        self._answering = Threads("answer", sys.maxsize)

    def call(self, method: str, *args: object, write: Write | None = None) -> Any:
        """Have a method run there, in a thread of its own, and return or raise as it does.

        With `write`, the method gets a function as its last argument, whose bytes `write` is called with here.
        """
        answer: Future[Any] = Future()
        with self._lock:
            if self._ended.is_set():
                raise FarEndGone("the connection has ended")
            self._calls[number := next(self._numbers)] = answer, write
        self._send(_STREAMING_CALL if write else _CALL, number, pickle.dumps((method, args)))
        return answer.result()

    def notify(self, method: str, *args: object) -> None:
        """Have a method run there that neither waits nor sends. Such calls are made in order, and get no answer."""
        self._send(_NOTICE, 0, pickle.dumps((method, args)))

    def listen(self, service: object, patience: int, on_silence: Callable[[], object]) -> None:
        """Serve the other end with the methods of `service`, until the connection ends.

        `on_silence` must end it, and is called when nothing has come for `patience` seconds.
        """
        threading.Thread(target=self._send_pulses, name="farcall-pulse", daemon=True).start()
        threading.Thread(target=self._watch, args=(patience, on_silence), name="farcall-silence", daemon=True).start()
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                kind, data = self._channel.receive()
                self._silent_seconds = 0
                self._take(service, kind, _NUMBER.unpack_from(data)[0], data[_NUMBER.size :])

    def end(self) -> None:
        """Fail the calls that are open, and all later ones."""
        with self._lock:
            self._ended.set()
            calls, self._calls = self._calls, {}
        self._answering.end()
        for answer, _ in calls.values():
            answer.set_exception(FarEndGone("the connection has ended"))

    def _take(self, service: object, kind: bytes, number: int, data: bytes) -> None:
        if kind == _PART:
            if write := self._calls.get(number, (None, None))[1]:
                try:
                    write(data)
                except OSError as error:
                    self._settle(number, None, error)
        elif kind == _ANSWER:
            self._settle(number, *pickle.loads(data))
        elif kind == _NOTICE:
            method, args = pickle.loads(data)
            getattr(service, method)(*args)
        elif kind in (_CALL, _STREAMING_CALL):
            method, args = pickle.loads(data)
            if kind == _STREAMING_CALL:
                args = *args, lambda part: self._send_part(number, part)
            self._answering.run(functools.partial(self._answer, number, getattr(service, method), args))

    def _settle(self, number: int, value: object, error: Exception | None) -> None:
        with self._lock:
            answer, _ = self._calls.pop(number, (None, None))
        if answer and error:
            answer.set_exception(error)
        elif answer:
            answer.set_result(value)

    def _answer(self, number: int, method: Callable[..., object], args: tuple[Any, ...]) -> None:
        try:
            answer = pickle.dumps((method(*args), None))
        except Exception as error:
            answer = pickle.dumps((None, error))
        self._send(_ANSWER, number, answer)

    def _send_part(self, number: int, part: bytes) -> None:
        if not self._send(_PART, number, part):
            raise FarEndGone("the connection has ended")

    def _send(self, kind: bytes, number: int, data: bytes) -> bool:
        return self._channel.write_frame(kind, _NUMBER.pack(number), data)

    def _send_pulses(self) -> None:
        while not self._ended.wait(1):
            self._send(_PULSE, 0, b"")

    def _watch(self, patience: int, on_silence: Callable[[], object]) -> None:
        # Counted, since time in which this process stood still says nothing about the other.
        while not self._ended.wait(1):
            self._silent_seconds += 1
            if self._silent_seconds > patience:
                on_silence()
                return
