"""This module keeps the measurements from which batches are sized."""

import math

from ..protocol.resources import Amounts

_FASTEST = 1e-8


class Pace:
    """A pace says how long the tasks of one function or stage have lately taken, and how large their results were."""

    __slots__ = ("bytes", "enlarged", "guess", "latest_stage", "longest", "sample", "seconds")

    def __init__(self) -> None:
        # These are for one task. A task that was never measured counts as long.
        self.seconds = math.inf
        self.bytes = self.longest = 0.0
        # How many tasks the last measurement was of.
        self.sample = 0
        # For each request that proved to have too little memory, the one to use instead.
        self.enlarged: dict[Amounts, Amounts] = {}
        # For a function: the pace of its latest stage. For a stage: the seconds of the one before it.
        self.latest_stage: Pace | None = None
        self.guess = math.inf

    @property
    def likely_seconds(self) -> float:
        return self.seconds if self.sample else self.guess

    def for_a_new_stage(self) -> "Pace":
        """Return the pace of this function's next stage, so that each round of an optimiser need not be timed anew.

        Other arguments may take far longer, so the guess only sizes the first batches, and never a job.
        """
        pace = Pace()
        if self.latest_stage:
            pace.guess = self.latest_stage.likely_seconds
        self.latest_stage = pace
        return pace

    def observe(self, seconds: float, size: float, sample: int = 1) -> None:
        """Take in a measurement. A speed-up may be luck, so it counts by half, unless far more tasks showed it."""
        seconds = max(seconds, _FASTEST)
        doubtful = seconds < self.seconds and sample < 16 * self.sample
        self.seconds = math.sqrt(seconds * self.seconds) if doubtful else seconds
        self.bytes, self.sample, self.longest = size, sample, max(self.longest, seconds)
