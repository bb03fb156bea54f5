"""Holds what a child has printed until it is reported, and works out which task printed what.

A line is reported once it is whole. A progress bar is a line that is not: it is redrawn after each carriage return,
perhaps for days. So each report also has the present state of such lines, in the stream `BARS`.
"""

import re

from ...protocol.batches import Printed
from ...protocol.pipes import BARS, LOG

MARK = re.compile(rb"\x00\x01(\d+)\x02")
# The start of a line, up to the last carriage return after which something is drawn over it.
_OVERWRITTEN = re.compile(rb"(?<![^\n\x02])[^\n\x00\x02]*\r(?=[^\r\n\x00])")
# tqdm draws a nested bar by going down some lines, and then as many up again.
_UP = b"\x1b[A"
_NESTED_BAR = re.compile(rb"(\n{1,20})\r([^\n\x00]*?)((?:\x1b\[A)+)")
# That takes three writes. After the first or the second, the output ends like this.
_NESTED_BAR_BEGUN = re.compile(rb"\r[^\r\n]+\n+(\r[^\r\n]*)?\Z")

_FULL_REPORT = 1 << 20
# How much may wait for a report. Standard output may be a program's data, whose long lines should stay whole.
_MOST_BYTES = {"stdout": 32 << 20, "stderr": _FULL_REPORT, LOG: _FULL_REPORT}
_STDERR_TAIL, _LONGEST_BAR = 4000, 1000
_UTF8_CONTINUATIONS = bytes(range(0x80, 0xC0))


class Output:
    """The output of one batch. Bytes come in through `add`, and go out through `take` as `Printed` records."""

    def __init__(self) -> None:
        # By stream: what has not been reported, and the position of the task that printed the start of that.
        self._unread: dict[str, bytearray] = {}
        self._rows: dict[str, int] = {}
        self._dropped = 0
        self._stderr_tail = b""
        self._count = 0
        self._latest_reports: list[list[Printed]] = []
        # The bars below the present line of standard error, by how far below it they are.
        self._nested_bars: dict[int, bytes] = {}
        # The tasks that had a bar in the latest report, and whether any line has been redrawn since.
        self._rows_with_bars: set[int | None] = set()
        self._has_redrawn = False
        self._bars_by_rank: dict[int, str] = {}

    def show_bars_of(self, rank: int, lines: str) -> None:
        """Take the present state of the bars that one of a task's ranks draws."""
        self._unread.setdefault("stderr", bytearray())
        self._bars_by_rank[rank], self._has_redrawn = lines, True

    def add(self, stream: str, data: bytes) -> None:
        """Take bytes from one of the child's pipes. A flood is dropped, and a later report says how much."""
        if not data:
            return
        unread = self._unread.setdefault(stream, bytearray())
        self._has_redrawn = self._has_redrawn or b"\r" in data
        self._keep_tail(stream, data)
        if stream == "stderr" and len(unread) >= _FULL_REPORT and not self._dropped:
            self._forget_overwritten(unread)
        if len(unread) < _MOST_BYTES[stream]:
            unread += data
        else:
            self._dropped += len(data)

    def has_news(self) -> bool:
        """Return whether a report would have a new line, or a new state of a bar."""
        return self._has_redrawn or any(map(self._bytes_ready, self._unread))

    def may_be_amid_a_bar(self) -> bool:
        """Return whether the latest newline may turn out to be a step down to a nested bar, and not a line's end."""
        return not self._stderr_tail.endswith(_UP) and bool(_NESTED_BAR_BEGUN.search(self._stderr_tail))

    def backlog(self) -> int:
        """Return how many bytes of standard output must be reported now, because they fill a report."""
        size = self._bytes_ready("stdout") if "stdout" in self._unread else 0
        return size if size >= _FULL_REPORT else 0

    def last_stderr(self) -> str:
        """Return the end of standard error, which often says why a process died."""
        shown = _OVERWRITTEN.sub(b"", self._stderr_tail)
        return MARK.sub(b"", shown).decode(errors="replace").strip()

    def take(self, *, final: bool) -> list[Printed]:
        """Return what the next report should hold.

        The final report has all that is left. It also repeats the latest reports, because it may overtake them.
        """
        if not self._unread:
            return []
        if "stderr" in self._unread:
            self._forget_overwritten(self._unread["stderr"])
        entries = [entry for stream in self._unread for entry in self._take_text(stream, final)]
        if self._dropped:
            entries.append(self._entry(None, "stderr", f"[{self._dropped} bytes of output were left out]\n"))
            self._dropped = 0
        entries += self._take_bars(final)
        self._latest_reports = [*self._latest_reports[-2:], entries]
        return [entry for report in self._latest_reports for entry in report] if final else entries

    def _keep_tail(self, stream: str, data: bytes) -> None:
        if stream == "stderr":
            self._stderr_tail = (self._stderr_tail + data)[-_STDERR_TAIL:]

    def _bytes_ready(self, stream: str) -> int:
        """Return how much can be reported: the whole lines, and as much of an endless one as leaves room for more."""
        unread = self._unread[stream]
        end = unread.rfind(b"\n") + 1
        if len(unread) - end >= _FULL_REPORT:
            end = max(end, unread.rfind(b"\r"))
        if len(unread) - end >= _MOST_BYTES[stream]:
            # The last character stays, since only a part of it may have come.
            end = len(unread) - 5 + len(unread[-4:].rstrip(_UTF8_CONTINUATIONS))
        return end

    def _take_text(self, stream: str, final: bool) -> list[Printed]:
        unread = self._unread[stream]
        end = len(unread) if final else self._bytes_ready(stream)
        # Once another task prints, the earlier one will never finish its line.
        if last_mark := MARK.match(unread, max(0, unread.rfind(b"\0\1"))):
            end = max(end, last_mark.end())
        entries = []
        # The parts are texts, with the positions from the marks between them.
        for number, part in enumerate(MARK.split(bytes(unread[:end]))):
            if number % 2:
                self._rows[stream] = int(part)
            elif part:
                # Standard output may be data in any encoding, whose bytes the client must be able to get back.
                text = part.decode(errors="surrogateescape" if stream == "stdout" else "replace")
                entries.append(self._entry(self._rows.get(stream), stream, text))
        del unread[:end]
        return entries

    def _forget_overwritten(self, stderr: bytearray) -> None:
        """Remove what a terminal would no longer show, and set the nested bars aside."""
        kept, position = bytearray(), 0
        for bar in _NESTED_BAR.finditer(stderr):
            downs, text, ups = bar.groups()
            depth = len(ups) // len(_UP)
            between = stderr[position : bar.start()] + downs[depth:]
            if b"\n" in between:  # The bars that were below that line have been written over.
                self._nested_bars.clear()
            kept += between
            self._nested_bars[depth], position = text, bar.end()
        if stderr.find(b"\n", position) >= 0:
            self._nested_bars.clear()
        stderr[:] = _OVERWRITTEN.sub(b"\r", kept + stderr[position:])

    def _take_bars(self, final: bool) -> list[Printed]:
        """Return an entry for each task that has bars, and a blank one for each that no longer has."""
        lines = [(stream, line) for stream, line in self._unread.items() if b"\r" in line]
        if not final:
            lines += [("stderr", bytearray(line)) for _, line in sorted(self._nested_bars.items())]
        bars: dict[int | None, str] = {}
        for stream, line in lines:
            shown = line.rstrip(b"\r").rpartition(b"\r")[2][:_LONGEST_BAR].decode(errors="replace")
            if shown.strip():
                row = self._rows.get(stream)
                bars[row] = f"{bars.get(row, '')}{shown}\n"
        if not final and any(self._bars_by_rank.values()):
            bars[0] = "".join(lines for _, lines in sorted(self._bars_by_rank.items()))
        ended = dict.fromkeys(self._rows_with_bars, "\n")
        self._rows_with_bars, self._has_redrawn = set(bars), False
        return [self._entry(row, BARS, text) for row, text in (ended | bars).items()]

    def _entry(self, row: int | None, stream: str, text: str) -> Printed:
        self._count += 1
        return Printed(self._count, row, stream, text)
