"""This module keeps the measurements from which batches are sized."""

import math

from ..protocol.resources import Amounts

_FASTEST = 1e-8


class Pace:
    """A pace says how long the tasks of one function or stage have lately taken, and how large their results were."""

    __slots__ = ("bytes", "enlarged", "longest", "sample", "seconds")

    def __init__(self) -> None:
        # These are for one task. A task that was never measured counts as long.
        self.seconds = math.inf
        self.bytes = self.longest = 0.0
        # How many tasks the last measurement was of.
        self.sample = 0
        # For each request that proved to have too little memory, the one to use instead.
        self.enlarged: dict[Amounts, Amounts] = {}

    def observe(self, seconds: float, size: float, sample: int = 1) -> None:
        """Take in a measurement. A speed-up may be luck, so it counts by half, unless far more tasks showed it."""
        seconds = max(seconds, _FASTEST)
        doubtful = seconds < self.seconds and sample < 16 * self.sample
        self.seconds = math.sqrt(seconds * self.seconds) if doubtful else seconds
        self.bytes, self.sample, self.longest = size, sample, max(self.longest, seconds)
