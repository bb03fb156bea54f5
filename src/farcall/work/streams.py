"""The random streams of a call or an array."""

import abc
from collections.abc import Sequence

from ..protocol.streams import Stream


class Streams(abc.ABC):
    """Has a stream for each row. All follow from the seeds that were in force at the call, and from `family`."""

    __slots__ = ("family", "seeds")

    def __init__(self, seeds: tuple[tuple[str, bytes], ...], family: bytes) -> None:
        # Each seeded library with the digest of its seed; and a digest of the function and what all rows share.
        self.seeds, self.family = seeds, family

    @abc.abstractmethod
    def of_rows(self, rows: Sequence[int]) -> list[Stream]:
        """Any thread may ask."""
