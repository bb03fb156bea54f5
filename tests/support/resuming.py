"""Scripts that are run again and again on one journal, and say which of their tasks ran."""

import ast
import collections
import contextlib
import os
import sqlite3
import subprocess
import sys
import textwrap
from typing import NamedTuple

from .processes import write_script

_PRELUDE = """\
import os, sys, time, farcall

def ran(*what):
    with open("ran", "a") as file:
        file.write(" ".join(map(str, what)) + "\\n")

def noise():
    return os.urandom(6).hex()

"""


class Run(NamedTuple):
    # What the script's last line of output stands for.
    value: object
    ran: list[str]
    stderr: str


class Job:
    def __init__(self, folder, prefix=()):
        self.folder, self.journal, self._log = folder, folder / "run.farcall", folder / "ran"
        self._prefix, self._seed = prefix, 0

    def ran(self):
        return sorted(self._log.read_text().splitlines())

    def counts(self):
        return collections.Counter(self.ran())

    def select(self, query):
        with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(self.journal)) as database:
            return database.execute(query).fetchall()

    def run(self, source, *args):
        with self.start(source, *args) as process:
            stdout, stderr = process.communicate(timeout=150)
        assert process.returncode == 0, stderr
        return Run(ast.literal_eval(stdout.splitlines()[-1]), self.ran(), stderr)

    @contextlib.contextmanager
    def start(self, source, *args):
        command = [*self._prefix, sys.executable, self._prepare(source), *map(str, args)]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, cwd=self.folder, env=os.environ | self._env(), text=True, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()

    def prepare(self, source):
        """Write the script, and return the variables with which to start it."""
        self._prepare(source)
        return self._env()

    def _prepare(self, source):
        self._log.write_text("")
        return write_script(self.folder, _PRELUDE + textwrap.dedent(source))

    def _env(self):
        """Each run has another hash seed."""
        self._seed += 1
        (self.folder / ".scratch").mkdir(exist_ok=True)
        return {
            "PYTHONHASHSEED": str(self._seed),
            "PYTHONDONTWRITEBYTECODE": "1",
            "FARCALL_SCRATCH": str(self.folder / ".scratch"),
        }
