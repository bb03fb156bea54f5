"""What a child printed during one batch, sorted by the task that printed it."""

import re

from ...protocol.batches import Printed

_MARK = re.compile(rb"\x00\x01(\d+)\x02")
_MOST_BYTES_PER_REPORT = 1 << 20
# Standard output may be a program's data. It is reported as soon as there is much, so only an endless line is cut.
_MOST_BYTES_OF_STDOUT = 32 << 20
_STDERR_TAIL = 4000


class Output:
    def __init__(self) -> None:
        self._unread: dict[str, bytearray] = {}
        self._rows: dict[str, int] = {}
        self._dropped = 0
        self._stderr = b""
        self._count = 0
        self._reported: list[list[Printed]] = []

    def add(self, stream: str, data: bytes) -> None:
        if not data:
            return
        if stream == "stderr":
            self._stderr = (self._stderr + data)[-_STDERR_TAIL:]
        unread = self._unread.setdefault(stream, bytearray())
        if len(unread) < (_MOST_BYTES_OF_STDOUT if stream == "stdout" else _MOST_BYTES_PER_REPORT):
            unread += data
        else:
            self._dropped += len(data)

    def has_lines(self) -> bool:
        return any(b"\n" in unread for unread in self._unread.values())

    def backlog(self) -> int:
        """How many bytes of standard output must be reported now, because they fill a report."""
        size = self._unread.get("stdout", b"").rfind(b"\n") + 1
        return size if size >= _MOST_BYTES_PER_REPORT else 0

    def last_stderr(self) -> str:
        return _MARK.sub(b"", self._stderr).decode(errors="replace").strip()

    def take(self, *, final: bool) -> list[Printed]:
        """The new whole lines. At the end: the rest, after the latest reports again, which may still be under way."""
        entries: list[Printed] = []
        if not self._unread:
            return entries
        for stream, unread in self._unread.items():
            end = len(unread) if final else unread.rfind(b"\n") + 1
            for position, part in enumerate(_MARK.split(bytes(unread[:end]))):
                if position % 2:
                    self._rows[stream] = int(part)
                elif part:
                    entries.append(self._entry(self._rows.get(stream), stream, part.decode(errors="replace")))
            del unread[:end]
        if self._dropped:
            entries.append(self._entry(None, "stderr", f"[{self._dropped} bytes of output were left out]\n"))
            self._dropped = 0
        self._reported = [*self._reported[-2:], entries]
        return [entry for report in self._reported for entry in report] if final else entries

    def _entry(self, row: int | None, stream: str, text: str) -> Printed:
        self._count += 1
        return Printed(self._count, row, stream, text)
