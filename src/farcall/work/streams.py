"""This module defines how a node finds the random streams of its rows, in a script that has set a seed."""

import abc
from collections.abc import Sequence

from ..protocol.streams import Stream, seed_digest, seed_label


class RandomStreams(abc.ABC):
    """This has a stream for each row. All follow from the seeds that were in force at the call, and from `family`."""

    __slots__ = ("family", "seeds")

    def __init__(self, seeds: tuple[tuple[str, bytes], ...], family: bytes) -> None:
        # Each seeded library with the digest of its seed; and a digest of the function and what all rows share.
        self.seeds, self.family = seeds, family

    @abc.abstractmethod
    def of_rows(self, rows: Sequence[int]) -> list[Stream]:
        """Return the streams of these rows. Any thread may ask."""

    def digests(self, label: str, rows: Sequence[int]) -> list[bytes]:
        """Return, for the journal, the value that each of these rows has under the label, or b"" if it has none."""
        for at, (library, seed) in enumerate(self.seeds):
            if seed_label(library) == label:
                return [seed_digest(seed, numbers[at]) for _, _, _, numbers in self.of_rows(rows)]
        return [b""] * len(rows)
