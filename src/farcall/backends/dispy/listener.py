"""Listens on dispy's client port, to which nodes bring replies. A node takes that port as the client's identity."""

import contextlib
import functools
import logging
import os
import socket
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from . import wire

logger = logging.getLogger(__name__)

_TIMEOUT = 30.0


class Recipient(Protocol):
    """What the listener needs of a `Session`."""

    def take_reply(self, reply: wire.JobReply) -> bool: ...
    def take_pulse(self, living: list[int], ended: list[int]) -> None: ...
    def take_notice(self, uid: int | None) -> bool: ...
    def take_file(self, uid: int, name: str, receive: Callable[[Path], None]) -> bool: ...


class Listener:
    """The server on one port. The executors of a process share it, which lets them share nodes too."""

    def __init__(self, host: str, port: int) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._socket = socket.create_server((host, port), family=family, backlog=4096)
        except OSError:
            self._socket = socket.create_server((host, 0), family=family, backlog=4096)
        self.port: int = self._socket.getsockname()[1]
        # By token.
        self.recipients: dict[str, Recipient] = {}
        self.users: set[object] = set()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._accept, name="farcall-dispy-listener", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        self._thread.join(2)

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                connection, _ = self._socket.accept()
            except OSError:
                self._closed.wait(0.05)
                continue
            try:
                threading.Thread(
                    target=self._attend, args=(connection,), name="farcall-dispy-reply", daemon=True
                ).start()
            except RuntimeError:  # The interpreter is exiting, and the nodes have yet to be closed.
                self._attend(connection)

    def _attend(self, connection: socket.socket) -> None:
        try:
            with connection:
                connection.settimeout(_TIMEOUT)
                self._answer(wire.Channel(connection))
        except Exception as error:
            logger.debug("dropped a connection to dispy's client port: %r", error)

    def _answer(self, channel: wire.Channel) -> None:
        """Give one message to the session whose token it has, and tell the node whether it was taken."""
        kind, _, body = channel.receive().partition(b":")
        if kind == b"JOB_REPLY":
            reply = wire.load_reply(body)
            if recipient := self.recipients.get(reply.token):
                taken = recipient.take_reply(reply)
            else:
                # The node would store a final reply that is refused, and send it again for ever.
                taken = reply.final and reply.token.startswith("farcall-")
            channel.send(b"ACK" if taken else b"NAK")
        elif kind == b"PULSE":
            pulse: dict[str, Any] = wire.load_plain(body)
            if recipient := self.recipients.get(pulse.get("token", "")):
                recipient.take_pulse(pulse["living"], pulse["ended"])
            # The node's own pulses have no token.
            channel.send(b"PULSE" if recipient or "token" not in pulse else b"NAK")
        elif kind == b"NOTICE":
            notice: dict[str, Any] = wire.load_plain(body)
            recipient = self.recipients.get(notice["token"])
            channel.send(b"LEAVE" if recipient and recipient.take_notice(notice["uid"]) else b"NAK")
        elif kind == b"FILEXFER":
            name, size = wire.load_file_offer(body)
            reply = wire.load_reply(channel.receive())
            recipient = self.recipients.get(reply.token)
            receive = functools.partial(channel.receive_file, size)
            taken = recipient is not None and recipient.take_file(reply.uid, name, receive)
            channel.conclude_file(size if taken else None)


_lock = threading.Lock()
_listeners: dict[tuple[str, int], Listener] = {}


def listen(user: object, host: str, port: int) -> Listener:
    """Return the listener for `port`, and count `user` among its users.

    If another process has that port, any is taken.
    """
    with _lock:
        if (host, port) not in _listeners:
            _listeners[host, port] = Listener(host, port)
        _listeners[host, port].users.add(user)
        return _listeners[host, port]


def leave(user: object) -> None:
    """Close the listeners that only `user` still needed."""
    with _lock:
        for key, listener in list(_listeners.items()):
            listener.users.discard(user)
            if not listener.users:
                _listeners.pop(key).close()


def _let_go_after_fork() -> None:
    # A fork that kept the port would make a killed client look alive to its nodes.
    global _lock
    _lock = threading.Lock()
    for listener in _listeners.values():
        listener._socket.close()
    _listeners.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_after_fork)
