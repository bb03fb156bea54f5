"""Bars in Jupyter, as plain HTML that is updated in place. No widget is needed."""

import contextlib
import contextvars
import html
import uuid
from collections.abc import Callable
from typing import Any

from . import text
from .spell import Row, Spell
from .views import View

_MOST_ROWS = 12
_SECONDS_BETWEEN_UPDATES = 0.5


class Notebook(View):
    """Context variables tell the kernel which cell an output belongs to, and the driver's thread has none.

    So it borrows the context of a cell: for bars, the cell in which the work began; for prints, the latest.
    """

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._latest_cell = contextvars.copy_context()
        shell.events.register("pre_run_cell", self._note_cell)

    def _note_cell(self, *_: object) -> None:
        self._latest_cell = contextvars.copy_context()

    def begin(self) -> None:
        self._cell, self._id, self._due = self._latest_cell, "", 0.0
        self._last_bundle: dict[str, str] = {}

    def show(self, spell: Spell, waiting: str, now: float) -> None:
        if now >= self._due:
            self._due = now + _SECONDS_BETWEEN_UPDATES
            self._publish(spell.rows(_MOST_ROWS), waiting)

    def end(self, spell: Spell) -> None:
        self._publish(spell.rows(_MOST_ROWS), "")

    def in_place(self, action: Callable[[], None]) -> None:
        self._latest_cell.run(action)

    def close(self) -> None:
        with contextlib.suppress(ValueError):
            self._shell.events.unregister("pre_run_cell", self._note_cell)

    def _publish(self, rows: list[Row], waiting: str) -> None:
        plain = "\n".join([*text.table([[row.name, *row.cells()] for row in rows]), waiting]).rstrip()
        note = f"<div>{html.escape(waiting)}</div>" if waiting else ""
        bundle = {"text/plain": plain, "text/html": f"<table>{''.join(map(_html_row, rows))}</table>{note}"}
        if bundle == self._last_bundle:
            return
        update, self._id, self._last_bundle = bool(self._id), self._id or uuid.uuid4().hex, bundle
        self._cell.run(
            self._shell.display_pub.publish, bundle, transient={"display_id": self._id}, update=update
        )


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
