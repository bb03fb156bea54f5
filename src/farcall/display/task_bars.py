"""Keeps the progress bars that tasks draw for themselves, as with tqdm, in their latest state.

Many tasks draw at once, so their carriage returns cannot simply be passed on. Workers report the state of each bar
instead, and the screen shows those in whatever way it can.
"""

import dataclasses

from .text import one_line, printed_lines

# A worker repeats a bar's state every few seconds. One that has stopped doing so is lost, or its task was cancelled.
_SECONDS_UNHEARD = 15.0
# In a log, a task's bars first get a line after this time, and then at doubling intervals.
_LOG_DELAY, _FIRST_GAP, _LONGEST_GAP = 2.0, 10.0, 600.0


@dataclasses.dataclass
class _BarsOfTask:
    """The present lines of one task, and when they are next due in a log."""

    lines: list[str]
    heard_at: float
    log_at: float
    log_gap: float = _FIRST_GAP
    logged: list[str] | None = None


class TaskBars:
    """The bars of the running tasks of one executor, in the order in which they appeared."""

    def __init__(self) -> None:
        self._by_task: dict[str, _BarsOfTask] = {}

    def note(self, task: str, text: str, now: float) -> None:
        """Take the present state of a task's bars, with a line for each. A blank text ends them."""
        lines = [f"[{one_line(task, 80)}] {line.rstrip()}" for line in printed_lines(text) if line.strip()]
        if lines:
            bars = self._by_task.setdefault(task, _BarsOfTask(lines, now, log_at=now + _LOG_DELAY))
            bars.lines, bars.heard_at = lines, now
        else:
            self._by_task.pop(task, None)

    def forget_silent(self, now: float) -> None:
        self._by_task = {task: bars for task, bars in self._by_task.items() if now < bars.heard_at + _SECONDS_UNHEARD}

    def clear(self) -> None:
        self._by_task.clear()

    def lines(self, most: int) -> list[str]:
        """Return at most `most` lines, for a screen that can redraw them."""
        lines = [line for bars in self._by_task.values() for line in bars.lines]
        return lines if len(lines) <= most else [*lines[: most - 1], f"and {len(lines) - most + 1:,} more bars"]

    def take_log_lines(self, now: float) -> list[str]:
        """Return the lines that are due in a log, which keeps all that is written to it."""
        due = []
        for bars in self._by_task.values():
            if now >= bars.log_at and bars.lines != bars.logged:
                due += bars.lines
                bars.logged, bars.log_at = bars.lines, now + bars.log_gap
                bars.log_gap = min(2 * bars.log_gap, _LONGEST_GAP)
        return due
