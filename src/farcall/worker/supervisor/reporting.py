"""Tells the client about a batch while it runs: output, early results, checkpoints and signs of life.

Reports pass through the engine, often through its one scheduler, so they are rationed. A quick batch sends none.
"""

import math
import os
import time
from collections.abc import Callable

from ...protocol.batches import Fault, News, Note, Order, Outcome, Report, Saved
from ...system.files import open_patiently, remove
from .output import Output
from .process import Supervised

# A batch's stack is first asked for after this time. Output is reported at most this often; and something at least.
_SECONDS_UNWATCHED, _OUTPUT_SECONDS, _PULSE_SECONDS = 0.2, 0.5, 5.0
# Bytes of growth, so that the client knows the culprit when an engine kills its neighbour.
_WORTH_TELLING = 200 << 20
# A checkpoint travels in parts of this size. A worker that is leaving sends all of one up to the second size.
_PART_SIZE, _LARGEST_FAREWELL = 4 << 20, 128 << 20
# Output and checkpoints are held to this rate, so a large state is sent less often than it is saved.
_BYTES_PER_SECOND = 10e6

SendReport = Callable[[bytes], object]


class Reporter:
    """Makes the reports of one batch that `process` runs, and gives those before the final one to `send`.

    It also owns the files of the batch's checkpoints. A client that has the same `folder` is told only their names.
    """

    def __init__(
        self,
        order: Order,
        process: Supervised,
        folder: str,
        send: SendReport | None,
        output: Output,
        host: str,
        machine: str,
    ) -> None:
        self._order, self._process, self._folder, self.send = order, process, folder, send
        self._host, self._machine = host, machine
        self.output = output
        # The worker's time limit, in all.
        self.lifetime = math.inf
        self._started = time.time()
        self._began = self._reported_at = time.monotonic()
        self._pulse_at = self._began + _OUTPUT_SECONDS
        # A report that is due waits a moment for the rest of a nested bar.
        self._put_off_until = math.inf
        # Reports may be lost, so each repeats the latest of these two.
        self._early_outcome: Outcome | None = None
        self._note = ""
        self._row, self._row_began, self._told_peak = 0, self._began, 0
        # The latest checkpoint; and the one that is being sent, or was sent last, with how far that has got.
        self.saved: Saved | None = None
        self._sending: Saved | None = None
        self._next_sending_at = 0.0

    def tick(self, news: News | None) -> None:
        """Take in what the child has said, if anything, and send a report if one is due."""
        if isinstance(news, Outcome):
            self._early_outcome = news
        elif isinstance(news, Note):
            self._note = news.text
        elif isinstance(news, Saved):
            earlier, self.saved = self.saved, news
            self._discard(earlier)
        if not self.send:
            return
        if backlog := self.output.backlog():
            # The task waits meanwhile, as it would for any slow reader of its output.
            time.sleep(max(0, self._reported_at + backlog / _BYTES_PER_SECOND - time.monotonic()))
        now, watched = time.monotonic(), self._order.watched
        if (row := max(0, self._process.row)) != self._row:
            self._row, self._row_began = row, now
        is_long = now > self._began + _SECONDS_UNWATCHED
        stack = self._process.sample_stack(now) if watched and is_long else ""
        part = self._next_part(now)
        has_output = now > self._reported_at + _OUTPUT_SECONDS and self.output.has_news()
        has_grown = self._process.peak > 1.25 * self._told_peak + _WORTH_TELLING
        is_due = has_output or now > self._pulse_at
        if is_due and self.output.may_be_amid_a_bar():
            self._put_off_until = min(self._put_off_until, now + _OUTPUT_SECONDS)
            is_due = now > self._put_off_until
        if is_due or part or backlog or has_grown or isinstance(news, Outcome | Note):
            self._put_off_until = math.inf
            self._reported_at, self._pulse_at = now, now + min(watched or _PULSE_SECONDS, _PULSE_SECONDS)
            report = self.report(final=False)
            if self._order.has_rate and report.since_call is None:
                self._pulse_at = now + _OUTPUT_SECONDS
            self._told_peak = report.peak
            self.send(report._replace(saved=part, row=row, row_seconds=now - self._row_began, stack=stack).encode())

    def report(self, *, final: bool, outcome: Outcome | None = None, fault: Fault | None = None) -> Report:
        """Return a report of the batch as it is now, with the output that none has had yet."""
        called_at = self._process.called_at(has_ended=final) if self._order.has_rate else 0
        return Report(
            worker=f"{self._host} (pid {self._process.pid})",
            started=self._started,
            output=self.output.take(final=final),
            outcome=outcome or self._early_outcome,
            fault=fault,
            host=self._host,
            machine=self._machine,
            seconds=time.monotonic() - self._began,
            peak=self._process.peak,
            lifetime=self.lifetime,
            note=self._note,
            since_call=time.monotonic() - called_at if called_at else None,
        )

    def send_the_rest(self) -> None:
        """Send all of the latest checkpoint, since a worker that is leaving may be gone before it can be fetched."""
        if self.send and self.saved and self.saved.size <= _LARGEST_FAREWELL:
            if self._sending and self._sending.serial != self.saved.serial:
                self._sending = self._sending._replace(offset=self._sending.size)
            while part := self._next_part(math.inf):
                self.send(self.report(final=False)._replace(saved=part).encode())

    def end(self, *, keep: bool) -> Saved | None:
        """Remove the files of the batch's checkpoints. With `keep`, the latest stays and is returned."""
        saved, sending, self._sending = self.saved, self._sending, None
        self.saved = saved if keep else None
        self._discard(saved)
        self._discard(sending)
        return self.saved

    def _next_part(self, now: float) -> Saved | None:
        """Return the part of a checkpoint that is due.

        One that has been begun is finished, even if there is a newer.
        """
        last, latest = self._sending, self.saved
        if last and last.offset < last.size:
            sending = last
        elif latest and not (last and last.serial == latest.serial) and now >= self._next_sending_at:
            sending = self._sending = latest
            self._discard(last)
        else:
            return None
        if self._order.client_folder == self._folder:
            self._sending = sending._replace(offset=sending.size)
            return sending
        with open_patiently(os.path.join(self._folder, sending.blob), "rb") as file:
            file.seek(sending.offset)
            data = file.read(_PART_SIZE)
        self._sending = sending._replace(offset=sending.offset + len(data))
        self._next_sending_at = max(now, self._next_sending_at) + len(data) / _BYTES_PER_SECOND
        return sending._replace(data=data)

    def _discard(self, saved: Saved | None) -> None:
        """Remove a checkpoint's file, unless it is still needed here or has become the client's."""
        if not saved or (self.send and self._order.client_folder == self._folder):
            return
        if all(saved.serial != kept.serial for kept in (self.saved, self._sending) if kept):
            remove(os.path.join(self._folder, saved.blob))
