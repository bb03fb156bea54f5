"""This module knows which of a notebook's cells is making a call, and whether that cell has run before."""

import sys
import threading
from typing import Any

from ..work.cell_runs import CellRun


class CellWatch:
    """This follows IPython's events, from within the cell that makes an executor.

    A cell is known by the id that the front end sends with it. Without one, two cells may have the same text, so a text
    counts as the same cell only after it has failed or was interrupted.
    """

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._running: CellRun | None = CellRun()
        # A magic such as `%%capture` runs a cell within the cell.
        self._depth = 1
        self._other_threads = _other_threads()
        self._latest: dict[tuple[str, str], CellRun] = {}
        self._of_callbacks = threading.local()
        self._hooks = {"pre_run_cell": self._cell_starts, "post_run_cell": self._cell_ends}
        for event, hook in self._hooks.items():
            shell.events.register(event, hook)

    @classmethod
    def of_this_process(cls) -> "CellWatch | None":
        get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
        return cls(shell) if get_shell and (shell := get_shell()) else None

    def current(self) -> CellRun | None:
        """Return the run that this thread works for. A thread that is older than the cell works for none."""
        if hasattr(self._of_callbacks, "run"):
            run: CellRun | None = self._of_callbacks.run
            return None if run and run.is_outdated else run
        return None if threading.current_thread() in self._other_threads else self._running

    def call_back_for(self, run: CellRun | None) -> None:
        """Have the calls of the callbacks' thread count for the run whose future it is handling."""
        self._of_callbacks.run = run

    def close(self) -> None:
        for event, hook in self._hooks.items():
            self._shell.events.unregister(event, hook)

    def _cell_starts(self, info: Any) -> None:
        self._depth = 1 if info.cell_id else self._depth + 1
        if self._depth == 1:
            run = CellRun(text=info.raw_cell)
            if earlier := self._latest.pop(_name_of(info), None):
                run.cell, earlier.is_outdated = earlier.cell, True
            if info.cell_id:
                self._latest[_name_of(info)] = run
            self._other_threads, self._running = _other_threads(), run

    def _cell_ends(self, result: Any) -> None:
        if result and not result.info.raw_cell.strip():  # An empty cell ends without having started.
            return
        self._depth = max(0, self._depth - 1)
        if self._depth or not (run := self._running):
            return
        self._running = None
        if result and (result.info.cell_id or not result.success):
            run.text = result.info.raw_cell
            self._latest[_name_of(result.info)] = run


def _name_of(info: Any) -> tuple[str, str]:
    return ("id", info.cell_id) if info.cell_id else ("text", info.raw_cell)


def _other_threads() -> set[threading.Thread]:
    return set(threading.enumerate()) - {threading.current_thread()}
