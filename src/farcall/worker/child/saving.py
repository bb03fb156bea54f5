"""Decides when a task's state is worth saving, writes it, and reads it back.

A task may offer its state in every step. It is saved only as often as keeps the cost under a twentieth of the task's
time, and at once when the worker is about to end.
"""

import functools
import io
import os
import pickle
import signal
import sys
import threading
import weakref
import zlib
from collections.abc import Callable
from time import monotonic
from types import CodeType
from typing import TYPE_CHECKING, Any

from ...packing import copied_paths
from ...packing.classes import keeping_known_classes
from ...packing.parts import pack, unpack
from ...protocol.batches import Moving, News, Saved, blob_prefix, encode
from ...protocol.cells import Decoder
from ...protocol.pipes import GOT_SIGTERM, LONGEST_SAVING_PAUSE, SAVE_AND_MOVE, STOP, WISH, SharedStatus
from ...protocol.requests import Request
from ...system.files import open_patiently, read_file, size_of, slices, write_parts
from ...system.processes import has_children, work_of_children
from .. import checkpoints
from .collecting import definition_of
from .streams import flush_files

if TYPE_CHECKING:
    from .project_copy import ProjectCopy
    from .watching.watch import TaskWatch

_SHORTEST_PAUSE = 1.0
# Under the 5% that is promised, because the next save may cost more than the last.
_SHARE_OF_TIME = 0.04
# For the cost of a state that has been packed, but never written.
_BYTES_PER_SECOND = 500e6


class Saver:
    """Keeps the checkpoints of one child's tasks. `row` gives the running task's position, and `tell` reaches the
    supervisor.
    """

    def __init__(
        self, folder: str, status: SharedStatus, decoder: Decoder, row: Callable[[], int], tell: Callable[[News], None]
    ) -> None:
        self._folder, self._status, self._decoder, self._row, self._tell = folder, status, decoder, row, tell
        self._pid, self._lock = os.getpid(), threading.Lock()
        # What a save last cost, by the code that asked for it.
        self._costs: weakref.WeakKeyDictionary[CodeType, float] = weakref.WeakKeyDictionary()
        self._handles_sigterm = False
        # What the programs of this process had done when the handler was set.
        self._work_of_programs: object = None
        # Adds the states of the task's random streams to its own.
        self.with_streams: Callable[[object], object] = lambda state: state
        # If the task works in a copy of the project, its files go home with each checkpoint, and come back with it.
        self.copy: ProjectCopy | None = None
        checkpoints.runs_tasks = True

    def begin(self, request: Request, watch: "TaskWatch | None") -> None:
        """Start on a batch, which may bring checkpoints for some of its tasks."""
        self._watch = watch
        # Tasks that live to be saved end their batch, so its clock serves for theirs.
        self._attempt, self._given = request.attempt, dict(request.checkpoints)
        self._saved_at, self._due, self._serial = monotonic(), 0.0, 0
        self._began = self._saved_at
        # By position: the checksum of the state that was last saved or restored.
        self._checksums: dict[int, int] = {}

    def end(self) -> None:
        """Give up the handler for SIGTERM, if this batch has set one."""
        if self._handles_sigterm and signal.getsignal(signal.SIGTERM) == self._on_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._handles_sigterm = False

    def offer(self, state: object) -> None:
        """Save the state if that is due, or if the supervisor has a wish. Mostly this only reads the clock."""
        if monotonic() >= self._due or self._status[WISH]:
            with self._lock:
                self._consider(state, sys._getframe(2).f_code)

    def restore(self, default: Any) -> Any:
        """Return the running task's checkpoint, or `default` if it has none."""
        row = self._row()
        if row not in self._given:
            return default
        _, rest = _split(memoryview(read_file(os.path.join(self._folder, self._given[row]))))
        header, rest = _split(rest)
        listed = pickle.load(file := io.BytesIO(header))
        if self.copy and (left := file.read()):
            self.copy.take_over([os.path.join(copied_paths.project, name) for name in pickle.loads(left)])
        with keeping_known_classes():
            # After a resume, the script's classes are not the objects that were saved, but they have the same names.
            classes = [
                (is_known and self._decoder.class_named(module, name)) or unpack(cell)
                for is_known, module, name, cell in listed
            ]
            state = unpack(rest, (), classes)
        # Packed again, since another process gives other bytes. Saving this same state would not be progress.
        self._checksums.setdefault(row, _checksum(self._pack(state)))
        return state

    def _consider(self, state: object, caller: CodeType) -> None:
        """Save if enough time has passed for what a save from `caller` costs. A task that is to move never returns from
        here.
        """
        self._handle_sigterm()
        began, parts = monotonic(), None
        if caller not in self._costs:  # Also so that a state which cannot be packed shows at once.
            parts = self._pack(state)
            self._costs[caller] = monotonic() - began + size_of(parts) / _BYTES_PER_SECOND
        moving = self._status[WISH] == SAVE_AND_MOVE
        if (moving or began >= self._saved_at + self._pause(caller)) and not self._may_be_cut_short():
            if self.copy:
                if moving:  # What is flushed later stays in the copy.
                    flush_files()
                self.copy.send_home()
                if error := self.copy.failure_of(self._row()):
                    raise error
                parts = None
            self._save(parts or self._pack(state))
            self._saved_at = monotonic()
            self._costs[caller] = self._saved_at - began
        self._due = self._saved_at + self._pause(caller)
        if moving:
            # Not an exception: the task could catch it, or tidy away what its state refers to.
            flush_files()
            self._tell(Moving())
            threading.Event().wait()

    def _may_be_cut_short(self) -> bool:
        """Say whether the state may rest on a program that the same SIGTERM has stopped half way."""
        return bool(self._status[GOT_SIGTERM]) and (has_children() or work_of_children() != self._work_of_programs)

    def _pause(self, caller: CodeType) -> float:
        by_age = min(2 * (self._saved_at - self._began), self._status[LONGEST_SAVING_PAUSE])
        return max(_SHORTEST_PAUSE, self._costs[caller] / _SHARE_OF_TIME, by_age)

    def _pack(self, state: object) -> list[Any]:
        saved = self.with_streams(state)
        with copied_paths.sending_home():
            packed = pack(saved, leave_out_classes=True, in_band=True, roots=lambda: [("the checkpoint", state)])
        named = self._decoder.class_named
        classes = encode([(named(c.__module__, c.__qualname__) is c, *definition_of(c)) for c in packed.externals])
        if self.copy and self.copy.left:
            classes += encode([path.removeprefix(f"{copied_paths.project}/") for path in self.copy.left])
        return [len(classes).to_bytes(8), classes, *packed.pieces]

    def _save(self, parts: list[Any]) -> None:
        """Write a checkpoint and tell the supervisor, unless it is no progress over the last."""
        row, checksum = self._row(), _checksum(parts)
        # A task that did not restore its checkpoint has begun again, and is not ahead of it.
        if self._checksums.get(row, checksum if row in self._given else None) == checksum:
            return
        self._serial += 1
        inputs = self._watch.inputs_so_far() if self._watch else b""
        parts = [len(inputs).to_bytes(8), inputs, *parts]
        name = f"{blob_prefix(self._attempt, self._pid)}c{self._serial}"
        with open_patiently(os.path.join(self._folder, name), "wb") as file:
            write_parts(file, parts)
        self._checksums[row] = checksum
        self._tell(Saved(row, self._serial, name, size_of(parts)))

    def _handle_sigterm(self) -> None:
        """Have the task save and move on SIGTERM, which a job that ends sends to all its processes; unless it has its
        own handler.
        """
        is_free = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        if is_free and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._on_sigterm)
            self._handles_sigterm, self._work_of_programs = True, work_of_children()

    def _on_sigterm(self, number: int, _: object) -> None:
        if os.getpid() == self._pid and self._status[WISH] != STOP:
            self._status[GOT_SIGTERM], self._status[WISH] = True, SAVE_AND_MOVE
        else:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


def _checksum(parts: list[Any]) -> int:
    return functools.reduce(lambda crc, part: zlib.crc32(part, crc), slices(parts, sys.maxsize), 0)


def _split(data: memoryview) -> tuple[memoryview, memoryview]:
    """Take the first part off a checkpoint. Its parts are the files that it rests on, its classes and its state.

    The first two start with their lengths. A second pickle after the classes names what the task left in a copy.
    """
    end = 8 + int.from_bytes(data[:8])
    return data[8:end], data[end:]
