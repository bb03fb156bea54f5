"""This module defines how a node finds the random streams of its rows, in a script that has set a seed."""

import abc
from collections.abc import Sequence

from ..protocol.streams import TaskStream


class RandomStreams(abc.ABC):
    """This has a stream for each row. All follow from the seeds that were in force at the call, and from `family`."""

    __slots__ = ("family", "seeds")

    def __init__(self, seeds: tuple[tuple[str, bytes], ...], family: bytes) -> None:
        # Each seeded library with the digest of its seed; and a digest of the function and what all rows share.
        self.seeds, self.family = seeds, family

    @abc.abstractmethod
    def of_rows(self, rows: Sequence[int]) -> list[TaskStream]:
        """Return the streams of these rows. Any thread may ask."""
