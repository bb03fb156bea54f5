"""Bars in a terminal.

They are drawn below the cursor, which stays where the program left it. So a redraw can never erase what was
printed, and a killed client leaves the terminal in its normal state.
"""

import contextlib
import os
import sys
import textwrap
import threading
from collections.abc import Callable
from typing import Any

from ..system.processes import at_fork
from ..system.terminals import in_other_hands
from . import text
from .busy_period import BusyPeriod, Row
from .task_bars import TaskBars
from .views import Screen, View, write

_MOST_ROWS = 10
_ERASE_BELOW, _DOWN_OR_SCROLL, _SAVE_CURSOR, _RESTORE_CURSOR = "\x1b[J", "\x1bD", "\x1b7", "\x1b8"


class TerminalScreen(Screen):
    """A terminal that understands escape sequences, so that bars can be redrawn in place."""

    def __init__(self) -> None:
        super().__init__(Terminal)

    def show_task_bars(self, bars: TaskBars, now: float) -> None:
        columns, height = _size()
        if lines := bars.lines(max(2, min(_MOST_ROWS, height // 3))):
            _drawing.draw(self, [line[: columns - 1] for line in lines])
        else:
            _drawing.leave(self, [])


class Terminal(View):
    """Shows a period of work as a bar for each stage, with what the run waits for below them."""

    def show(self, period: BusyPeriod, waiting: str, now: float) -> None:
        columns, height = _size()
        notes = textwrap.wrap(waiting, columns - 1, max_lines=3, placeholder=" ...")
        _drawing.draw(self, bars(period.rows(max(2, min(_MOST_ROWS, height // 3))), columns - 1) + notes)

    def end(self, period: BusyPeriod) -> None:
        _drawing.leave(self, bars(period.rows(_MOST_ROWS), _size()[0] - 1))


def _size() -> tuple[int, int]:
    try:
        columns, height = os.get_terminal_size(sys.stderr.fileno())
    except (AttributeError, OSError, ValueError):
        columns = height = 0
    return max(columns or 80, 10), height or 24


def bars(rows: list[Row], width: int) -> list[str]:
    """Return a line for each row, of at most `width` characters. In a narrow terminal the bar itself is left out."""
    from tqdm import tqdm  # Slow to import, and short runs show no bar.

    figures = text.table([["", *row.cells()] for row in rows])
    room = width - max(map(len, figures)) - 4
    name_width = min(max(len(row.name) for row in rows), max(room - 8, 12))
    bar_width = min(room - name_width, 30)
    plain = "utf" not in (getattr(sys.stderr, "encoding", None) or "").lower()
    lines = []
    for row, figure in zip(rows, figures, strict=True):
        bar = ""
        if bar_width >= 4:
            shape = f"|{{bar:{bar_width}}}| "
            bar = tqdm.format_meter(row.ended, row.total or 1, 0, ascii=plain and " #", bar_format=shape)
        lines.append(f"{text.one_line(row.name, max(name_width, 4)):{name_width}} {bar}{figure}"[:width])
    return lines


class _Drawing:
    """All that is drawn below the cursor, for every executor in this process.

    While anything is, the standard streams are hooked, so that the program's own writes erase it first.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._blocks: dict[object, list[str]] = {}
        self._unhook = contextlib.ExitStack()
        self._stream: Any = None
        self._drawn = self._mid_line = False

    def draw(self, owner: object, lines: list[str]) -> None:
        """Replace the lines of one owner, and draw all again."""
        with self._lock:
            if not self._blocks:
                self._stream, self._mid_line = sys.stderr, False
                for stream in {sys.stdout, sys.stderr}:
                    with contextlib.suppress(Exception):
                        self._hook(stream)
            self._blocks[owner] = lines
            if in_other_hands(self._stream):
                self._erase()
                return
            shown = [line for block in self._blocks.values() for line in block][: max(1, _size()[1] - 2)]
            # Wrapping is off meanwhile, because wide characters can make a line longer than it counts.
            body = "\x1b[?7l" + "".join(f"\r\n\x1b[K{line}" for line in shown) + "\x1b[?7h"
            room = f"{_DOWN_OR_SCROLL * len(shown)}\x1b[{len(shown)}A"
            self._send(f"{room}{_SAVE_CURSOR}\x1b[K{body}{_ERASE_BELOW}{_RESTORE_CURSOR}")
            self._drawn = True

    def leave(self, owner: object, last_lines: list[str]) -> None:
        """Remove the lines of one owner, and print `last_lines` as ordinary output."""
        with self._lock:
            if self._blocks.pop(owner, None) is None:
                return
            self._erase()
            if not self._blocks:
                self._unhook.close()
            if last_lines and not in_other_hands(self._stream):
                start = "\n" if self._mid_line else ""
                self._send(start + "".join(f"{line}\n" for line in last_lines))
                self._mid_line = False

    def forget(self) -> None:
        """Start afresh in a forked child. It has no driver thread, which may have held the lock."""
        self._lock, self._blocks, self._drawn = threading.RLock(), {}, False
        self._unhook.close()

    def _send(self, codes: str) -> None:
        mid_line = self._mid_line
        self._drawn = False
        write(self._stream, codes)
        self._mid_line = mid_line

    def _erase(self) -> None:
        if self._drawn:
            self._send(_ERASE_BELOW)

    def _hook(self, stream: Any) -> None:
        """Have a stream erase the drawing before each write. It is the stream that changes, because logging handlers
        hold it.
        """
        if not stream.isatty() or "write" in vars(stream):
            return
        unhooked: Callable[[str], int] = stream.write

        def write_above_bars(data: str) -> int:
            with self._lock:
                self._erase()
                written = unhooked(data)
                if data:
                    self._mid_line = not data.endswith("\n")
                return written

        stream.write = write_above_bars
        self._unhook.callback(vars(stream).pop, "write", None)


_drawing = _Drawing()
at_fork(after_in_child=_drawing.forget)
