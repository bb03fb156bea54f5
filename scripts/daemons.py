"""What the scripts that run a throw-away scheduler have in common."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path


class Daemons(contextlib.ExitStack):
    """A temporary folder, and daemons that keep their state in it. Leaving the block ends them and removes it."""

    def __init__(self, name):
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix=f"{name}-", dir="/tmp")))
        self.folder.chmod(0o755)
        self._log = self.enter_context(open(self.folder / "log", "wb"))  # noqa: SIM115

    def start(self, *command, ready=lambda: True, stop=signal.SIGTERM):
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log)
        self.enter_context(process)
        self.callback(process.send_signal, stop)
        if not becomes_true(ready, 60):
            sys.exit(f"{command[0]} did not start:\n{(self.folder / 'log').read_text()[-4000:]}")

    def run(self, *command):
        if subprocess.call(command, stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log):
            sys.exit(f"{command} failed:\n{(self.folder / 'log').read_text()[-4000:]}")


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=30).stdout


def becomes_true(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def end_strays(*variables):
    """Kill the processes of jobs, known by these variables. Without cgroups a scheduler loses track of orphans."""
    marks = {variable.encode() for variable in variables}
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if marks <= set(path.read_bytes().split(b"\0")):
                os.kill(int(path.parent.name), signal.SIGKILL)


def run_as_root(main, usage):
    if len(sys.argv) < 2 or os.geteuid() or not os.environ.get("LOOPBACK_ONLY"):
        sys.exit(usage)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    sys.exit(main(sys.argv[1:]))
