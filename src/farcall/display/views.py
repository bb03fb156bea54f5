"""What every form of progress does, and the plainest form."""

import abc
import contextlib
import sys
from collections.abc import Callable
from typing import Any

from .spell import Spell


def write(stream: Any, text: str) -> None:
    """Write to a stream that may be missing, closed, broken or unable to encode the text."""
    with contextlib.suppress(Exception):
        try:
            stream.write(text)
        except UnicodeEncodeError:
            stream.write(text.encode("ascii", "backslashreplace").decode())
        stream.flush()


class View(abc.ABC):
    # Seconds of work before anything is shown.
    delay = 2.0

    def begin(self) -> None:  # noqa: B027
        """A spell starts. It may end without ever being shown."""

    @abc.abstractmethod
    def show(self, spell: Spell, waiting: str, now: float) -> None: ...

    @abc.abstractmethod
    def end(self, spell: Spell) -> None:
        """Leave the final counts of a spell that was shown."""

    def in_place(self, action: Callable[[], None]) -> None:
        """Call `action` so that what it prints lands where the user is looking."""
        action()

    def close(self) -> None:  # noqa: B027
        """Undo what the constructor did."""


class Log(View):
    """A plain line now and then: the longer the run, the rarer."""

    delay = 5.0
    _LONGEST_GAP = 600.0
    _STAGES = 5

    def begin(self) -> None:
        self._due, self._gap, self._waited = 0.0, 10.0, False

    def show(self, spell: Spell, waiting: str, now: float) -> None:
        # A stall is news, but only once between regular lines.
        if now >= self._due:
            self._due, self._gap = now + self._gap, min(2 * self._gap, self._LONGEST_GAP)
        elif self._waited or not waiting:
            return
        self._waited = bool(waiting)
        self._line(spell, waiting)

    def end(self, spell: Spell) -> None:
        self._line(spell, "")

    def _line(self, spell: Spell, waiting: str) -> None:
        stages = [f"{row.name} {', '.join(filter(None, row.cells()))}" for row in spell.rows(self._STAGES)]
        write(sys.stderr, f"farcall: {'; '.join(filter(None, [*stages, waiting]))}\n")
