"""Carries large values between the members of a list, which need not reach each other or share a disk.

A value stays on the member that made it. When another needs it, it crosses through a file on the client.
"""

import contextlib
import threading
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import BackendError
from ...system.files import atomic_write, link_or_copy, remove
from ..base import BatchLost, Disconnected
from .member import Member


class ResultOrigin(NamedTuple):
    """Where a result was made. The reference is good only for as long as the member is in this generation."""

    member: Member
    generation: int
    reference: Any


class Value:
    """The list's reference to a blob: a file on the client, and a reference on each member that has needed or made it.

    Without an `origin`, the file at `path` is the client's own. With one, it is fetched when it is first needed.
    """

    def __init__(self, name: str, path: Path, origin: ResultOrigin | None = None) -> None:
        self._name, self._path, self._origin = name, path, origin
        self._is_released = False
        # By member and generation.
        self._references = {(origin.member, origin.generation): origin.reference} if origin else {}
        # Each transfer is made once, however many batches wait for it.
        self._upload_locks: dict[Member, threading.Lock] = {}
        self._fetch_lock = threading.Lock()

    def is_on(self, member: Member) -> bool:
        return (member, member.generation) in self._references

    def reference_on(self, member: Member) -> Any:
        """Return the member's own reference, and wait for the transfer if it has none yet."""
        key = member, member.generation
        with self._upload_locks.setdefault(member, threading.Lock()):
            if key not in self._references:
                self._references[key] = member.put(self._name, self._file())
            reference = self._references[key]
        if self._is_released:  # That happened during the transfer.
            self.release()
        return reference

    def copy_to(self, path: Path) -> None:
        link_or_copy(self._file(), path)

    def release(self) -> None:
        """Free it on every member. Two threads may do so at once."""
        self._is_released = True
        with contextlib.suppress(KeyError):
            while True:
                (member, generation), reference = self._references.popitem()
                member.later(generation, member.backend.release, reference)
        if self._origin:
            remove(self._path)
            if self._origin.member.backend.shares_disk:
                remove(self._origin.member.folder / self._name)

    def _file(self) -> Path:
        with self._fetch_lock:
            if self._origin and not self._path.exists():
                self._fetch(self._origin)
        return self._path

    def _fetch(self, origin: ResultOrigin) -> None:
        member = origin.member
        try:
            with atomic_write(self._path) as draft:
                if member.backend.shares_disk:
                    link_or_copy(member.folder / self._name, draft)
                elif origin.generation == member.generation:
                    member.backend.fetch(origin.reference, draft)
                else:
                    raise Disconnected("the connection to it was lost")
        except BackendError as error:
            raise BatchLost(f"a result on {member.name} is gone: {error}", [self._name]) from error
