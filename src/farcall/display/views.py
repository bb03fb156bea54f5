"""What every form of progress has in common, and the plainest form, which is lines in a log."""

import abc
import contextlib
import sys
from collections.abc import Callable
from typing import Any

from .busy_period import BusyPeriod
from .task_bars import TaskBars

# Has the driver update the display with all that was submitted so far, and then make the call.
InTurn = Callable[[Callable[[], None]], None]


def write(stream: Any, text: str) -> None:
    """Write for people, to a stream that may be missing, closed or broken."""
    with contextlib.suppress(Exception):
        write_text(stream, text)
        stream.flush()


def write_text(stream: Any, text: str) -> None:
    """Write a text, with escapes if the stream cannot encode it."""
    try:
        stream.write(text)
    except UnicodeEncodeError:
        stream.write(text.encode("ascii", "backslashreplace").decode())


class View(abc.ABC):
    """Shows one period of work."""

    # Seconds of work before anything is shown.
    delay = 2.0

    @abc.abstractmethod
    def show(self, period: BusyPeriod, waiting: str, now: float) -> None: ...

    @abc.abstractmethod
    def end(self, period: BusyPeriod) -> None:
        """Leave the final counts of a period that was shown."""


class Screen:
    """The place where the user is looking. This base class stands for a log, in which nothing can be redrawn."""

    # Only in a notebook does it change.
    cell = 0
    # Whether standard output appears here although it is no terminal.
    shows_stdout = False

    def __init__(self, new_view: Callable[[], View]) -> None:
        self.new_view = new_view

    def run(self, action: Callable[[], None]) -> None:
        """Call `action` so that what it prints lands here."""
        action()

    def show_task_bars(self, bars: TaskBars, now: float) -> None:
        """Show the bars that tasks draw. Where nothing can be redrawn, each gets a line now and then."""
        if lines := bars.take_log_lines(now):
            write(sys.stderr, "".join(f"{line}\n" for line in lines))

    def close(self) -> None:
        pass


class Log(View):
    """Writes a plain line now and then: the longer the run, the rarer."""

    delay = 5.0
    _LONGEST_GAP = 600.0
    _STAGES = 5

    def __init__(self) -> None:
        self._due, self._gap, self._waited, self._last_line = 0.0, 10.0, False, ""

    def show(self, period: BusyPeriod, waiting: str, now: float) -> None:
        # A stall is news, but only once between regular lines.
        if now >= self._due:
            self._due, self._gap = now + self._gap, min(2 * self._gap, self._LONGEST_GAP)
        elif self._waited or not waiting:
            return
        self._waited = bool(waiting)
        self._last_line = self._line(period, waiting)
        write(sys.stderr, self._last_line)

    def end(self, period: BusyPeriod) -> None:
        if (line := self._line(period, "")) != self._last_line:
            write(sys.stderr, line)

    def _line(self, period: BusyPeriod, waiting: str) -> str:
        stages = [f"{row.name} {', '.join(filter(None, row.cells()))}" for row in period.rows(self._STAGES)]
        return f"farcall: {'; '.join(filter(None, [*stages, waiting]))}\n"
