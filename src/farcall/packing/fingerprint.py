"""Canonical fingerprints: equal in every process for equal behaviour, and different otherwise."""

import operator
from collections.abc import Callable, Sequence
from typing import Any


class Unstable(Exception):
    """The object has no fingerprint that is the same in every process. The argument says why."""


class Incidental:
    """Pickles as `value` itself, and is left out of fingerprints. For tokens that differ in each process."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.value,), 0)


class Fingerprinter:
    """`module_digest` takes "module", or "module:name" where only that top-level name is used."""

    def __init__(self, module_digest: Callable[[str], bytes]) -> None:
        # Rules import this module for Incidental, and should not pay for the rest.
        from .fingerprinting import Memory, Sitting

        self._memory, self._sitting = Memory(module_digest), Sitting
        # The by-value classes met so far, by module and qualified name.
        self.classes = self._memory.classes

    def of(self, obj: object, leave_out: tuple[type, ...] = ()) -> bytes:
        """16 bytes. Instances of `leave_out` count only as their positions among `pack`'s externals."""
        return self._sitting(self._memory, leave_out).fingerprint(obj)

    def of_each(self, rows: Sequence[Any]) -> list[bytes]:
        """`of` for each row, but much faster for many small ones."""
        return list(map(self._sitting(self._memory, ()).fingerprint, rows))
