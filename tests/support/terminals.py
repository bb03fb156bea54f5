"""What a program leaves on the screen of a terminal."""

import fcntl
import os
import pty
import select
import struct
import subprocess
import sys
import termios
import time

import pytest


class Terminal:
    def __init__(self, *args, cwd=None, columns=100, lines=24):
        pyte = pytest.importorskip("pyte")
        self._screen = pyte.HistoryScreen(columns, lines, history=10_000)
        self._stream = pyte.ByteStream(self._screen)
        self._fd, far = pty.openpty()
        fcntl.ioctl(far, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))
        # Unbuffered, Python drops the rest of a write that is interrupted while the terminal is full.
        env = {**os.environ, "TERM": "xterm", "PYTHONIOENCODING": "utf-8", "PYTHONUNBUFFERED": ""}
        self.process = subprocess.Popen(
            [sys.executable, *map(str, args)], stdin=far, stdout=far, stderr=far, cwd=cwd, env=env
        )
        os.close(far)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._fd)

    def lines(self):
        """All that is on the screen or has scrolled off it."""
        columns = range(self._screen.columns)
        gone = ["".join(line[x].data for x in columns) for line in self._screen.history.top]
        return "\n".join(line.rstrip() for line in [*gone, *self._screen.display]).rstrip().splitlines()

    def type(self, text):
        os.write(self._fd, text.encode())

    def read_some(self):
        if select.select([self._fd], [], [], 0)[0]:
            self._stream.feed(os.read(self._fd, 1 << 16))
        return self.lines()

    def read_until(self, wanted=None):
        """Until the text shows, or else until the program ends."""
        deadline = time.monotonic() + 60
        while wanted is None or wanted not in "\n".join(self.lines()):
            assert select.select([self._fd], [], [], max(0, deadline - time.monotonic()))[0], self.lines()
            try:
                self._stream.feed(os.read(self._fd, 1 << 16))
            except OSError:
                assert wanted is None, self.lines()
                break
        return self.lines()
