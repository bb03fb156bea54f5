"""What the two sides of the spool tell each other. Records cross as plain tuples."""

import os
import time
from collections.abc import Collection, Mapping
from typing import NamedTuple

CLOSED = "closed"
# A job that has nothing else to say sends a beat this often.
BEAT_SECONDS = 4.0
# How long an order waits for a job that is not on the node which it doubts.
DOUBT_SECONDS = 60


class Terms(NamedTuple):
    """What a job must know before it takes an order."""

    resources: Mapping[str, float]
    # The seconds that the job must have left.
    seconds: float
    # Names of workers, or of their nodes.
    avoid: Collection[str]
    # A node that may be broken. It is avoided only for as long as a job elsewhere may come.
    doubted: str | None = None


class Offer(NamedTuple):
    """A job's account of itself, sent with each beat."""

    # Its host's name, which jobs in one worker of the engine may share.
    name: str
    shape: str
    # It runs as many batches at once as fit these. Without them, or if none fits, it runs one.
    totals: Mapping[str, float] = {}
    node: str = ""

    def is_avoided(self, terms: Terms) -> bool:
        return self.name in terms.avoid or self.node in terms.avoid or self.node == terms.doubted


def shape_of(key: str) -> str:
    return key.partition("-")[2]


def shows(*paths: str, within: float) -> bool:
    """Wait for any of these files."""
    deadline, pause = time.monotonic() + within, 0.005
    while not any(map(os.path.exists, paths)):
        if time.monotonic() > deadline:
            return False
        try:
            for path in paths:
                # Opening its folder makes a network filesystem drop what it has cached of it.
                os.scandir(os.path.dirname(path)).close()
        except FileNotFoundError:
            return False
        time.sleep(pause)
        pause = min(2 * pause, 0.5)
    return True
