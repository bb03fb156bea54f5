"""Keeps the child's process as the client had it at the call, whatever earlier tasks did to it."""

import contextlib
import functools
import gc
import os
import pickle
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from ...packing import copied_paths
from ...packing.hooks.on_import import when_imported
from ...protocol.surroundings import Surroundings
from ...shipping.world import reenacting
from ...shipping.world.applying import world
from ...system.call_hooks import call_before
from ...system.processes import at_fork, own_memory
from . import displaying, logs
from .initializing import LoadInitializer, run_initializer
from .streams import Streams

# Growth of the process's memory, in bytes, after which cyclic garbage is looked for.
_GROWTH = 16 << 20
# No process grows by much in fewer seconds than this.
_BETWEEN_LOOKS = 0.005


class ProcessState:
    """The working folder, variables, arguments, logging and standard streams of a child.

    To compare all that after every task would be slow. So the functions that can change it are hooked, and call
    `disturbed`; and only then is it put back. `own` names the variables that the supervisor has set, which always hold.
    """

    def __init__(self, streams: Streams, own: Collection[str], disturbed: Callable[[], object]) -> None:
        self.streams, self._disturbed = streams, disturbed
        # The encoded surroundings that are in force, and the loggers whose levels they set.
        self._applied, self._levels = b"", list[str]()
        self._own_folder, self._own_environ = os.getcwd(), dict(os.environ)
        self._folder = self._own_folder
        self._time_zone = os.environ.get("TZ")
        self._environ: dict[str, str | None] = {**self._own_environ}
        # What the worker's own frames need, or what the initializer has asked for.
        self._least_recursion_limit = 100
        # What holds whatever the client has: the supervisor's variables, and what the initializer has set.
        self._fixed_environ: dict[str, str | None] = {name: os.environ.get(name) for name in own}
        self._fixed_folder: str | None = None
        self._is_disturbed = False
        self._former_variables: Sequence[Mapping[str, str | None]] = ()
        self._folders: dict[str | None, str] = {}
        reenacting.place = self._place
        self._memory, self._next_look = own_memory(), 0.0
        logs.forward_records(streams.log)
        for name in "chdir", "fchdir", "putenv", "unsetenv":
            call_before(os, name, lambda *_, **__: self._note_change())
        call_before(os, "close", lambda fd=None, **_: self._note_change() if fd in (1, 2) else None)
        call_before(os, "dup2", lambda _=None, fd2=None, *__, **___: self._note_change() if fd2 in (1, 2) else None)
        for name in "system", "posix_spawn", "posix_spawnp":
            call_before(os, name, self._mark)
        when_imported("subprocess", lambda: call_before(sys.modules["subprocess"].Popen, "__init__", self._mark))
        at_fork(before=streams.mark)

    def enter(self, encoded: bytes) -> None:
        """Take on the encoded `Surroundings` of a batch, unless they are in force already."""
        if encoded == self._applied:
            return
        self._applied = b""
        surroundings: Surroundings = pickle.loads(encoded)
        is_local = surroundings.environ is not None
        folder = surroundings.folder and copied_paths.in_copy(surroundings.folder)
        # From a copy of the project, files that were meant for another folder would go home to the wrong one.
        has_folder = folder and (is_local or copied_paths.root or os.path.isdir(folder))
        self._folder = folder if folder and has_folder else self._own_folder
        self._environ = {**(surroundings.environ or self._own_environ), **surroundings.variables}
        self._former_variables = surroundings.former_variables
        self._folders = {surroundings.first_folder: self._own_folder} if not is_local else {}
        self._folders[surroundings.folder] = self._folder
        sys.argv[:] = surroundings.argv
        sys.setrecursionlimit(max(surroundings.recursion_limit, self._least_recursion_limit))
        self._is_disturbed = True
        self.restore()
        if self._fixed_folder is None and has_folder:
            os.chdir(self._folder)  # Raises, if it is gone.
        if key := surroundings.authkey:
            when_imported("multiprocessing.process", functools.partial(_set_authkey, key))
        logs.set_levels(surroundings.log_levels, surroundings.logging_disabled, self._levels)
        logs.set_warning_filters(surroundings.warning_filters)
        if surroundings.has_display:
            displaying.provide()
        self._applied, self._levels, self._is_disturbed = encoded, list(surroundings.log_levels), False

    def initialize(self, load: LoadInitializer) -> None:
        """Run the initializer. What it leaves in the process, and in its globals, is there for every task."""
        folder, environ = os.getcwd(), dict(os.environ)
        limit = sys.getrecursionlimit()
        with world.initializing():
            run_initializer(load)
        if sys.getrecursionlimit() != limit:
            self._least_recursion_limit = sys.getrecursionlimit()
        changed = {name for name, _ in environ.items() ^ os.environ.items()}
        self._fixed_environ.update({name: os.environ.get(name) for name in changed})
        self._fixed_folder = None if os.getcwd() == folder else os.getcwd()
        self.streams.adopt()

    def restore(self) -> None:
        """Undo what a task has done to the streams, the working folder and the variables."""
        self.streams.restore(descriptors=self._is_disturbed)
        if not self._is_disturbed:
            return
        with contextlib.suppress(OSError):
            os.chdir(self._fixed_folder or self._folder)
        wanted = {name: value for name, value in (self._environ | self._fixed_environ).items() if value is not None}
        for name in os.environ.keys() - wanted.keys():
            del os.environ[name]
        os.environ.update(wanted.items() - os.environ.items())
        if hasattr(time, "tzset") and os.environ.get("TZ") != self._time_zone:
            self._time_zone = os.environ.get("TZ")
            time.tzset()
        self._is_disturbed = False

    def collect_garbage(self) -> None:
        """Collect cycles if the process has grown. The collector counts objects, so a few large ones could wait for
        ever.
        """
        if (now := time.monotonic()) < self._next_look:
            return
        self._next_look = now + _BETWEEN_LOOKS
        if (memory := own_memory()) > self._memory + max(_GROWTH, self._memory // 8):
            gc.collect()
            self._memory = own_memory()
        else:
            self._memory = min(self._memory, memory)

    def _place(self) -> reenacting.Whereabouts:
        return reenacting.Whereabouts(
            former_variables=self._former_variables,
            fixed_variables=self._fixed_environ.keys(),
            has_fixed_folder=self._fixed_folder is not None,
            folders=self._folders,
            folder=self._folder,
            variables=self._environ,
        )

    def _note_change(self) -> None:
        self._is_disturbed = True
        self._disturbed()

    def _mark(self, *_: object, **__: object) -> None:
        """Note that another program is about to start, whose output belongs to the running task."""
        self.streams.mark()


def _set_authkey(key: bytes) -> None:
    """Take the client's key, since a `Manager` of the client's answers only to processes that have it."""
    sys.modules["multiprocessing.process"].current_process().authkey = key
