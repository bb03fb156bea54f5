"""The records and names that both sides of the spool know. Records cross as plain tuples."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

FOLDERS = ("alive", "blobs", "ended", "orders", "progress", "replies", "running")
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
    # As in `Batch`.
    takes_slot: bool = True


class Offer(NamedTuple):
    """An offer is a job's account of itself, which it sends when it starts."""

    # Its host's name, which jobs in one worker of the engine may share.
    name: str
    shape: str
    # It runs as many batches at once as fit these. Without them, or if none fits, it runs one.
    totals: Mapping[str, float] = {}
    node: str = ""

    @property
    def slots(self) -> int:
        return max(1, int(self.totals.get("CPU", 1)))

    def is_avoided(self, terms: Terms) -> bool:
        return self.name in terms.avoid or self.node in terms.avoid or self.node == terms.doubted


class Label(NamedTuple):
    """An order's label is what a later client needs to know of it. It follows the terms in the order's file."""

    attempt: str
    blobs: Collection[str]
    # From `Handover`. It is empty without a journal, and for a batch whose results are not recorded.
    manifest: bytes


def make_key(number: int, generation: int, terms_digest: str, shape: str, *, is_spare: bool) -> str:
    """Name an order. Keys sort by age, with the spare ones last.

    A job that has read one order's terms knows all with the same digest.
    """
    return f"{is_spare:d}_{number:09}_{generation}.{terms_digest}-{shape}"


def number_of(key: str) -> int:
    return int(key.split("_")[1])


def generation_of(key: str) -> int:
    return int(key.partition(".")[0].split("_")[2])


def shape_of(key: str) -> str:
    return key.partition("-")[2]


def digest_of(key: str) -> str:
    return key.partition("-")[0].partition(".")[2]
