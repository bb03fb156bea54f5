"""Makes the keys by which the journal knows calls again, in the thread that submits them.

A key covers the function, its arguments, the user's modules that they can reach, and the script's changes to those.
Files and variables are not in it: workers observe those, and `journal/files/` judges them.
"""

import copy
import inspect
import logging
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import xxhash

from ..protocol.cells import LARGEST_INT, is_atom
from ..shipping.collecting import Collector
from .code import CodeDigests, NamedDigest
from .dialect import Dialect, is_outdated
from .errors import Unstable
from .module_changes import ChangeDigests, FindChanges
from .objects import Fingerprinter
from .outlines import Outliner
from .project import Project
from .without_code import WithoutCode, joined

log = logging.getLogger("farcall")


def digest(*parts: object) -> bytes:
    return xxhash.xxh3_128_digest(repr(parts).encode())


class CallKeys:
    """Makes the keys of one run's functions, arguments and rows. Any thread may use it.

    What has no stable fingerprint gets a random one, which no later run can match, and a warning once for each name.
    """

    _dialect_class, _code_class = Dialect, CodeDigests
    # Keeps these keys apart from those of earlier formats, whose results were recorded with less about their files.
    _format: tuple[int, ...] = (3,)

    def __init__(
        self, collector: Collector, dependencies: tuple[type, ...], root: str | os.PathLike[str] | None = None
    ) -> None:
        """An instance of `dependencies` counts only by where it stands, and a path under `root` as seen from there."""
        self._dependencies, self._dialect = dependencies, self._dialect_class(Project(root))
        self._lock = threading.RLock()
        self._explained: set[str] = set()
        self._without_code = Fingerprinter(lambda module: b"", WithoutCode(self._dialect.project))
        # The packer sets this, and calls `renew_module_changes` whenever its answers have changed.
        self.module_changes: FindChanges = lambda module: ()
        self.outliner = Outliner(self.of_part, self._parts_of_module, self._changes_in_outline)
        self.use_code_of(collector)

    def use_code_of(self, collector: Collector) -> None:
        """Take the user's modules from this collector from now on, as after a reload."""
        code = self.code = self._code_class(collector, self._dialect.project)
        self._fingerprinter = Fingerprinter(self._of_module, self._dialect, self._of_changes)
        self._files = code.of_listed_files()
        self._listed_modules = [source.module for snapshot in collector.listed_code for source in snapshot.sources]
        self.renew_module_changes()

    def renew_module_changes(self) -> None:
        """Drop all that was worked out from the answers of `module_changes`."""
        with self._lock:
            self._changes = ChangeDigests(lambda module: self.module_changes(module), self.code, self._dialect)
            self._fingerprinter.forget_module_digests()

    def _of_module(self, module: str) -> bytes:
        """The digest of the source that this code can reach, and of the script's changes that it can reach."""
        source = self.code.of_module(module)
        if changes := self._changes.reached_from(module):
            return digest(source, *[(change.name, change.digest) for change in changes])
        return source

    def _of_changes(self, obj: object) -> bytes:
        """The digest of the changes that a module, or a function or class of the script, can reach. Empty if none."""
        changes = self._changes.reached_by(obj)
        return digest(*[(change.name, change.digest) for change in changes]) if changes else b""

    def _parts_of_module(self, module: str) -> list[NamedDigest]:
        try:
            with self._lock:
                return [*self.code.files_of(module), *self._changes.reached_from(module)]
        except Unstable:
            return []

    def _changes_in_outline(self, obj: object) -> list[NamedDigest]:
        try:
            with self._lock:
                return self._changes.reached_by(obj)
        except Unstable:
            return []

    def _of_listed_files(self, name: str) -> bytes:
        """The digest of `files=`. Any task may import the modules among them, so changes to those count for all."""
        try:
            with self._lock:
                modules = [sys.modules.get(name, name) for name in self._listed_modules]
                changes = [change for module in modules for change in self._changes.reached_by(module)]
        except Unstable as reason:
            self._explain(name, reason)
            return os.urandom(16)
        if changes:
            return digest(self._files, *sorted({(change.name, change.digest) for change in changes}))
        return self._files

    def of_function(self, fn: Callable[..., Any], name: str, environment: bytes) -> bytes:
        """Return a function's key. `environment` stands for the initializer and the variables, if there are any."""
        return self._with_arguments_of(fn, self._of_function_with_code(fn, name, environment))

    def _of_function_with_code(self, fn: Callable[..., Any], name: str, environment: bytes) -> bytes:
        return digest(
            self.of(fn, name), self._of_listed_files(name), *([environment] if environment else []), *self._format
        )

    def of_atoms(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> str | bytes:
        """Return the key of arguments that are all numbers, text and the like. Their repr serves, and is cheapest."""
        text = repr((args, keywords))
        return self.of((args, keywords), "") if self._dialect.project.may_be_in_repr(text) else text

    def of_rows(self, rows: Sequence[Any], kinds: set[type], name: str) -> list[Any]:
        """Return a key for each row, which does not depend on its neighbours. `kinds` has their types, if known."""
        # An int is its own, as in a range; 1.0 and True must differ.
        if kinds == {int} and max(map(abs, rows)) < LARGEST_INT:
            return list(rows)
        if kinds and kinds <= {dict, tuple, list}:
            return self._of_each(rows, name)
        others = iter(self._of_each([row for row in rows if not is_atom(row)], name))
        return [next(others) if not is_atom(row) else row if type(row) is int else self._of_atom(row) for row in rows]

    def _of_atom(self, atom: object) -> str:
        below = self._dialect.project.below(atom) if type(atom) is str else None
        return repr(atom) if below is None else f"in the project {below!r}"

    def of_part(self, obj: object) -> bytes:
        """Return the fingerprint of a part of a call, for an outline. It is empty, with no warning, if not stable."""
        try:
            with self._lock:
                return self._fingerprinter.of(obj, self._dependencies)
        except Unstable:
            return b""

    def of(self, obj: object, name: str) -> bytes:
        """Return the key of any object. `name` is that of the task, for the warning if it has no stable one."""
        try:
            with self._lock:
                return self._fingerprinter.of(obj, self._dependencies)
        except Unstable as reason:
            self._explain(name, reason)
            return os.urandom(16)

    def of_arguments(self, obj: object, name: str) -> bytes:
        """As `of`, but with a part that leaves the user's code out."""
        with self._lock:
            uses = self._fingerprinter.code_uses
            key = self.of(obj, name)
            return key if self._fingerprinter.code_uses == uses else self._with_arguments_of(obj, key)

    def _with_arguments_of(self, obj: object, key: bytes) -> bytes:
        try:
            with self._lock:
                return joined(key, self._without_code.of(obj, self._dependencies))
        except Unstable:
            return key

    def _explain(self, name: str, reason: Unstable) -> None:
        if name not in self._explained:
            self._explained.add(name)
            log.warning("%s has no stable fingerprint, so the journal cannot reuse its results: %s", name, reason)

    def _of_each(self, rows: Sequence[Any], name: str) -> list[bytes]:
        """`of_arguments` for each row, but much faster."""
        with self._lock:
            uses = self._fingerprinter.code_uses
            keys = self._of_each_with_code(rows, name)
            if self._fingerprinter.code_uses == uses:
                return keys
            try:
                return list(map(joined, keys, self._without_code.of_each(rows)))
            except Unstable:
                return [self.of_arguments(row, name) for row in rows]

    def _of_each_with_code(self, rows: Sequence[Any], name: str) -> list[bytes]:
        try:
            with self._lock:
                return self._fingerprinter.of_each(rows)
        except Unstable:
            return [self.of(row, name) for row in rows]

    def let_go(self) -> None:
        """Drop the references to the user's functions, and so to all that they hold."""
        self._fingerprinter.let_go()
        self._without_code.let_go()

    def is_unstable(self, name: str) -> bool:
        return name in self._explained

    def classes_named(self, module: str, qualname: str) -> list[type]:
        """The by-value classes of that name which this run's calls have used."""
        # Without the lock, which a submitting thread may hold for long.
        return list(self._fingerprinter.classes.get((module, qualname), ()))

    def counterparts(self, recorded: type, candidates: Sequence[type]) -> list[type]:
        """Those of `candidates` that a class rebuilt from the journal may stand for."""
        if any(recorded is cls for cls in candidates) and not is_outdated(recorded):
            return [recorded]
        alike = [cls for cls in candidates if _outline(cls) == _outline(recorded)]
        if len(alike) < 2:
            return alike
        # Another fingerprinter, so that the rebuilt class does not become a candidate. Nor is it outdated.
        dialect = copy.copy(self._dialect)
        dialect.counts_outdated_classes = False
        of = Fingerprinter(self.code.of_module, dialect).of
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
