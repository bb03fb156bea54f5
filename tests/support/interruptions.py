"""Work that a fault test can interrupt at a known point, on any engine whose workers share this disk."""

import collections
import json
import os
import signal
import subprocess
import sys
import time

from .processes import run_python, wait_until, write_script

_SQUARES = """
    import os, sys, time, farcall

    def square(i):
        with open(folder + "/runs", "a") as runs:
            runs.write(f"{i}\\n")
        while i >= 4 and not os.path.exists(folder + "/open"):
            time.sleep(0.05)
        return i * i

    url, folder = sys.argv[1:]
    with farcall.Executor(url) as ex:
        values = [ex.submit(square, i).result() for i in range(4)]
        values += ex.array(square, range(4, 8)).results()
    print(values)
"""


class Gate:
    """`task(i)` notes who runs it, waits until the gate is open, and returns `i * i`."""

    def __init__(self, folder):
        self._folder = folder = str(folder)

        def task(i):
            with open(f"{folder}/entries", "a") as entries:
                entries.write(json.dumps([i, os.getpid(), os.getppid()]) + "\n")
            while not os.path.exists(f"{folder}/open"):
                time.sleep(0.05)
            return i * i

        self.task = task
        open(f"{folder}/entries", "w").close()

    def entries(self, count):
        """Wait for `count` starts of a task, and return each as (i, the child's id, the host's id)."""

        def read():
            with open(f"{self._folder}/entries") as entries:
                lines = entries.readlines()
            return len(lines) >= count and list(map(json.loads, lines))

        return wait_until(read, 90)

    def open(self):
        open(f"{self._folder}/open", "w").close()


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            return stat.read().rpartition(b")")[2].split()[0] != b"Z"
    except OSError:
        return False


def kill_client(url, folder, *, env=None):
    """SIGKILL a client in mid-run."""
    script, runs = write_script(folder, _SQUARES), folder / "runs"
    runs.touch()
    with subprocess.Popen([sys.executable, script, url, folder], env={**os.environ, **(env or {})}) as client:
        try:
            wait_until(lambda: "4" in runs.read_text().split(), 90)
        finally:
            client.send_signal(signal.SIGKILL)


def kill_client_and_resume(url, folder, *, after_kill, env=None):
    """SIGKILL a client that has a journal, and run it again. Check that its finished tasks do not run twice."""
    env = {**(env or {}), "FARCALL_JOURNAL": str(folder / "run.farcall")}
    script, runs = folder / "script.py", folder / "runs"
    kill_client(url, folder, env=env)
    after_kill()
    (folder / "open").touch()
    assert json.loads(run_python(script, url, folder, env=env).stdout) == [i * i for i in range(8)]
    counts = collections.Counter(map(int, runs.read_text().split()))
    assert [counts[i] for i in range(5)] == [1, 1, 1, 1, 2]
