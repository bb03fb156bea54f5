"""Lets a rule tell the `pack` call that it is running under what the payload needs besides its bytes.

A rule is given only the object, so these notes are kept for each thread. Under a plain `dumps` nobody takes notes.
"""

import operator
import threading
from collections.abc import Callable
from typing import Any

from .leases import Lease


class Notes:
    """What the rules have noted while one object was packed. `Packed` in `parts.py` describes the fields."""

    def __init__(self) -> None:
        self.single_use = False
        self.modules: set[str] = set()
        self.libraries: set[str] = set()
        self.callables: list[Any] = []
        self.leases: set[Lease] = set()
        # The user's random generators. Their copies are marked if the payload is for a task.
        self.generators: list[Any] = []
        self.is_for_task = False
        self.paths: list[str] = []


class _Current(threading.local):
    """The notes of the `pack` call that this thread is in, if it is in one."""

    notes: Notes | None = None


current = _Current()

# Each is asked about every `int` that is packed, and raises PackError if it is an address. Normally empty.
number_checks: list[Callable[[int], None]] = []


def mark_single_use() -> None:
    """The object can be used once only, so whatever holds it must be rebuilt for each task."""
    if current.notes:
        current.notes.single_use = True


def needs_module(name: str) -> None:
    """The rebuild function imports `name`, which may be one of the user's own modules."""
    if current.notes:
        current.notes.modules.add(name)


def needs_library(path: str) -> None:
    """The rebuild function opens the shared library at `path`, which may be one of the user's own."""
    if current.notes:
        current.notes.libraries.add(path)


class Labelled:
    """A part of a reduce tuple. It loads as just `value`, and an error's path calls it `label`."""

    __slots__ = ("label", "value")

    def __init__(self, label: str, value: object) -> None:
        self.label, self.value = label, value

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.value,), 0)


class Incidental:
    """Pickles as `value` itself, and is left out of fingerprints. For tokens that differ in each process."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.value,), 0)
