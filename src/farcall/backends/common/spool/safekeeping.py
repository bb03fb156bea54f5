"""Safekeeping is how a job leaves its work in the shared folder for a client that is not there to hear of it.

A message is removed as soon as it is read, and a client may die before its journal has what it read. So the end of each
batch is also kept in `ended/`, until a client has recorded it. While nobody listens, the job's file in `progress/` says
how its batches stand.
"""

import binascii
import collections
import contextlib
import functools
import math
import os
import pickle
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from ....protocol.batches import Printed, Report, encode
from ....protocol.pipes import BARS
from ....system.files import read_parts, remove
from .file_calls import CALLS_TO_WRITE, patiently, write_whole

PROGRESS_SECONDS = 10
# So many characters of a batch's latest output are kept.
_MOST_OUTPUT = 256 << 10


class Kept(NamedTuple):
    """This is a job's latest word of a batch."""

    # It has the batch's latest output, and names its latest checkpoint.
    report: Report
    # Those of the blobs that the report names.
    checksums: Mapping[str, int]
    # When the report was made, by `time.time`.
    seen: float

    def flattened(self) -> tuple[Any, ...]:
        return self.report.encode(), self.checksums, self.seen

    @classmethod
    def of(cls, flattened: tuple[Any, ...]) -> "Kept":
        report, checksums, seen = flattened
        return cls(Report.decode(report), checksums, seen)


def seal(content: object) -> bytes:
    """Encode something behind a checksum."""
    data = encode(content)
    return binascii.crc32(data).to_bytes(4) + data


def unseal(sealed: bytes) -> Any:
    """Return what was sealed, or None if it is damaged or incomplete."""
    data = sealed[4:]
    return pickle.loads(data) if data and binascii.crc32(data).to_bytes(4) == sealed[:4] else None


def checksum_of_blob(path: "str | os.PathLike[str]") -> int:
    return functools.reduce(lambda checksum, part: binascii.crc32(part, checksum), read_parts(path), 0)


class _Account:
    """An account sums up the reports of one batch."""

    def __init__(self) -> None:
        self.latest = Kept(Report("", time.time()), {}, time.time())
        self._output: collections.deque[Printed] = collections.deque()
        self._characters = 0

    def add(self, report: Report, checksums: Mapping[str, int]) -> None:
        for printed in report.output:
            if printed.stream != BARS:
                self._output.append(printed._replace(text=printed.text[-_MOST_OUTPUT:]))
                self._characters += len(self._output[-1].text)
        while self._characters > _MOST_OUTPUT:
            self._characters -= len(self._output.popleft().text)
        self.latest = Kept(report._replace(output=list(self._output)), checksums, time.time())


class Safekeeping:
    """This writes one job's files in `ended/` and `progress/`. Each batch's thread tells it of that batch."""

    def __init__(self, folder: str, job: str, file_wait: float, spend: Callable[[int], None]) -> None:
        self._folder, self._job, self._file_wait, self._spend = folder, job, file_wait, spend
        self._accounts: dict[str, _Account] = collections.defaultdict(_Account)
        self._lock = threading.Lock()
        # The batches that the file in `progress/` tells of, and when it must be written again.
        self._shown: Collection[str] = ()
        self._due = -math.inf
        # Checksums of checkpoints, by name. They are worked out only when nobody listens.
        self._of_checkpoints: dict[str, int] = {}

    def note(self, key: str, report: Report) -> None:
        """Take a report of a batch that still runs."""
        with self._lock:
            account = self._accounts[key]
            before = account.latest.report
            saved = report.saved._replace(data=None, offset=0) if report.saved else before.saved
            account.add(report._replace(saved=saved), {})
            if saved != before.saved or report.outcome != before.outcome:
                self._due = -math.inf

    def keep_end(self, key: str, reply: Report, blobs: Iterable[str]) -> None:
        """Keep the reply of a batch. If that fails, a client that lives still gets it as a message."""
        with self._lock:
            account = self._accounts.pop(key, None) or _Account()

        def write() -> None:
            write_whole(f"{self._folder}/ended/{key}", seal(account.latest.flattened()))

        with contextlib.suppress(OSError):
            account.add(reply, {name: self._checksum(name) for name in blobs})
            patiently(write, self._file_wait)

    def show_progress(self, unheard: Collection[str]) -> None:
        """Write how these batches stand, if that is due. Only the job's main thread calls it."""
        if not unheard or (time.monotonic() < self._due and unheard == self._shown):
            return
        with self._lock:
            self._shown, self._due = unheard, time.monotonic() + PROGRESS_SECONDS
            latest = {key: self._accounts[key].latest for key in unheard if key in self._accounts}
        known, self._of_checkpoints = self._of_checkpoints, {}
        for key, kept in latest.items():
            if saved := kept.report.saved:
                with contextlib.suppress(OSError):  # A newer one has replaced it, and makes this due again.
                    self._of_checkpoints[saved.blob] = known.get(saved.blob) or self._checksum(saved.blob)
                    latest[key] = kept._replace(checksums={saved.blob: self._of_checkpoints[saved.blob]})
        self._spend(CALLS_TO_WRITE)
        with contextlib.suppress(OSError):
            content = {key: kept.flattened() for key, kept in latest.items()}
            write_whole(f"{self._folder}/progress/{self._job}", seal(content))

    def close(self) -> None:
        if self._shown and not self._accounts:
            remove(f"{self._folder}/progress/{self._job}")

    def _checksum(self, blob: str) -> int:
        return patiently(lambda: checksum_of_blob(f"{self._folder}/blobs/{blob}"), self._file_wait)
