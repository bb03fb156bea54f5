"""Shows how a run is going: in a terminal, a notebook or a log."""

import contextlib
import os
import sys
import time
from collections.abc import Sequence

from ..storage.tally import Tally
from .spell import Spell
from .text import one_line, printed_lines
from .views import Log, View, write

# A pause shorter than this does not end a spell, so a loop of `submit(...).result()` gets one bar.
_PAUSE = 0.5


class Progress:
    """Called from the driver's thread only, except for the constructor. It never raises."""

    def __init__(self, setting: bool | None) -> None:
        self._setting = setting
        self._view = _view_for_here()
        self._spell: Spell | None = None
        self._shown = False
        self._computed: dict[int, int] = {}

    def update(self, tallies: Sequence[Tally], waiting: str) -> None:
        """Called a few times a second with the stages that are unfinished or have changed."""
        if self._setting is False or not (tallies or self._spell):
            return
        now = time.monotonic()
        if not self._spell:
            self._spell = Spell(now, self._computed)
            self._view.begin()
        spell = self._spell
        spell.observe(tallies, now)
        if now - spell.last_busy >= _PAUSE:
            self._end_spell()
        elif self._setting or spell.last_busy - spell.started >= self._view.delay:
            self._shown = True
            with contextlib.suppress(Exception):
                self._view.show(spell, one_line(waiting, 400), now)

    def printed(self, task: str, stream: str, text: str) -> None:
        if text:
            name = one_line(task, 80)
            lines = "".join(f"[{name}] {line}\n" for line in printed_lines(text))
            self._view.in_place(lambda: write(getattr(sys, stream), lines))

    def close(self) -> None:
        self._end_spell()
        self._view.close()

    def _end_spell(self) -> None:
        if self._spell and self._shown:
            with contextlib.suppress(Exception):
                self._view.end(self._spell)
        self._spell, self._shown = None, False


def _view_for_here() -> View:
    with contextlib.suppress(Exception):
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        if getattr(shell, "kernel", None):
            from .notebook import Notebook

            return Notebook(shell)
        if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
            from .terminal import Terminal

            return Terminal()
    return Log()
