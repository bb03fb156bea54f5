"""This module asks a run to stop, or to stop one task, from any machine, through a file beside its journal."""

import contextlib
import json
import threading
from collections.abc import Callable
from pathlib import Path

from ..system.files import is_the_users, publish, remove
from . import schema

_POLL_SECONDS = 0.5
# A stage's id, and a number within it.
TaskNumber = tuple[int, int]


def ask_to_stop(journal: str, run: int, task: TaskNumber | None = None) -> None:
    publish(str(request_for(journal)), [json.dumps([run, task]).encode()])


def stop_when_asked(
    journal: Path, run: int | None, stop: Callable[[TaskNumber | None], object], until: threading.Event
) -> None:
    request = request_for(journal)

    def watch() -> None:
        while not until.wait(_POLL_SECONDS):
            with contextlib.suppress(OSError, ValueError, TypeError):
                if is_the_users(request):
                    meant_for, task = json.loads(request.read_bytes())
                    remove(request)
                    if meant_for == run:
                        stop(task and (int(task[0]), int(task[1])))

    threading.Thread(target=watch, name="farcall-stop-requests", daemon=True).start()


def request_for(journal: str | Path) -> Path:
    return schema.values_folder(Path(journal).resolve()) / "stop"
