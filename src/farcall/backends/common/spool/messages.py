"""The records and names that both sides of the spool know. Records cross as plain tuples."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

FOLDERS = ("alive", "blobs", "orders", "replies", "running")
CLOSED = "closed"
# A job that has had nothing to say for this long renames its sign of life.
BEAT_SECONDS = 6.0
# The name of a sign of life ends in this when its job finds no room for its messages.
FULL = "full"
# How long an order waits for a job that is not on the node which it doubts.
DOUBT_SECONDS = 60


class Terms(NamedTuple):
    """An order's terms are what a job must know before it takes the order."""

    resources: Mapping[str, float]
    # The seconds that the job must have left.
    seconds: float
    # Names of workers, or of their nodes.
    avoid: Collection[str]
    # A node that may be broken. It is avoided only for as long as a job elsewhere may come.
    doubted: str | None = None


class Offer(NamedTuple):
    """An offer is a job's account of itself, which it sends when it starts."""

    # Its host's name, which jobs in one worker of the engine may share.
    name: str
    shape: str
    # It runs as many batches at once as fit these. Without them, or if none fits, it runs one.
    totals: Mapping[str, float] = {}
    node: str = ""

    def is_avoided(self, terms: Terms) -> bool:
        return self.name in terms.avoid or self.node in terms.avoid or self.node == terms.doubted


def make_key(number: int, terms_digest: str, shape: str) -> str:
    """Name an order. Keys sort by age, and a job that has read one order's terms knows all with the same digest."""
    return f"{number:09}.{terms_digest}-{shape}"


def shape_of(key: str) -> str:
    return key.partition("-")[2]


def digest_of(key: str) -> str:
    return key.partition("-")[0].partition(".")[2]
