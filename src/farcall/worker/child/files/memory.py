"""What a process has read, and may have kept for later tasks."""

import os
import sys
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from ....protocol.files import Kept, Seen
from .reach import Holdings, identity_of

# A reply can be lost, so a log is sent whole again, as often as comes to this many files for each batch.
_RESENT_PER_BATCH = 100


class ReadLog:
    """Files in the order in which they were read."""

    def __init__(self) -> None:
        self.id = os.urandom(8)
        self.files: list[Seen] = []
        self._members: set[Seen] = set()
        self.sent = self.batches = 0

    def add(self, seen: Seen) -> None:
        if seen not in self._members:
            self._members.add(seen)
            self.files.append(seen)


class Code:
    """What the tasks of one function have in common."""

    def __init__(self) -> None:
        self.log = ReadLog()
        # As they were spelled, with the time of their last change: files of the log that its tasks may read again.
        self.usual: dict[str, int] = {}
        # What its tasks can reach; and what had changed, of that, after they read the log's first `compared` files.
        self.holders: set[Hashable] = set()
        self.changed: set[Hashable] = set()
        self.compared = 0
        self.constants: set[str] = set()
        self.first_seen: dict[Hashable, Holdings] = {}
        self.modules = 0
        # The given folders that its tasks have written to, and those that several have.
        self.filled: set[str] = set()
        self.outputs: set[str] = set()


class Memory:
    """A file concerns the later tasks with the same argument if that named it, and else those with the same code."""

    def __init__(self) -> None:
        # Of imports and the initializer.
        self.everywhere = ReadLog()
        self.in_folder: dict[str, ReadLog] = {}
        self.named: dict[str, dict[str, Seen]] = {}
        self._codes: dict[Hashable, Code] = {}
        self._keepers: list[Code] = []
        self._in_use: dict[ReadLog, None] = {}

    @property
    def depends_on_arguments(self) -> bool:
        return bool(self.named or self.in_folder or self._keepers)

    def code_of(self, roots: Sequence[Any], folder: str) -> Code:
        """Before a task whose function is the first of `roots`. The others are among its arguments."""
        key = identity_of(roots[0]), folder
        code = self._codes.get(key) or self._codes.setdefault(key, Code())
        has_imported, code.modules = code.modules != len(sys.modules), len(sys.modules)
        for root in roots:
            if has_imported or identity_of(root) not in code.first_seen:
                reach = Holdings(root)
                code.first_seen.setdefault(identity_of(root), reach)
                code.holders.update(reach.holders)
                code.constants.update(reach.constants if root is roots[0] else ())
        return code

    def look_for_keeping(self, code: Code, roots: Sequence[Any]) -> None:
        """After some tasks of `code`. If nothing within their reach has changed, no other code can have their files."""
        if code.compared == len(code.log.files):
            return
        code.compared = len(code.log.files)
        for root in roots:
            code.changed |= Holdings(root).changed_since(code.first_seen[identity_of(root)])
        if code.changed and code not in self._keepers:
            self._keepers.append(code)

    def logs_for(self, code: Code) -> list[ReadLog]:
        others = [other for other in self._keepers if other is not code and not other.changed.isdisjoint(code.holders)]
        return [self.everywhere, code.log, *(other.log for other in others)]

    def positions_in(self, logs: Iterable[ReadLog]) -> list[Kept]:
        logs = [log for log in logs if log.files]
        self._in_use.update(dict.fromkeys(logs))
        return [(log.id, len(log.files)) for log in logs]

    def parts_to_send(self, *, is_final: bool) -> list[tuple[bytes, int, list[Any]]]:
        """Of the logs that this batch's tasks depend on. Only a final reply counts as sent."""
        parts = []
        for log in self._in_use:
            is_whole = (log.batches + 1) * _RESENT_PER_BATCH >= len(log.files)
            start = 0 if is_whole else log.sent
            parts.append((log.id, start, list(map(tuple, log.files[start:]))))
            if is_final:
                log.sent, log.batches = len(log.files), 0 if is_whole else log.batches + 1
        if is_final:
            self._in_use.clear()
        return parts
