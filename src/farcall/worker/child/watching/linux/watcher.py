"""The process that traces a child and all that it starts, and keeps the trail of the running task."""

import contextlib
import operator
import os
import pickle
import signal
from collections.abc import Sequence
from typing import Any, NoReturn

from .....protocol.pipes import HALTED, HAS_CHANGED_INPUTS, NEEDS_PRIVILEGES, SUSPENDED, SharedStatus
from ..scope import Scope
from ..trail import Trail
from ..views import FileView
from . import kernel
from .calls import Calls
from .threads import TracedThread, open_for_writing, open_or_mapped

_SECONDS_BETWEEN_LOOKS = 1.5
_STOP_SIGNALS = frozenset({signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU})


class Watcher:
    """The tracer of one child. It lives for as long as anything that it traces, so a daemon that a task has left goes
    on.

    The child writes each question into the file `mailbox` and rings the bell, and then finds the answer there.
    """

    def __init__(self, view: FileView, scope: Scope, status: SharedStatus, mailbox: int) -> None:
        self._view, self._status, self._mailbox, self._child = view, status, mailbox, os.getpid()
        self._trail = Trail(scope, view.announce, lambda position: self._halt(position + 1))
        self.calls = Calls(self._trail, view.labels, self._child, self._answer, lambda: self._halt(NEEDS_PRIVILEGES))
        self._threads: dict[int, TracedThread] = {}

    def seize(self) -> None:
        """Begin to trace the child's threads. Those that start later are traced from their first step."""
        for thread in os.listdir(f"/proc/{self._child}/task"):
            kernel.seize(int(thread))
        TracedThread(self._child).close()  # Some systems allow ptrace, but not this.

    def serve(self) -> None:
        """Handle each stop of each thread, until none is left."""
        machine, registers = kernel.architecture(), kernel.Registers()
        handlers = {
            machine.numbers[name]: handle for name, handle in self.calls.handlers.items() if name in machine.numbers
        }
        values, arguments = registers.values, operator.itemgetter(*machine.argument_registers)
        while True:
            try:
                thread, code = os.waitpid(-1, kernel.WAIT_FOR_THREADS)
            except ChildProcessError:
                return
            if code >> 16 != kernel.EVENT_SECCOMP:
                self._on_other_event(thread, code)
                continue
            # A filter of the task's own may stop at other calls.
            if registers.read(thread) and (handle := handlers.get(values[machine.number_register])):
                try:
                    handle(self._threads.get(thread) or self._meet(thread), *arguments(values))
                except (FileNotFoundError, ProcessLookupError):  # It was killed meanwhile.
                    pass
                except Exception as error:
                    self._trail.note_blindness(f"one of its programs could not be looked into ({error})")
            kernel.resume(thread)

    def _on_other_event(self, thread: int, code: int) -> None:
        event, number = code >> 16, os.WSTOPSIG(code)
        if not os.WIFSTOPPED(code):
            self._forget(thread)
            return
        if event == kernel.EVENT_EXEC:
            # It takes the id of its process, and its own id and those of the other threads end without a word.
            for gone in [thread, *(other for other in self._threads if not os.path.exists(f"/proc/{other}"))]:
                self._forget(gone)
        is_suspended = event == kernel.EVENT_STOP and number in _STOP_SIGNALS
        if thread == self._child and event == kernel.EVENT_STOP:
            self._status[SUSPENDED] = is_suspended
        if is_suspended:
            kernel.leave_suspended(thread)
        else:
            kernel.resume(thread, 0 if event else number)

    def _meet(self, thread: int) -> TracedThread:
        self._threads[thread] = TracedThread(thread)
        return self._threads[thread]

    def _forget(self, thread: int) -> None:
        if known := self._threads.pop(thread, None):
            self.calls.end(known)
            known.close()

    def _halt(self, reason: int) -> NoReturn:
        """Tell the supervisor why, and end. The kernel then kills all that was traced."""
        self._status[HAS_CHANGED_INPUTS] += self._trail.has_changed_inputs()
        self._status[HALTED] = reason
        os._exit(0)

    def _answer(self) -> None:
        answers: dict[str, Any] = {"begin": self._begin, "mention": self._mention, "take": self._take}
        name, *arguments = read_message(self._mailbox)
        write_message(self._mailbox, answers[name](*arguments))

    def _begin(self, folders: Sequence[str], overwritten: Sequence[str], may_outlive: bool) -> None:
        self._trail.begin(folders, overwritten, may_outlive)
        if may_outlive:
            signal.signal(signal.SIGALRM, self._look_at_reads)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
            signal.setitimer(signal.ITIMER_REAL, _SECONDS_BETWEEN_LOOKS, _SECONDS_BETWEEN_LOOKS)

    def _look_at_reads(self, *_: object) -> None:
        reads = self._trail.finished_reads
        if reads.is_waiting:
            with contextlib.suppress(OSError):
                reads.look(lambda: set().union(*map(open_or_mapped, self._processes())))

    def _mention(self, paths: Sequence[str], since: int | None) -> None:
        for path in paths:
            self._trail.mention(path, since)

    def _take(self, is_final: bool) -> tuple[Any, ...]:
        if is_final:
            self._view.has_news[0] = 0
        return tuple(self._trail.take(is_final, self._open_files))

    def _open_files(self) -> set[str]:
        return set().union(*map(open_for_writing, self._processes()))

    def _processes(self) -> set[int]:
        return {self._child, *filter(self._leads, self._threads)}

    def _leads(self, thread: int) -> bool:
        try:
            return self._threads[thread].process == thread
        except OSError:
            return False


def write_message(mailbox: int, message: object) -> None:
    data = pickle.dumps(message)
    os.pwrite(mailbox, len(data).to_bytes(8) + data, 0)


def read_message(mailbox: int) -> Any:
    return pickle.loads(os.pread(mailbox, int.from_bytes(os.pread(mailbox, 8, 0)), 8))
