"""Gathers what the tasks of one batch return and raise. Each value is packed before the next task can change it."""

import contextlib
import errno
import functools
import io
import os
import pickle
import re
import sys
import traceback
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from types import FrameType, TracebackType
from typing import Any, TypeVar

from ...errors import FarcallError, PackError
from ...packing import copied_paths
from ...packing.classes import keeping_known_classes
from ...packing.parts import pack
from ...packing.plain_data import plain_data_packer
from ...packing.residents import some_received
from ...protocol.batches import FULL_REPLY, Failure, Outcome, blob_prefix, encode, encode_failures
from ...protocol.cells import SHORT_TEXT, Cell, ClassDefinition, checksum_of, inline_size, is_atom, make_cell
from ...protocol.requests import Backoff, Request
from ...protocol.streams import Draw
from ...shipping.importing import finder
from ...system.files import open_patiently, remove, write_parts
from .loading import NotLoaded

T = TypeVar("T")

_MOST_TEXT = 20_000
_MOST_WORKER_OBJECTS = _STACKS_KEPT = 64
_LARGEST_EARLY_REPORT = 1 << 20

# Their text has more than their own frames and message: parts, or a guess at the name that was meant.
_TOLD_FROM_FRAMES = (BaseExceptionGroup, NameError)

_stacks: dict[object, str] = {}
_definitions: "weakref.WeakKeyDictionary[type, ClassDefinition]" = weakref.WeakKeyDictionary()


class Collected:
    """The cells and failures of one batch, by position.

    The runner adds to it while the timer's thread may read it for an early outcome. Once its results fill a reply, it
    halts the batch.
    """

    def __init__(self, folder: str, request: Request, *, is_first: bool) -> None:
        """The batch `is_first` if no task has run in this process yet."""
        self.cells: list[Cell] = []
        self.failures: dict[int, Failure] = {}
        self._may_retry: dict[int, bool] = {}
        self._pauses: dict[int, float] = {}
        self.durations: list[float] = []
        self.draws: list[Draw] = []
        # The first position whose task may have drawn without that being known yet.
        self.unexamined = sys.maxsize
        # Any thread may set these. The first lets no task start after the present one. The second has the runner
        # look up from its loop after that task.
        self.stop = self.interrupted = False
        self._folder, self._attempt, self._inline_limit = folder, request.attempt, request.inline_limit
        self._request = request
        self._checksums: dict[int, int] = {}
        self._blobs: dict[int, list[str]] = {}
        # Whether every cell so far is its own value.
        self._plain = True
        # This is told of each `Path` in a result.
        self.on_paths: Callable[[Sequence[str]], object] = len
        # Each failure gets this note, if there is one.
        self.note = ""
        self._size = self._unloaded = 0
        self._is_first = is_first
        # Whether the process can open no more files, and so must be replaced.
        self._is_spent = False
        # This is made for the first result that needs it.
        self._pack_plain: Callable[[object], bytes | None] | None = None

    def halt(self) -> None:
        self.stop = self.interrupted = True

    def add(self, value: object) -> None:
        """Pack the running task's result. One that cannot travel becomes the task's failure."""
        if type(value) is str and len(value) <= SHORT_TEXT:
            self.cells.append(copied_paths.text_at_home(value) if copied_paths.root else value)
            self._grow(len(value))
            return
        if not (pack_plain := self._pack_plain):
            # In a copy of the project, every result has its texts translated.
            pack_plain = self._pack_plain = plain_data_packer(0 if copied_paths.root else self._inline_limit)
        try:
            if cell := pack_plain(value):
                self._size += len(cell)  # As `_grow` does, without its call.
                if self._size > FULL_REPLY:
                    self.halt()
            else:
                cell = self._cell(value, "the result")
        except BaseException as error:
            self.add_failure(error, own=False)
        else:
            self._plain = False
            self.cells.append(cell)

    def add_unloaded(self, error: BaseException) -> None:
        """Record that the task did not begin, because its function or arguments could not be rebuilt."""
        position = len(self.cells)
        self.add_failure(error, own=False)
        if position in self.failures:
            self._unloaded += 1

    def add_failure(self, error: BaseException, *, own: bool) -> None:
        """Record an exception, without farcall's frames. It is the task's `own` if its function raised it."""
        if isinstance(error, NotLoaded) and error.__cause__:
            self.add_unloaded(error.__cause__)
            return
        # Whatever was written of a result that could not be finished is of no use.
        for name in self._blobs.pop(len(self.cells), ()):
            remove(os.path.join(self._folder, name))
        if _is_out_of_descriptors(error):
            self._is_spent = True
            self.halt()
            if self.cells or not self._is_first:
                return  # Earlier tasks may have leaked them, so this one is handed back for a new process.
        frames = error.__traceback__
        while frames and str(frames.tb_frame.f_globals.get("__package__")).startswith(str(__package__)):
            frames = frames.tb_next
        error.__traceback__ = frames
        if self.note:
            error.add_note(self.note)
        may_retry = own and isinstance(error, _classes(self._request.retry_on)) and self._finds_a_pause(error)
        text = _with_original_files(_traceback_text(error))[-_MOST_TEXT:]
        kind, message = _describe(error)
        message, text = copied_paths.text_at_home(message), copied_paths.text_at_home(text)
        try:
            cell = self._cell(error, "the exception")
        except BaseException as refusal:
            cell = self._cell(_stand_in(error, refusal), "the exception")
        cause = error.__cause__ or error
        missing = cause.name if isinstance(cause, ModuleNotFoundError) else None
        self._may_retry[len(self.cells)] = may_retry
        self.failures[len(self.cells)] = Failure(cell, kind, message, text, missing)
        self._plain &= not self._request.return_exceptions
        self.cells.append(cell if self._request.return_exceptions else None)
        self._grow(len(text) + len(message))

    def _finds_a_pause(self, error: BaseException) -> bool:
        """Ask the user's `backoff` function, if there is one, and return whether the task can be tried again."""
        if not self._request.backoff:
            return True
        from .backoff import pause_after  # Most tasks have none.

        if (pause := pause_after(error, len(self.cells), Backoff._make(self._request.backoff))) is not None:
            self._pauses[len(self.cells)] = pause
        return pause is not None

    def early(self, seconds: float, *, holds_back: bool = False) -> Outcome:
        """Return what is known while a slow task still runs. `stop` must be set, so that at most one more task ends.

        Results that are large or have blobs wait for the final outcome, and so do all if it `holds_back`.
        """
        ended = len(self.cells)
        count = min([ended, self.unexamined, *list(self._blobs)])
        if holds_back or self._size >= _LARGEST_EARLY_REPORT:
            count = 0
        data = encode(self.cells[:count])
        if len(data) > _LARGEST_EARLY_REPORT:
            count, data = 0, encode([])
        return self._outcome(data, count, seconds)._replace(kept=ended + 1, final=False)

    def final(self, seconds: float) -> Outcome:
        """Return the outcome of the batch, which has ended."""
        data = encode(self.cells)
        if len(data) > self._size + 64 * len(self.cells) + _LARGEST_EARLY_REPORT:
            # The fast path does not measure an int, and an int can be of any size.
            cells, self.cells = self.cells, []
            self._inline_limit, self._pack_plain = 0, None
            for cell in cells:
                if type(cell) is int and not is_atom(cell):
                    self.add(cell)
                else:
                    self.cells.append(cell)
            data = encode(self.cells)
        return self._outcome(data, len(self.cells), seconds)

    def _outcome(self, data: bytes, ended: int, seconds: float) -> Outcome:
        """Return the outcome of the first `ended` tasks, whose encoded cells are `data`."""
        return Outcome(
            ended=ended,
            kept=ended,
            final=True,
            cells=data,
            plain=self._plain,
            failed=_before(ended, self._may_retry) if self.failures else {},
            failures=encode_failures(_before(ended, self.failures)) if self.failures else b"",
            pauses=_before(ended, self._pauses) if self._pauses else {},
            blobs=_before(ended, self._blobs) if self._blobs else {},
            size=max(self._size, len(data)),
            seconds=seconds,
            durations=self.durations[:ended],
            draws=[tuple(draw) for draw in self.draws[:] if draw.position < ended] if self.draws else (),
            worker_objects=some_received(_MOST_WORKER_OBJECTS),
            is_last=self._is_spent,
            none_loaded=self._unloaded >= ended > 0,
            checksums=list(map(self._checksum, range(ended))) if self._checksums else (),
        )

    def _checksum(self, position: int) -> int:
        return self._checksums[position] if position in self._checksums else checksum_of(self.cells[position])

    def _cell(self, value: object, name: str) -> Cell:
        if not copied_paths.root:
            return self._pack(value, name)
        with copied_paths.sending_home():
            return self._pack(value, name)

    def _pack(self, value: object, name: str) -> Cell:
        """Pack a value, and write its large parts as blobs. An error calls it `name`."""
        packed = pack(value, leave_out_classes=True, roots=lambda: [(name, value)])
        if packed.buffers and sum(buffer.raw().nbytes for buffer in packed.buffers) < self._inline_limit:
            packed = pack(value, leave_out_classes=True, in_band=True)
        unmarked = packed
        if packed.generators:  # Several tasks may be given this result.
            packed = pack(value, leave_out_classes=True, in_band=not packed.buffers, for_task=True)
        if copied_paths.root:
            is_unmarked = unmarked is packed
            packed = packed._replace(pieces=copied_paths.with_texts_at_home(packed.pieces))
            unmarked = packed if is_unmarked else unmarked
        if packed.paths:
            self.on_paths(packed.paths)
        externals = tuple([definition_of(cls) for cls in packed.externals]) if packed.externals else ()
        cell = make_cell(packed, externals, self._inline_limit, self._store)
        self._grow(inline_size(cell))
        if self._request.checksummed and (len(self.cells) in self._blobs or packed.generators):
            parts = *unmarked.pieces, *(buffer.raw() for buffer in unmarked.buffers)  # Marks differ in each run.
            self._checksums[len(self.cells)] = functools.reduce(lambda crc, part: zlib.crc32(part, crc), parts, 0)
        return cell

    def _store(self, parts: Sequence[Any]) -> str:
        name = blob_prefix(self._attempt, os.getpid()) + os.urandom(8).hex()
        self._blobs.setdefault(len(self.cells), []).append(name)
        with open_patiently(os.path.join(self._folder, name), "wb") as file:
            write_parts(file, parts)
            self._grow(file.tell())
        return name

    def _grow(self, size: int) -> None:
        self._size += size
        if self._size > FULL_REPLY:
            self.halt()


@functools.lru_cache(16)
def _classes(retry_on: bytes) -> Any:
    """Return the exception classes that `retry_on` names."""
    with keeping_known_classes():
        return pickle.loads(retry_on) if retry_on else BaseException


def _is_out_of_descriptors(error: BaseException) -> bool:
    """Return whether the process has no file descriptors left. Compiled code often reports that in its own words."""
    if isinstance(error, OSError) and error.errno == errno.EMFILE:
        return True
    try:
        for end in os.pipe():
            os.close(end)
    except OSError:
        return True
    return False


def _before(position: int, by_position: dict[int, T]) -> dict[int, T]:
    """Return the entries before a position. It works from a copy, because another thread may be adding to the dict."""
    return {at: value for at, value in list(by_position.items()) if at < position}


def definition_of(cls: type) -> ClassDefinition:
    """Return a class that travels by value as a part of its own, so that a reply holds it only once."""
    if cls not in _definitions:
        packed = pack(cls, in_band=True, roots=lambda: [(f"the result's class {cls.__qualname__}", cls)])
        _definitions[cls] = cls.__module__, cls.__qualname__, b"".join(packed.pieces)
    return _definitions[cls]


def _traceback_text(error: BaseException) -> str:
    """Format an exception.

    When all of an array fails, that is in the same few places, so the frames' text is cached.
    """
    if error.__cause__ or error.__context__ or isinstance(error, _TOLD_FROM_FRAMES) or not error.__traceback__:
        return "".join(traceback.format_exception(error))
    places = tuple([(frame.f_code, frame.f_code.co_filename, at) for frame, at in _frames(error.__traceback__)])
    if places not in _stacks:
        if len(_stacks) >= _STACKS_KEPT:
            _stacks.clear()
        _stacks[places] = "".join(["Traceback (most recent call last):\n", *traceback.format_tb(error.__traceback__)])
    return _stacks[places] + "".join(traceback.format_exception_only(error))


def _with_original_files(text: str) -> str:
    """Name the user's modules in a traceback by the client's paths, and not by those of their copies here."""
    if not finder.originals:
        return text
    return re.sub(r'(?<=File ").*(?=", line )', lambda path: finder.originals.get(_real(path[0]), path[0]), text)


_real = functools.lru_cache(1000)(os.path.realpath)


def _frames(trace: TracebackType | None) -> Iterator[tuple[FrameType, int]]:
    while trace:
        yield trace.tb_frame, trace.tb_lasti
        trace = trace.tb_next


def _describe(error: BaseException) -> tuple[str, str]:
    try:
        message = str(error)[:_MOST_TEXT]
    except Exception:
        message = "<unprintable>"
    return type(error).__qualname__, message


def _stand_in(error: BaseException, refusal: BaseException) -> BaseException:
    """Return the exception without the parts that cannot travel; or, failing that, an error that quotes it."""
    kind, message = _describe(error)
    staying = {name: value for name, value in list(vars(error).items()) if not _travels(value)}
    for name in staying:
        del vars(error)[name]
    try:
        hasattr(error, "an attribute that it lacks")
    except Exception:  # It passes such questions on to a part that has gone, as `urllib`'s HTTPError does.
        vars(error).update(dict.fromkeys(staying))
        for part in staying.values():
            if isinstance(part, io.IOBase):  # Left to the garbage collector, its layers would close in any order.
                with contextlib.suppress(OSError):
                    part.close()
    for link in ("__cause__", "__context__"):
        if not _travels(linked := getattr(error, link)):
            setattr(error, link, None)
            setattr(error, link, _stand_in(linked, refusal))
    if _describe(error) == (kind, message) and _travels(error):
        error.add_note(f"Part of this exception stayed on the worker: {refusal}")
        return error
    reason = f"the task raised {kind}: {message}\nThat exception cannot be sent back: {refusal}"
    substitute = PackError(reason) if isinstance(refusal, PackError) else FarcallError(reason)
    for note in getattr(error, "__notes__", ()):
        substitute.add_note(str(note))
    return substitute.with_traceback(error.__traceback__)


def _travels(value: object) -> bool:
    try:
        pack(value)
    except Exception:
        return False
    return True
