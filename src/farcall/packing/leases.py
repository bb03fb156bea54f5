"""Tells whether a `share` or `per_worker` object can still be used, so that workers can let go of it."""

import weakref
from typing import Any

# The digest of a shared object, or the token of a per-worker one.
ResidentKey = bytes | str


class Lease:
    """A token that lives for as long as a `share` or `per_worker` object can still be used.

    The user's handle holds it, and so does each task that may use the object. Only a weak table knows it otherwise.
    """

    __slots__ = ("__weakref__", "key")

    def __init__(self, key: ResidentKey) -> None:
        self.key = key


class KeepAlive(Lease):
    """Keeps an object of the client's alive for as long as a task may still need it."""

    __slots__ = ("kept",)

    def __init__(self, key: str, kept: Any) -> None:
        super().__init__(key)
        self.kept = kept


_leases: weakref.WeakValueDictionary[ResidentKey, Lease] = weakref.WeakValueDictionary()


def lease(key: ResidentKey) -> Lease:
    return _leases.setdefault(key, Lease(key))


def is_leased(key: ResidentKey) -> bool:
    return key in _leases
