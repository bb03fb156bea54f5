"""Makes the fingerprints of objects: equal in every process for equal behaviour, and different otherwise.

Small plain data takes the short way of `plain_data.py`, and all else is walked by `canonical.py`. This module chooses
between them, and keeps what is costly to work out again.
"""

import hashlib
import marshal
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import xxhash

from ..packing import context
from ..packing.inspection.ownership import own_libraries
from ..packing.inspection.unchanged import watch
from ..packing.parts import LARGE_BUFFER, pack
from ..packing.pickler import dumps
from ..packing.residents import Shared
from ..packing.views.overlaps import find_overlaps
from .canonical import Walk, Walked
from .dialect import Dialect
from .errors import Unstable
from .plain_data import NotPlain, PlainForms, flat_forms

_KEPT_SUMMARIES = 1024
_KEPT_BUFFERS = 16


class Fingerprinter:
    """Makes fingerprints, and remembers those of functions, classes and shared objects while they stay unchanged.

    Imported code counts by what `module_digest` says of it. That takes "module", or "module:name" where only that
    top-level name is used. `changes_digest` gives what the script has changed within the reach of a module or a
    by-value definition.
    """

    def __init__(
        self,
        module_digest: Callable[[str], bytes],
        dialect: Dialect | None = None,
        changes_digest: Callable[[object], bytes] = lambda obj: b"",
    ) -> None:
        self._known = _Known(module_digest, changes_digest, dialect or Dialect())
        # The by-value classes met so far, by module and qualified name.
        self.classes = self._known.classes

    def of(self, obj: object, leave_out: tuple[type, ...] = ()) -> bytes:
        """Return the 16 bytes of a fingerprint, or raise `Unstable`.

        Instances of `leave_out`, such as futures, count only as their positions among `pack`'s externals.
        """
        return _OnePass(self._known, leave_out).fingerprint(obj)

    def of_each(self, rows: Sequence[Any]) -> list[bytes]:
        """`of` for each row, but much faster for many small ones."""
        if flat := flat_forms(rows):
            start, rests = flat
            if not self._known.dialect.project.may_be_in(b"".join([start, *rests])):
                return list(map(self._known.hash, map((b"row" + start).__add__, rests)))
        return list(map(_OnePass(self._known, ()).fingerprint, rows))

    @property
    def code_uses(self) -> int:
        """A count that has grown whenever a fingerprint has depended on the user's code."""
        return self._known.code_uses

    def let_go(self) -> None:
        """Drop the functions that were walked, and so all that they hold."""
        self._known.summaries = {}

    def forget_module_digests(self) -> None:
        """Drop every kept fingerprint, since `module_digest` now gives other answers."""
        self._known.summaries, self._known.shared = {}, {}


class _Known:
    """What a `Fingerprinter` keeps from one call to the next."""

    def __init__(
        self, module_digest: Callable[[str], bytes], changes_digest: Callable[[object], bytes], dialect: Dialect
    ) -> None:
        self.dialect = dialect
        self.hash: Callable[[Any], bytes] = xxhash.xxh3_128_digest
        self.module_digest = module_digest
        self.changes_digest = changes_digest
        self.classes: dict[tuple[str, str], list[type]] = {}
        self.summaries: dict[tuple[int, tuple[type, ...]], tuple[Any, Callable[[], bool], Walked]] = {}
        self.libraries: dict[str, bytes] = {}
        self.shared: dict[bytes, bytes] = {}
        self.code_uses = 0


class _OnePass:
    """One call of a `Fingerprinter`. Nothing is taken to change meanwhile, so each part is checked only once."""

    def __init__(self, memory: _Known, leave_out: tuple[type, ...]) -> None:
        self.memory, self.leave_out, self.dialect = memory, leave_out, memory.dialect
        self.hash: Callable[[Any], bytes] = memory.hash
        self._plain_forms = PlainForms(self._describe, self.dialect)
        self._summaries: dict[int, tuple[Any, Walked]] = {}
        self._buffers: dict[int, tuple[Any, bytes]] = {}

    def fingerprint(self, obj: Any) -> bytes:
        try:
            try:
                form = marshal.dumps(self._plain_forms.form(obj), 2)
                if not self.dialect.project.may_be_in(form):
                    return self.hash(b"row" + form)
            except NotPlain:
                pass
            walk = Walk(self, summarise=True)
            digest = self._run(walk, obj)
            if len(walk.left_out) > 1 and not walk.is_in_pickle_order:
                return self.hash(digest + marshal.dumps(self._external_positions(obj, walk.left_out), 2))
            return digest
        except Unstable:
            raise
        except Exception as error:
            raise Unstable(f"it cannot be taken apart: {type(error).__name__}: {error}") from error

    def _describe(self, cls: type) -> tuple[bytes, frozenset[int]] | None:
        if issubclass(cls, self.leave_out):
            return None
        walk = Walk(self, summarise=True)
        digest = self._run(walk, cls)
        return None if walk.left_out else (digest, frozenset(walk.numbers))

    def _run(self, walk: Walk, root: Any) -> bytes:
        """Walks `root`, and adds the modules and libraries that rules said it needs."""
        notes = context.Notes()
        outer, context.current.notes = context.current.notes, notes
        try:
            digest = walk.run(root)
        finally:
            context.current.notes = outer
        # Equal arrays give other answers if a write to one shows in another.
        overlaps = find_overlaps(walk.mutables, walk.numbers.keys)
        if overlaps and (shared := overlaps.describe(walk.mutables)):
            digest = self.hash(digest + marshal.dumps(shared, 2))
        return self._with_needs(digest, notes)

    def _with_needs(self, digest: bytes, notes: context.Notes) -> bytes:
        needs = [*map(self.module_digest, notes.modules), *map(self._library_digest, notes.libraries)]
        needs = sorted(set(filter(None, needs)))
        return self.hash(b"".join([digest, *needs])) if needs else digest

    def _library_digest(self, library: str) -> bytes:
        if not self.dialect.counts_code:
            return b""
        self.memory.code_uses += 1
        known = self.memory.libraries
        if library not in known:
            digests = []
            for path in own_libraries(library):
                with open(path, "rb") as file:
                    digests.append(self.hash(file.read()))
            known[library] = b"".join(digests)
        return known[library]

    def _external_positions(self, obj: Any, left_out: list[Any]) -> list[int]:
        positions = {id(part): at for at, part in enumerate(pack(obj, leave_out=self.leave_out).externals)}
        if positions.keys() != set(map(id, left_out)):
            raise Unstable("it holds futures or handles in a place that has no fixed order")
        return [positions[id(part)] for part in left_out]

    def module_digest(self, name: str) -> bytes:
        digest = self.memory.module_digest(name)
        self.memory.code_uses += bool(digest)
        return digest

    def changes_digest(self, obj: object) -> bytes:
        digest = self.memory.changes_digest(obj)
        self.memory.code_uses += bool(digest)
        return digest

    def buffer_digest(self, buffer: pickle.PickleBuffer) -> bytes:
        """Return the digest of a buffer. The last few large ones are remembered, since many rows may hold one array."""
        view = buffer.raw()
        array = view.obj
        if view.nbytes < LARGE_BUFFER or getattr(array, "nbytes", None) != view.nbytes:
            return self.hash(view)
        if id(array) not in self._buffers:
            if len(self._buffers) >= _KEPT_BUFFERS:
                del self._buffers[next(iter(self._buffers))]
            self._buffers[id(array)] = array, self.hash(view)
        return self._buffers[id(array)][1]

    def summary(self, definition: Any) -> Walked:
        self.memory.code_uses += 1
        if id(definition) not in self._summaries:
            if len(self._summaries) >= _KEPT_SUMMARIES:
                self._summaries.clear()
            self._summaries[id(definition)] = definition, self._current_summary(definition)
        return self._summaries[id(definition)][1]

    def _current_summary(self, definition: Any) -> Walked:
        kept, key = self.memory.summaries, (id(definition), self.leave_out)
        if (entry := kept.get(key)) and entry[1]():
            return entry[2]
        is_unchanged = watch(definition)
        walk = Walk(self, summarise=False)
        digest = self._run(walk, definition)
        if changes := self.changes_digest(definition):
            digest = self.hash(digest + changes)
        summary = Walked(digest, walk.mutables[1:], list(walk.numbers)[1:], walk.left_out)
        kept.pop(key, None)
        if is_unchanged:
            if len(kept) >= _KEPT_SUMMARIES:
                kept.clear()
            kept[key] = definition, is_unchanged, summary
        return summary

    def shared_digest(self, handle: Shared) -> bytes:
        """Return the digest of what a `share` handle stands for.

        Workers get the object as it was when shared. If it has changed since, its pickle must do.
        """
        self.memory.code_uses += 1
        known, key = self.memory.shared, handle._farcall_digest
        if key not in known:
            obj = handle._farcall_object
            is_same = hashlib.sha256(dumps(obj)).digest() == key
            notes = handle._farcall_notes
            content = _OnePass(self.memory, ()).fingerprint(obj) if is_same else self._with_needs(key, notes)
            if len(known) >= _KEPT_SUMMARIES:
                known.clear()
            known[key] = content
        return known[key]

    def met_class(self, cls: type) -> None:
        known = self.memory.classes.setdefault((cls.__module__, cls.__qualname__), [])
        if not any(other is cls for other in known):
            known.append(cls)
