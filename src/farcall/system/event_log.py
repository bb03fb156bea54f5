"""Logs events that can come in floods, such as lost workers, without burying the rest of the log."""

import logging
import time

log = logging.getLogger("farcall")

_BURST, _WINDOW_SECONDS = 10, 30


class EventLog:
    """Writes a line for each event, up to ten of a kind in thirty seconds, and only counts the rest."""

    def __init__(self) -> None:
        # By message template: when its window began, and how many came since.
        self._windows: dict[str, tuple[float, int]] = {}

    def emit(self, level: int, template: str, *args: object) -> None:
        if not log.isEnabledFor(level):
            return
        now = time.monotonic()
        began, count = self._windows.get(template, (now, 0))
        suffix = ""
        if now > began + _WINDOW_SECONDS:
            suffix = f" ({count - _BURST} similar events were not logged)" if count > _BURST else ""
            began, count = now, 0
        self._windows[template] = began, count + 1
        if count == _BURST - 1:
            suffix = " (further events of this kind are counted, not logged, for a while)"
        if count < _BURST:
            log.log(level, template + suffix, *args)
