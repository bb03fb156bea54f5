"""The keys by which the journal knows calls again, made in the thread that submits them."""

import inspect
import logging
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import xxhash

from ..packing.residents import as_in_keys
from ..shipping.collecting import Collector
from .canonical import Unstable
from .code import CodeDigests
from .objects import Fingerprinter

log = logging.getLogger("farcall")


def digest(*parts: object) -> bytes:
    return xxhash.xxh3_128_digest(repr(parts).encode())


class CallKeys:
    """What has no stable fingerprint gets a random one, which no later run can match."""

    def __init__(self, collector: Collector, dependencies: tuple[type, ...]) -> None:
        """An instance of `dependencies` counts only by where it stands."""
        self._dependencies = dependencies
        self._lock = threading.RLock()
        self._explained: set[str] = set()
        self.use_code_of(collector)

    def use_code_of(self, collector: Collector) -> None:
        code = CodeDigests(collector)
        self._fingerprinter, self._digest_of = Fingerprinter(code.of_module), code.of_module
        self._files = code.of_listed_files()

    def of_function(self, fn: Callable[..., Any], name: str, setting: bytes) -> bytes:
        """`setting` stands for the initializer and the variables, if there are any."""
        return digest(self.of(as_in_keys(fn), name), self._files, *([setting] if setting else []))

    def of(self, obj: object, name: str) -> bytes:
        try:
            with self._lock:
                return self._fingerprinter.of(obj, self._dependencies)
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

    def let_go(self) -> None:
        self._fingerprinter.let_go()

    def is_unstable(self, name: str) -> bool:
        return name in self._explained

    def classes_named(self, module: str, qualname: str) -> list[type]:
        """The by-value classes of that name which this run's calls have used."""
        # Without the lock, which a submitting thread may hold for long.
        return list(self._fingerprinter.classes.get((module, qualname), ()))

    def counterparts(self, recorded: type, candidates: Sequence[type]) -> list[type]:
        """Those of `candidates` that a class rebuilt from the journal may stand for."""
        if any(recorded is cls for cls in candidates):
            return [recorded]
        alike = [cls for cls in candidates if _outline(cls) == _outline(recorded)]
        if len(alike) < 2:
            return alike
        # Another fingerprinter, so that the rebuilt class does not become a candidate.
        of = Fingerprinter(self._digest_of).of
        try:
            return [cls for cls in alike if of(cls) == of(recorded)] or alike
        except Unstable:
            return alike


def _outline(cls: type) -> object:
    """What tells classes of one name apart, and is not changed by use, as a counter or a cache would be."""
    tables: list[Any] = [vars(cls).get(name) for name in ("_fields", "__dataclass_fields__", "_member_names_")]
    fields = [[key for key in table if type(key) is str] for table in tables if type(table) in (tuple, list, dict)]
    methods = sorted(name for name, value in vars(cls).items() if inspect.isfunction(value) and name[0] != "_")
    return [base.__qualname__ for base in cls.__mro__], fields, methods
