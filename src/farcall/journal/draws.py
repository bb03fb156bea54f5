"""This module knows which of a journal's results were drawn from copies of the user's generators."""

import weakref
from typing import NamedTuple

from ..packing.randomness.copies import SentGenerator
from ..work.nodes import Node


class _Reused(NamedTuple):
    """This names the task whose recorded result was reused."""

    node: "weakref.ref[Node]"
    row: int
    label: str


class RecordedDraws:
    """This keeps a task from repeating the draws of a result that this run reuses. Any thread may use it.

    A draw is known by `Draw.key`. The script's generators have no identity that lasts from run to run, so for those the
    key is only a state, and it counts only against a generator that has gone to several tasks.
    """

    def __init__(self) -> None:
        self._reused: dict[bytes, _Reused] = {}
        # What tasks of this run have drawn from: generators that the script has sent, and those made on workers.
        self._sent: weakref.WeakValueDictionary[bytes, SentGenerator] = weakref.WeakValueDictionary()
        self._made: set[bytes] = set()

    def may_reuse(self, key: bytes, node: Node, row: int) -> bool:
        """Say whether a recorded result with this draw repeats none of this run's. If so, it is taken to be reused."""
        if key in self._made or ((sent := self._sent.get(key)) and sent.tasks != 1):
            return False
        self._reused.setdefault(key, _Reused(weakref.ref(node), row, node.label(row)))
        return True

    def note(self, key: bytes, sent: SentGenerator | None, node: Node, row: int) -> str | None:
        """Note that a task has drawn. Return the name of the reused task whose draws it repeats, if there is one."""
        reused = self._reused.get(key)
        if reused and (reused.node() is not node or reused.row != row) and not (sent and sent.tasks == 1):
            return reused.label
        if sent:
            self._sent[key] = sent
        else:
            self._made.add(key)
        return None
