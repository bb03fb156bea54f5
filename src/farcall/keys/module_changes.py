"""Makes the digests by which a journal's keys count what the script has changed in modules since their import."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from .code import CodeDigests, NamedDigest
from .dialect import Dialect
from .errors import Unstable
from .objects import Fingerprinter

# Takes "module:name"; or "module", for what importing it uses; or a module, function or class itself. Gives the changed
# values that this can reach, each after its label.
# A label names one value in the user's words, such as "config.SCALE".
FindChanges = Callable[[object], Iterable[tuple[str, object]]]


class _Change(NamedTuple):
    """Holds the digest of one changed value, and the code through which it can reach further changes."""

    named: NamedDigest
    # The code that the value refers to, as "module" or "module:function".
    refers_to: list[str]


class ChangeDigests:
    """Works out and keeps the digests of changed values. It is replaced when the script changes a module again."""

    def __init__(self, find: FindChanges, code: CodeDigests, dialect: Dialect) -> None:
        self._find, self._code, self._dialect = find, code, dialect
        self._by_module: dict[str, list[NamedDigest]] = {}
        self._by_label: dict[str, _Change] = {}

    def reached_from(self, module: str) -> list[NamedDigest]:
        """The changes that this code can reach, also through the functions and classes in other changed values."""
        if module not in self._by_module:
            self._by_module[module] = self.reached_by(module)
        return self._by_module[module]

    def reached_by(self, start: object) -> list[NamedDigest]:
        """As `reached_from`, for all that `find` takes. The answer is not kept."""
        found: dict[str, NamedDigest] = {}
        pending = [start]
        for each in pending:
            for label, value in self._find(each):
                change = self._change(label, value)
                found[label] = change.named
                pending += [other for other in change.refers_to if other not in pending]
        return [found[label] for label in sorted(found)]

    def _change(self, label: str, value: object) -> _Change:
        if label not in self._by_label:
            refers_to: dict[str, None] = {}

            def source_digest(module: str) -> bytes:
                # Only the source counts here, because a changed value may refer to its own module.
                refers_to[module] = None
                return self._code.of_module(module)

            try:
                digest = Fingerprinter(source_digest, self._dialect).of(value)
            except Unstable as reason:
                raise Unstable(f"it can reach {label}, and {reason}") from reason
            self._by_label[label] = _Change(NamedDigest(label, digest), list(refers_to))
        return self._by_label[label]
