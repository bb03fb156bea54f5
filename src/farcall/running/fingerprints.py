"""The keys by which the journal knows calls again, made in the thread that submits them."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import xxhash

from ..packing.fingerprint import Fingerprinter, Unstable
from ..shipping.collecting import Collector
from .events import log
from .packer import DEPENDENCIES


def digest(*parts: object) -> bytes:
    return xxhash.xxh3_128_digest(repr(parts).encode())


class Fingerprints:
    """What has no stable fingerprint gets a random one, which no later run can match."""

    def __init__(self, collector: Collector) -> None:
        self._fingerprinter = Fingerprinter(collector.digest_of)
        self._files = collector.files_digest()
        self._lock = threading.RLock()
        self._explained: set[str] = set()

    def of_function(self, fn: Callable[..., Any], name: str) -> bytes:
        return digest(self.of(fn, name), self._files)

    def of(self, obj: object, name: str) -> bytes:
        try:
            with self._lock:
                return self._fingerprinter.of(obj, DEPENDENCIES)
        except Unstable as reason:
            if name not in self._explained:
                self._explained.add(name)
                log.warning("%s has no stable fingerprint, so the journal cannot reuse its results: %s", name, reason)
            return os.urandom(16)

    def of_each(self, rows: Sequence[Any], name: str) -> list[bytes]:
        try:
            with self._lock:
                return self._fingerprinter.of_each(rows)
        except Unstable:
            return [self.of(row, name) for row in rows]

    def classes_named(self, module: str, qualname: str) -> list[type]:
        """The classes of this run that a recorded instance of that name may belong to."""
        with self._lock:
            met = list(self._fingerprinter.classes.get((module, qualname), ()))
        current: Any = sys.modules.get(module)
        for part in qualname.split("."):
            current = getattr(current, part, None)
        return [current] if any(current is cls for cls in met) else met
