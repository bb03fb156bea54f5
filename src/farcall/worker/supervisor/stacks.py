"""Asks a child where its task is, and reads the stacks that `faulthandler` writes.

Stacks serve `farcall stack`, and the errors for a crash or a timeout. `faulthandler` writes them in C, so they come
even while native code holds the interpreter.
"""

import itertools
import math
import re
import time
from typing import IO

from ...protocol.pipes import SAMPLER_THREAD, STACK_WANTED, STATUS_SIZE, SharedStatus
from ...system.children import SAMPLER_SIGNAL, STACK_SIGNAL, Child

_FRAME = re.compile(r'^  File "(.*)", line (\S+) in (.*)$', re.MULTILINE)
_OWN_FILE = re.compile(r"farcall[/\\]worker[/\\]child[/\\]")
_SECONDS_BETWEEN_SAMPLES = 0.5
# A sampler that is silent for this long waits for the interpreter, so no Python frame can change under a dump.
_SECONDS_TO_ANSWER = 2.0


class Stacks:
    """The stacks of one child. It writes them to `file`, after the shared status, at an offset that both processes
    share.
    """

    def __init__(self, child: Child, status: SharedStatus, file: IO[bytes]) -> None:
        self._child, self._status, self._file = child, status, file
        self._latest, self._is_asking = "", False
        self._next_step_at = 0.0

    def begin(self) -> None:
        """Forget what was asked and written during the last batch."""
        if self._next_step_at:
            self._status[STACK_WANTED] = 0
            self.take()
            self._latest, self._is_asking, self._next_step_at = "", False, 0

    def sample(self, now: float) -> str:
        """Return where the task was a moment ago, without disturbing it.

        The child's sampler thread is asked, and its answer is picked up by a later call. If that thread cannot get the
        interpreter, it is sent a signal instead.
        """
        if self._is_asking and not self._status[STACK_WANTED]:
            self._latest, self._is_asking, self._next_step_at = self.take(), False, now + _SECONDS_BETWEEN_SAMPLES
        elif now >= self._next_step_at and not self._is_asking:
            self._status[STACK_WANTED], self._is_asking, self._next_step_at = 1, True, now + _SECONDS_TO_ANSWER
        elif now >= self._next_step_at and (sampler := int(self._status[SAMPLER_THREAD])):
            # Once is enough: the task stays there until the sampler answers.
            self._latest, self._next_step_at = self._ask(sampler, SAMPLER_SIGNAL), math.inf
        return self._latest

    def interrupt(self) -> str:
        """Return where the task is now.

        The signal may cut short a system call, so this is for a task that is overdue.
        """
        return self._ask(self._child.process.pid, STACK_SIGNAL)

    def take(self) -> str:
        """Return the latest stack that was written, and make room for the next."""
        size = self._file.tell() - STATUS_SIZE
        self._file.seek(STATUS_SIZE)
        written = self._file.read(size)
        self._file.seek(STATUS_SIZE)
        return _tidy(written.decode(errors="replace"))

    def _ask(self, thread: int, signal: int) -> str:
        self.take()
        if not self._child.signal_thread(thread, signal):
            self._status[STACK_WANTED] = 1  # The sampler answers, unless native code holds the interpreter.
        size = STATUS_SIZE
        for _ in range(100):  # Until something has been written and the file has stopped growing, or for a second.
            time.sleep(0.01)
            earlier, size = size, self._file.tell()
            if size == earlier > STATUS_SIZE:
                break
        return self.take()


def is_importing(stack: str) -> bool:
    return 'File "<frozen importlib._bootstrap' in stack


def _tidy(dump: str) -> str:
    """Return the main thread's stack from a dump, as a traceback has it and without farcall's own frames."""
    python = dump.partition("C stack trace")[0]  # Python 3.14 adds that one.
    frames = _FRAME.findall(python.rpartition("most recent call first")[2])[::-1]
    after_the_start = itertools.dropwhile(lambda frame: frame[0] == "<string>", frames)
    shown = [frame for frame in after_the_start if not _OWN_FILE.search(frame[0])]
    return "\n".join(f'  File "{file}", line {line}, in {function}' for file, line, function in shown)
