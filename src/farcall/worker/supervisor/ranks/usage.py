"""Joins what the ranks of a task have used into what the task has used, for its result and for its checkpoints."""

import functools
import hashlib
import itertools
import os
from collections.abc import Iterator, Sequence

from ....protocol.batches import Saved, UsedSoFar, encode
from ....protocol.facts import KINDS_OF_OUTPUT, KINDS_OF_PATH, BatchUsage, Fact, Kind, Use
from ....system.file_states import PathState
from ....system.files import PART_SIZE, open_patiently, publish, remove


def joined_usage(encoded: Sequence[bytes]) -> bytes:
    """Return one encoded `BatchUsage` for those of the ranks, each of which has run just this task."""
    usages = [BatchUsage.decode(data) for data in encoded if data]
    if not usages:
        return b""
    left: dict[str, tuple[PathState, int, bool | None]] = {}
    found: dict[Fact, None] = {}
    own: list[Fact] = []
    for usage in usages:
        _, use = usage.uses[0]
        found |= dict.fromkeys((kind, name, state, 0) for kind, name, state, _ in usage.facts[: use.length])
        own += (fact for fact in use.own if fact[0] != Kind.HEEDLESS)  # Another rank may have looked for it.
        for path, (state, seen_at, _) in usage.left.items():
            if path not in left or seen_at > left[path][1]:
                left[path] = state, seen_at, False

    # As within one process, a file that the task writes counts as it was left, and not as some rank has found it.
    outputs = {name for kind, name, _, _ in own if kind in KINDS_OF_OUTPUT}
    read = {name for kind, name, _, _ in found if kind == Kind.READ}
    facts = [fact for fact in found if not (fact[0] in KINDS_OF_PATH and fact[1] in outputs)]
    for position, (kind, name, _, _) in enumerate(own):
        if kind in KINDS_OF_OUTPUT:
            own[position] = Kind.UPDATED if name in read else kind, name, left[name][0], 0

    # Checkpoints that rest on the same facts share a log.
    log = hashlib.blake2b(encode((usages[0].log, facts)), digest_size=8).digest()
    distant = [usage.folders for usage in usages if usage.folders is not None]
    return BatchUsage(
        uses=[(0, Use(log, len(facts), found=list(range(len(facts))), own=list(dict.fromkeys(own))))],
        log=log,
        start=0,
        facts=facts,
        with_paths=[0] if any(usage.with_paths for usage in usages) else [],
        left=left,
        folders={path: identity for folders in distant for path, identity in folders.items()} if distant else None,
        prefix=usages[0].prefix,
        copy_root=usages[0].copy_root,
    ).encode()


class WaitingCheckpoints:
    """Rank 0's checkpoints, which wait for the other ranks to say what they have used.

    With a journal, a checkpoint holds only while the inputs of all ranks do. Rank 0 cannot wait for the answers itself,
    since a rank that waits for it in compiled code may be unable to give one.
    """

    def __init__(self, folder: str, ranks: int) -> None:
        self._folder, self._others = folder, range(1, ranks)
        self._waiting: list[Saved] = []
        # The latest of each rank.
        self.answers = dict.fromkeys(self._others, UsedSoFar(0, b""))

    @property
    def awaited(self) -> list[int]:
        """The ranks that the latest checkpoint waits for."""
        return self._behind(self._waiting[-1]) if self._waiting else []

    def add(self, saved: Saved) -> None:
        """Keep a new checkpoint. The oldest stays too, so that one gets through however slow the answers are."""
        if len(self._waiting) > 1:
            remove(os.path.join(self._folder, self._waiting.pop().blob))
        self._waiting.append(saved)

    def take_whole(self) -> Iterator[Saved]:
        """Yield those for which all ranks have answered, each in a new file that starts with the joined inputs."""
        while self._waiting and not self._behind(self._waiting[0]):
            saved = self._waiting.pop(0)
            path, name = os.path.join(self._folder, saved.blob), f"{saved.blob}-joined"
            with open_patiently(path, "rb") as file:
                own = file.read(int.from_bytes(file.read(8)))
                inputs = joined_usage([own, *(self.answers[rank].files for rank in self._others)])
                state = iter(functools.partial(file.read, PART_SIZE), b"")
                publish(os.path.join(self._folder, name), itertools.chain([len(inputs).to_bytes(8), inputs], state))
            remove(path)
            yield saved._replace(blob=name, size=saved.size - len(own) + len(inputs))

    def _behind(self, saved: Saved) -> list[int]:
        return [rank for rank in self._others if self.answers[rank].serial < saved.serial]
