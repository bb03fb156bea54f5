"""A job's view of the orders that wait, and how it gets one for itself."""

import contextlib
import os
import pickle
import time
from collections.abc import Callable, Iterator
from typing import Any

from .file_calls import CALLS_TO_LIST, is_gone
from .messages import CLOSED, Terms, digest_of, shape_of

_CALLS_TO_READ = 6
_RETRYING_SECONDS = 0.5


class WaitingOrders:
    """These are the orders of one shape, as a job last listed them. `spend` is told of the system calls."""

    def __init__(self, folder: str, job: str, shape: str, spend: Callable[[int], None]) -> None:
        self._folder, self._job, self._shape, self._spend = folder, job, shape, spend
        # The oldest comes first.
        self.keys: list[str] = []
        self.is_closed = False
        self._terms_by_digest: dict[str, Terms] = {}

    def refresh(self) -> bool:
        """List the orders again, and return whether that worked."""
        self._spend(CALLS_TO_LIST)
        try:
            names = os.listdir(f"{self._folder}/orders")
        except OSError as error:
            self.is_closed = isinstance(error, FileNotFoundError) and is_gone(self._folder)
            return False
        self.is_closed = CLOSED in names
        self.keys = sorted(name for name in names if shape_of(name) == self._shape)
        if in_use := {digest_of(key) for key in self.keys}:
            self._terms_by_digest = {
                digest: terms for digest, terms in self._terms_by_digest.items() if digest in in_use
            }
        return True

    def terms_of(self, key: str) -> Terms | None:
        """Return an order's terms, or None if they cannot be read, as when another job has just taken it."""
        if (digest := digest_of(key)) not in self._terms_by_digest:
            self._spend(_CALLS_TO_READ)
            with contextlib.suppress(OSError), open(f"{self._folder}/orders/{key}", "rb") as file:
                self._terms_by_digest[digest] = Terms._make(pickle.load(file))
        return self._terms_by_digest.get(digest)

    def known_terms(self) -> Iterator[Terms]:
        for digest in {digest_of(key) for key in self.keys} & self._terms_by_digest.keys():
            yield self._terms_by_digest[digest]

    def claim(self, key: str) -> bool:
        """Try to take an order. Of all the jobs that do, one succeeds."""
        self.keys.remove(key)
        try:
            os.rename(f"{self._folder}/orders/{key}", self._taken(key))
        except OSError:
            self._spend(2)
            try:
                os.stat(self._taken(key))  # NFS can report a failure of a rename that it has made.
            except FileNotFoundError:
                return False
            except OSError:
                pass  # It may be this job's, which `read` finds out.
        return True

    def read(self, key: str, within: float) -> Any:
        """Return what follows the label in an order that was claimed, or None if it is not this job's any more."""
        deadline = time.monotonic() + within
        while True:
            try:
                with open(self._taken(key), "rb") as file:
                    _terms, _label, body = (pickle.load(file) for _ in range(3))
                    return body
            except OSError as error:
                if isinstance(error, FileNotFoundError) and self.was_withdrawn(key):
                    return None
                if time.monotonic() > deadline:
                    raise
            time.sleep(_RETRYING_SECONDS)

    def was_withdrawn(self, key: str) -> bool:
        return is_gone(self._taken(key))

    def _taken(self, key: str) -> str:
        return f"{self._folder}/running/{key}@{self._job}"
