"""Stops a concurrent task that would change its process under its neighbours' feet, and so change their answers."""

import functools
import os
import threading
from collections.abc import Callable, Collection
from typing import Any, NoReturn

from ...packing.randomness import libraries
from ...system.call_hooks import call_before


class Disturbances:
    """Listens for changes to the working folder, the variables and the process-wide generators.

    `seat` gives that of the task to which the calling code belongs, and `running` has those of all tasks. `stop` is
    told what the task does, and `later` has the main thread make a call.
    """

    def __init__(
        self,
        seat: Callable[[], int],
        running: Collection[int],
        stop: Callable[[str], NoReturn],
        later: Callable[[Callable[[], object]], object],
    ) -> None:
        self._seat, self._running, self._stop, self._later = seat, running, stop, later
        # By variable: the value that it was last given, and the seats of the tasks that rely on that.
        self._set: dict[str, tuple[object, set[int]]] = {}
        self._lock = threading.Lock()

    def listen(self) -> None:
        libraries.on_seed = self._seeded
        call_before(os, "chdir", self._changing_folder)
        call_before(os, "fchdir", lambda fd: self._changing_folder(fd))
        call_before(os, "putenv", self._setting)
        call_before(os, "unsetenv", self._setting)

    def _is_a_tasks_call(self) -> bool:
        """The main thread only loads tasks and puts things back. In a fork, the thread that is left is the main one."""
        return self._seat() in self._running and threading.current_thread() is not threading.main_thread()

    def _seeded(self, library: libraries.RandomLibrary) -> None:
        if self._is_a_tasks_call():
            self._later(functools.partial(library.start_stream, None))  # This thread may hold the generator's lock.
            self._stop(f"seeds {library.name}")

    def _changing_folder(self, path: Any) -> None:
        if self._is_a_tasks_call() and not os.path.samefile(path, os.curdir):
            self._stop("changes the working folder")

    def _setting(self, variable: str | bytes, value: object = None) -> None:
        """Libraries set variables as they are imported, and tasks often all set the same. Only a clash counts."""
        if not self._is_a_tasks_call():
            return
        name, seat = os.fsdecode(variable), self._seat()
        with self._lock:
            former, seats = self._set.get(name, (value, set()))
            others = {other for other in seats if other != seat and other in self._running}
            if others and value != former:
                self._stop(f"gives {name} another value than a neighbour has")
            self._set[name] = value, {*others, seat}
