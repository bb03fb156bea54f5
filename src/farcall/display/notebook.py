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
from .views import InTurn, Screen, View

_MOST_ROWS = 12
_SECONDS_BETWEEN_UPDATES = 0.5


class Notebook(Screen):
    """Context variables tell the kernel which cell an output belongs to, and the driver's thread has none.

    So it borrows the context of a cell: for bars, the cell that submitted the work; for prints, the latest.
    """

    shows_stdout = True

    def __init__(self, shell: Any, in_turn: InTurn) -> None:
        super().__init__(lambda: _Bars(self, self.context))
        self.shell, self._in_turn = shell, in_turn
        self.context = contextvars.copy_context()
        self.bars_showing: set[str] = set()
        self._hooks = {"pre_run_cell": self._cell_starts, "post_run_cell": self._cell_ends}
        for event, hook in self._hooks.items():
            shell.events.register(event, hook)

    def _cell_starts(self, *_: object) -> None:
        context = contextvars.copy_context()

        def move_on() -> None:
            self.cell, self.context = self.cell + 1, context

        self._in_turn(move_on)

    def _cell_ends(self, *_: object) -> None:
        """A notebook that is run in a batch keeps only what was sent before its last cell ended."""
        if self.bars_showing:
            updated = threading.Event()
            self._in_turn(updated.set)
            updated.wait(1)

    def run(self, action: Callable[[], None]) -> None:
        self.context.run(action)

    def close(self) -> None:
        for event, hook in self._hooks.items():
            with contextlib.suppress(ValueError):
                self.shell.events.unregister(event, hook)


class _Bars(View):
    def __init__(self, notebook: Notebook, cell: contextvars.Context) -> None:
        self._notebook, self._cell = notebook, cell
        self._id, self._due = uuid.uuid4().hex, 0.0
        self._last_bundle: dict[str, str] = {}

    def show(self, period: BusyPeriod, waiting: str, now: float) -> None:
        self._notebook.bars_showing.add(self._id)
        if now >= self._due or not period.unfinished:
            self._due = now + _SECONDS_BETWEEN_UPDATES
            self._publish(period.rows(_MOST_ROWS), waiting)

    def end(self, period: BusyPeriod) -> None:
        self._notebook.bars_showing.discard(self._id)
        self._publish(period.rows(_MOST_ROWS), "")

    def _publish(self, rows: list[Row], waiting: str) -> None:
        plain = "\n".join([*text.table([[row.name, *row.cells()] for row in rows]), waiting]).rstrip()
        note = f"<div>{html.escape(waiting)}</div>" if waiting else ""
        bundle = {"text/plain": plain, "text/html": f"<table>{''.join(map(_html_row, rows))}</table>{note}"}
        if bundle == self._last_bundle:
            return
        update, self._last_bundle = bool(self._last_bundle), bundle
        # An update finds its bars by their id, but some clients listen only to the cell that is running.
        cell = self._notebook.context if update else self._cell
        publish = self._notebook.shell.display_pub.publish
        cell.run(publish, bundle, transient={"display_id": self._id}, update=update)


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
