"""What a supervisor tells the client while a batch runs: output, early results, checkpoints and signs of life."""

import math
import os
import time
from collections.abc import Callable

from ...protocol.batches import News, Note, Order, Outcome, Report, Saved
from ...system.files import remove
from .output import Output
from .process import Process

_SECONDS_UNWATCHED, _OUTPUT_SECONDS, _PULSE_SECONDS = 0.2, 0.5, 5.0
_PART_SIZE, _LARGEST_FAREWELL = 4 << 20, 128 << 20
# Bytes of growth, so that the client knows the culprit when an engine kills its neighbour.
_WORTH_TELLING = 200 << 20
# Reports may pass through the engine's scheduler, so a large state is sent less often than it is saved.
_BYTES_PER_SECOND = 10e6


class Reporter:
    """Each report starts from `base`. A client that has the same folder is told only the names of checkpoints."""

    def __init__(
        self, base: Report, order: Order, process: Process, folder: str, send: Callable[[bytes], object] | None
    ) -> None:
        self._base, self._process, self._folder, self._send = base, process, folder, send
        self._has_folder, self._watched = order.client_folder == folder, order.watched
        self.output = Output()
        self._began = self._reported_at = time.monotonic()
        self._pulse_at = self._began + _OUTPUT_SECONDS
        self._row, self._row_began, self._told_peak = 0, self._began, 0
        # The latest checkpoint; and the one that is being sent, or was sent last, with how far that has got.
        self.saved: Saved | None = None
        self._sending: Saved | None = None
        self._next_sending_at = 0.0

    def tick(self, news: News | None) -> None:
        if isinstance(news, Outcome):
            self._base = self._base._replace(outcome=news)
        elif isinstance(news, Note):
            self._base = self._base._replace(note=news.text)
        elif isinstance(news, Saved):
            earlier, self.saved = self.saved, news
            self._discard(earlier)
        if not self._send:
            return
        if backlog := self.output.backlog():
            # The task waits meanwhile, as it would for any slow reader of its output.
            time.sleep(max(0, self._reported_at + backlog / _BYTES_PER_SECOND - time.monotonic()))
        now = time.monotonic()
        if (row := max(0, self._process.row)) != self._row:
            self._row, self._row_began = row, now
        is_long = now > self._began + _SECONDS_UNWATCHED
        stack = self._process.stacks.sample(now) if self._watched and is_long else ""
        part = self._next_part(now)
        has_output = now > self._reported_at + _OUTPUT_SECONDS and self.output.has_lines()
        has_grown = self._process.meter.peak > 1.25 * self._told_peak + _WORTH_TELLING
        if part or backlog or has_output or has_grown or now > self._pulse_at or isinstance(news, Outcome | Note):
            self._reported_at, self._pulse_at = now, now + min(self._watched or _PULSE_SECONDS, _PULSE_SECONDS)
            report = self.report(final=False)
            self._told_peak = report.peak
            self._send(report._replace(saved=part, row=row, row_seconds=now - self._row_began, stack=stack).encode())

    def report(self, *, final: bool, outcome: Outcome | None = None) -> Report:
        base, seconds = self._base, time.monotonic() - self._began
        news = self.output.take(final=final), outcome or base.outcome, None, None
        peak = self._process.meter.peak
        return Report(base.worker, base.started, *news, base.host, base.machine, seconds, peak, *base[10:12])

    def send_the_rest(self) -> None:
        """A worker that is leaving may be gone before the client can fetch the checkpoint from it."""
        if self._send and self.saved and self.saved.size <= _LARGEST_FAREWELL:
            if self._sending and self._sending.serial != self.saved.serial:
                self._sending = self._sending._replace(offset=self._sending.size)
            while part := self._next_part(math.inf):
                self._send(self.report(final=False)._replace(saved=part).encode())

    def end(self, *, keep: bool) -> Saved | None:
        """The latest checkpoint, if it is to be kept."""
        saved, sending, self._sending = self.saved, self._sending, None
        self.saved = saved if keep else None
        self._discard(saved)
        self._discard(sending)
        return self.saved

    def _next_part(self, now: float) -> Saved | None:
        last, latest = self._sending, self.saved
        if last and last.offset < last.size:
            sending = last
        elif latest and not (last and last.serial == latest.serial) and now >= self._next_sending_at:
            sending = self._sending = latest
            self._discard(last)
        else:
            return None
        if self._has_folder:
            self._sending = sending._replace(offset=sending.size)
            return sending
        with open(os.path.join(self._folder, sending.blob), "rb") as file:
            file.seek(sending.offset)
            data = file.read(_PART_SIZE)
        self._sending = sending._replace(offset=sending.offset + len(data))
        self._next_sending_at = max(now, self._next_sending_at) + len(data) / _BYTES_PER_SECOND
        return sending._replace(data=data)

    def _discard(self, saved: Saved | None) -> None:
        """Unless it is still needed here, or has become the client's."""
        is_clients = self._has_folder and self._send
        if (
            saved
            and not is_clients
            and all(saved.serial != kept.serial for kept in (self.saved, self._sending) if kept)
        ):
            remove(os.path.join(self._folder, saved.blob))
