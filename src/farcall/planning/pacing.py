"""How many tasks fit in a batch, from what earlier ones took."""

import math

MOST_TASKS = 200_000
# Bytes of inputs, and of results, that a batch aims to stay under.
MOST_BYTES = 4 << 20
_FASTEST = 1e-8


class Pace:
    __slots__ = ("bytes", "seconds")

    def __init__(self) -> None:
        # Per task. Until one is measured, each goes alone.
        self.seconds = math.inf
        self.bytes = 0.0

    def observe(self, seconds: float, size: float) -> None:
        """A slow-down counts at once. A speed-up counts by half, on a log scale, as it may be luck."""
        seconds = max(seconds, _FASTEST)
        self.seconds = math.sqrt(seconds * self.seconds) if seconds < self.seconds < math.inf else seconds
        self.bytes = size

    def batch_size(self, available: int, slots: int, weight: float, box: float, overhead: float) -> int:
        fitting = min(box / self.seconds, MOST_BYTES / max(1.0, weight, self.bytes), MOST_TASKS)
        # The last tasks are spread over all slots, but not so thinly that the batches cost more than the tasks.
        share = max(available / slots, 4 * overhead / self.seconds)
        return max(1, min(int(fitting), math.ceil(share)))
