"""Shows how a run is going, and what its tasks print: in a terminal, a notebook or a log.

Work comes in busy periods. Each period gets a `View`, which appears once it has lasted for a while and leaves its final
counts behind. The `Screen` decides what kind of view that is.
"""

import contextlib
import dataclasses
import os
import re
import sys
import time
from collections.abc import Sequence
from typing import TextIO

from ..errors import FarcallError
from ..protocol.pipes import BARS
from ..system.terminals import can_redraw
from ..work.tally import Tally
from .busy_period import BusyPeriod, is_news
from .task_bars import TaskBars
from .text import one_line, printed_lines
from .views import InTurn, Log, Screen, View, write, write_text

# A pause shorter than this does not end a period, so a loop of `submit(...).result()` gets one bar.
_PAUSE = 0.5
# These stand for the bytes of standard output that were not UTF-8.
_NOT_UTF8 = re.compile("[\udc80-\udcff]")


@dataclasses.dataclass
class _Display:
    """A busy period, the view that shows it, and whether that has appeared yet."""

    period: BusyPeriod
    view: View
    shown: bool = False


class Progress:
    """The display of one executor. Only the driver's thread calls it, except for the constructor.

    `setting` is the executor's `progress`: True shows counts at once, None after a delay, and False never.
    """

    def __init__(self, setting: bool | None, in_turn: InTurn = lambda then: then()) -> None:
        self._setting = setting
        self._screen = _this_screen(in_turn)
        # By notebook cell; elsewhere there is at most one.
        self._displays: dict[int, _Display] = {}
        self._updated = time.monotonic()
        # By stage: how many of its tasks earlier periods have shown.
        self._computed: dict[int, int] = {}
        self._task_bars = TaskBars()

    def update(self, tallies: Sequence[Tally], waiting: str) -> None:
        """Bring the display up to date. It is called a few times a second, with the stages that are unfinished or
        changed.
        """
        now, cell = time.monotonic(), self._screen.cell
        self._show_task_bars(any(tally.pending for tally in tallies), now)
        if self._setting is False:
            return
        previous, self._updated = self._updated, now
        for other, display in self._displays.items():
            if other != cell:
                its_own = [tally for tally in tallies if tally.id in display.period.unfinished]
                tallies = [tally for tally in tallies if tally.id not in display.period.unfinished]
                display.period.observe(its_own, now)
        if cell not in self._displays and any(is_news(tally, self._computed) for tally in tallies):
            period = BusyPeriod(max(previous, now - _PAUSE), self._computed)
            self._displays[cell] = _Display(period, self._screen.new_view())
        if cell in self._displays:
            self._displays[cell].period.observe(tallies, now)
        for key, display in list(self._displays.items()):
            period = display.period
            if now - period.last_busy >= _PAUSE:
                self._end(key)
            elif self._setting or period.last_busy - period.started >= display.view.delay:
                display.shown = True
                with contextlib.suppress(Exception):
                    display.view.show(period, one_line(waiting, 400) if period.unfinished else "", now)

    def printed(self, task: str, stream: str, text: str) -> None:
        """Pass on what a task printed.

        Standard output that nobody watches may be data, so it stays as it is, and an error in writing it is raised.
        """
        if stream == BARS:
            self._task_bars.note(task, text, time.monotonic())
        elif stream == "stdout" and not self._screen.shows_stdout and not _is_for_people(sys.stdout):
            _write_data(sys.stdout, text)
        elif text:
            name = one_line(task, 80)
            lines = "".join(f"[{name}] {line}\n" for line in printed_lines(text))
            self._screen.run(lambda: write(getattr(sys, stream), lines))

    def close(self) -> None:
        self._show_task_bars(False, time.monotonic())
        for key in list(self._displays):
            self._end(key)
        self._screen.close()

    def _show_task_bars(self, is_busy: bool, now: float) -> None:
        """These are a part of what tasks print, so they are shown whatever the setting is."""
        if is_busy:
            self._task_bars.forget_silent(now)
        else:
            self._task_bars.clear()
        with contextlib.suppress(Exception):
            self._screen.show_task_bars(self._task_bars, now)

    def _end(self, key: int) -> None:
        display = self._displays.pop(key)
        if display.shown:
            with contextlib.suppress(Exception):
                display.view.end(display.period)


def _write_data(stream: TextIO, text: str) -> None:
    """Write to a standard output that is a pipe or a file. To lose a part of that must not pass in silence."""
    # There may be no such stream any more, or nobody who still reads it, as after `| head`.
    try:
        with contextlib.suppress(AttributeError, ValueError, BrokenPipeError):
            if not text.isascii() and _NOT_UTF8.search(text) and hasattr(stream, "buffer"):
                stream.flush()
                stream.buffer.write(text.encode(errors="surrogateescape"))
            else:
                write_text(stream, text)
            stream.flush()
    except OSError as error:
        raise FarcallError(f"cannot write what tasks print to standard output: {error}") from error


def _is_for_people(stream: TextIO) -> bool:
    """Whether this is a terminal, or the log beside the journal of a detached run, which `farcall logs` shows."""
    with contextlib.suppress(AttributeError, KeyError, OSError, ValueError):
        if stream.isatty():
            return True
        return os.path.samestat(os.fstat(stream.fileno()), os.stat(f"{os.environ['FARCALL_JOURNAL']}.log"))
    return False


def _this_screen(in_turn: InTurn) -> Screen:
    with contextlib.suppress(Exception):
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        if getattr(shell, "kernel", None):
            from .notebook import Notebook

            return Notebook(shell, in_turn)
        if can_redraw(sys.stderr):
            from .terminal import TerminalScreen

            return TerminalScreen()
    return Screen(Log)
