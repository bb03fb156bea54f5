"""Bars in Jupyter, as plain HTML that is updated in place. No widget is needed."""

import contextlib
import contextvars
import html
import threading
import uuid
from collections.abc import Callable
from typing import Any

from . import text
from .busy_period import BusyPeriod, Row
from .task_bars import TaskBars
from .views import InTurn, Screen, View

_MOST_ROWS = 12
_SECONDS_BETWEEN_UPDATES = 0.5


class Notebook(Screen):
    """The screen of a Jupyter kernel.

    Context variables tell the kernel which cell an output belongs to, and the driver's thread has none. So it borrows
    the context of a cell: for bars, the cell that submitted the work; for prints, the latest.
    """

    shows_stdout = True

    def __init__(self, shell: Any, in_turn: InTurn) -> None:
        super().__init__(lambda: _Bars(self, self.context))
        self.shell, self._in_turn = shell, in_turn
        self.context = contextvars.copy_context()
        self.bars_showing: set[str] = set()
        self._task_bars: _Updatable | None = None
        self._hooks = {"pre_run_cell": self._cell_starts, "post_run_cell": self._cell_ends}
        for event, hook in self._hooks.items():
            shell.events.register(event, hook)

    def _cell_starts(self, *_: object) -> None:
        context = contextvars.copy_context()

        def move_on() -> None:
            self.cell, self.context = self.cell + 1, context

        self._in_turn(move_on)

    def _cell_ends(self, *_: object) -> None:
        """Wait for the last update. A notebook that is run in a batch keeps only what was sent before its last cell
        ended.
        """
        if self.bars_showing:
            updated = threading.Event()
            self._in_turn(updated.set)
            updated.wait(1)

    def run(self, action: Callable[[], None]) -> None:
        self.context.run(action)

    def show_task_bars(self, bars: TaskBars, now: float) -> None:
        lines = "\n".join(bars.lines(_MOST_ROWS))
        if lines and not self._task_bars:
            self._task_bars = _Updatable(self, self.context)
            self.bars_showing.add(self._task_bars.id)
        if self._task_bars:
            self._task_bars.show(lines, f"<pre>{html.escape(lines)}</pre>" if lines else "")
            if not lines:
                self.bars_showing.discard(self._task_bars.id)
                self._task_bars = None

    def close(self) -> None:
        for event, hook in self._hooks.items():
            with contextlib.suppress(ValueError):
                self.shell.events.unregister(event, hook)


class _Updatable:
    """An output under a cell, whose content can be replaced later."""

    def __init__(self, notebook: Notebook, cell: contextvars.Context) -> None:
        self._notebook, self._cell = notebook, cell
        self.id = uuid.uuid4().hex
        self._last_bundle: dict[str, str] = {}

    def show(self, plain: str, markup: str) -> None:
        bundle = {"text/plain": plain, "text/html": markup}
        if bundle == self._last_bundle:
            return
        update, self._last_bundle = bool(self._last_bundle), bundle
        # An update finds its output by the id, but some clients listen only to the cell that is running.
        cell = self._notebook.context if update else self._cell
        publish = self._notebook.shell.display_pub.publish
        cell.run(publish, bundle, transient={"display_id": self.id}, update=update)


class _Bars(View):
    """The stages of one period of work, as a table under the cell that submitted them."""

    def __init__(self, notebook: Notebook, cell: contextvars.Context) -> None:
        self._notebook, self._output = notebook, _Updatable(notebook, cell)
        self._due = 0.0

    def show(self, period: BusyPeriod, waiting: str, now: float) -> None:
        self._notebook.bars_showing.add(self._output.id)
        if now >= self._due or not period.unfinished:
            self._due = now + _SECONDS_BETWEEN_UPDATES
            self._publish(period.rows(_MOST_ROWS), waiting)

    def end(self, period: BusyPeriod) -> None:
        self._notebook.bars_showing.discard(self._output.id)
        self._publish(period.rows(_MOST_ROWS), "")

    def _publish(self, rows: list[Row], waiting: str) -> None:
        plain = "\n".join([*text.table([[row.name, *row.cells()] for row in rows]), waiting]).rstrip()
        note = f"<div>{html.escape(waiting)}</div>" if waiting else ""
        self._output.show(plain, f"<table>{''.join(map(_html_row, rows))}</table>{note}")


def _html_row(row: Row) -> str:
    shares = (row.done, "#2f9e6e"), (row.failed, "#d64545"), (row.cancelled, "#999"), (row.running, "#8db8ee")
    bar = "".join(
        f'<div style="width:{100 * count / row.total:.1f}%;background:{colour}"></div>'
        for count, colour in shares
        if count and row.total
    )
    return (
        f'<tr><th style="text-align:left">{html.escape(row.name)}</th>'
        f'<td><div style="display:flex;width:16em;height:0.8em;background:#8883">{bar}</div></td>'
        + "".join(f"<td>{cell}</td>" for cell in row.cells())
        + "</tr>"
    )
