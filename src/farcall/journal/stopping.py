"""Asks a run to stop through a file beside its journal, which needs no port and works from any machine."""

import contextlib
import os
import threading
from collections.abc import Callable
from pathlib import Path

from ..system.event_log import log
from ..system.files import publish, remove
from . import schema

_POLL_SECONDS = 0.5


def ask_to_stop(journal: str, run: int) -> None:
    publish(str(_request_for(journal)), [str(run).encode()])


def stop_when_asked(journal: Path, run: int | None, stop: Callable[[], object]) -> Callable[[], None]:
    """Returns a function that ends the watch."""
    request, has_ended = _request_for(journal), threading.Event()

    def watch() -> None:
        while not has_ended.wait(_POLL_SECONDS):
            with contextlib.suppress(OSError):
                if request.stat().st_uid in (0, os.geteuid()) and request.read_bytes() == str(run).encode():
                    remove(request)
                    log.warning("the run was stopped by `farcall cancel`")
                    stop()

    threading.Thread(target=watch, name="farcall-stop-requests", daemon=True).start()
    return has_ended.set


def _request_for(journal: str | Path) -> Path:
    return schema.values_folder(Path(journal).resolve()) / "stop"
