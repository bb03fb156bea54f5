"""The client knows each job that serves the spool as a peer, and tells here whether it still lives."""

import dataclasses
import math
import time
from collections.abc import Collection, Iterable

from .client import Spool
from .messages import BEAT_SECONDS, FULL, Offer, Terms

FROZEN_SECONDS = 40.0
_LISTING_SECONDS = 2.5
# A longer gap between two polls is the client's own, or the file system's, and does not count as a job's silence.
_LONGEST_GAP = 5.0


@dataclasses.dataclass
class Peer:
    """A peer is a job that has been heard from. It has no offer yet if its first message is late."""

    offer: Offer | None = None
    ends_at: float = math.inf
    has_worked: bool = False
    # The seconds since it last showed that it lives, the name by which it last did, and whether that is too long ago.
    silence: float = 0.0
    sign: str = ""
    is_frozen: bool = False
    # Why it ended, once all its messages are in: "idle", "drained", "closed", "signalled" or "failed".
    ended: str = ""
    # The batches of earlier clients that it runs: each one's key and terms, and when it began.
    inherited: Collection[tuple[str, Terms, float]] = ()
    # How many of its files have been read.
    received: int = 0
    # What it said last: why it ends, and how many files it has sent in all.
    farewell: tuple[str, int] | None = None


class SilenceWatch:
    """The watch counts each peer's silence, and calls it frozen only when the folder cannot be to blame."""

    def __init__(self, spool: Spool, peers: dict[str, Peer], ended: Collection[str]) -> None:
        self._spool, self._peers, self._ended = spool, peers, ended
        self._counted_at = self._listed_at = time.monotonic()

    def count(self) -> None:
        """Add the time since the last poll to every silence."""
        now = time.monotonic()
        gap, self._counted_at = min(now - self._counted_at, _LONGEST_GAP), now
        for peer in self._peers.values():
            peer.silence += gap

    def judge(self, *, expects_jobs: bool) -> None:
        """Bring `is_frozen` up to date. Raise `BackendError` if a job is silent because the folder is full."""
        if (self._peers or expects_jobs) and time.monotonic() > self._listed_at + _LISTING_SECONDS:
            self._read(self._spool.signs_of_life())
        limit = max(FROZEN_SECONDS, self._spool.file_wait + 2 * BEAT_SECONDS)
        if any(peer.silence > limit and not (peer.is_frozen or peer.farewell) for peer in self._peers.values()):
            if (signs := self._spool.current_signs_of_life()) is not None:
                self._read(signs)
            else:
                for peer in self._peers.values():
                    peer.silence = 0
        for peer in self._peers.values():
            peer.is_frozen = peer.silence > limit and not peer.farewell

    def _read(self, signs: Iterable[str]) -> None:
        self._listed_at = time.monotonic()
        # A failed rename may have left a job with two signs, which must not take turns at looking new.
        for job, sign in {sign.rpartition(".")[0]: sign for sign in sorted(signs, key=_newest_last)}.items():
            if sign.endswith(FULL):
                raise self._spool.full(f"job {job} has no space for what it sends")
            if job in self._ended:
                self._spool.remove_sign(sign)
            elif (peer := self._peers.get(job)) and sign != peer.sign:
                peer.sign, peer.silence = sign, 0


def _newest_last(sign: str) -> tuple[int, str]:
    return len(sign), sign
