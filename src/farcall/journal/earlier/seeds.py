"""Ties the results of earlier formats to the seeds under which they were first reused.

Those formats did not record which tasks drew random numbers. An unchanged program must still resume, so the first
run takes the results whatever its seeds are. From then on, other seeds run them all again.
"""

import collections

from ...work.intervals import IndexSet
from ...work.nodes import Node
from ..database import Database


class EarlierSeeds:
    """The journal's table of which earlier results belong to which seeds. The thread of lookups asks, and the writer's
    saves.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        # By the digests of some seeds, joined: the ids of the results that were first reused under those.
        self._results: dict[bytes, IndexSet] = collections.defaultdict(IndexSet)
        self._unsaved: collections.deque[tuple[int, int, bytes]] = collections.deque()
        for first, count, seeds in database.select("SELECT result, count, seeds FROM earlier_seeds"):
            if type(first) is type(count) is int:
                self._results[seeds].add(first, first + count)

    def tied_to_others(self, node: Node, start: int, stop: int) -> IndexSet:
        """Return the ids that belong to other seeds than the calls of `node` have, and tie the rest to these."""
        streams = node.streams
        seeds = b"".join(digest for _, digest in sorted(streams.seeds)) if streams else b""
        others, untied = IndexSet(), IndexSet(start, stop)
        for known, results in self._results.items():
            for run in results.within(start, stop):
                untied.remove(*run)
                if known != seeds:
                    others.add(*run)
        for first, last in untied:
            self._results[seeds].add(first, last)
            self._unsaved.append((first, last - first, seeds))
        return others

    def save(self) -> None:
        while self._unsaved:
            self._database.put("earlier_seeds", *self._unsaved.popleft())
