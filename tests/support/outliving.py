"""A study whose script can be killed, and whose tasks show from outside when and how often they start."""

import contextlib
import fcntl
import json
import os
import signal
import subprocess
import sys

import psutil

from .commands import farcall, status_of
from .processes import wait_until, write_script

# A task waits for a lock and not for a file, which would count as an input that has changed.
TASKS = """
    import fcntl, json, os, pathlib, signal, sys, time, uuid, farcall

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.

    def begin(name, gate="gate"):
        own = open(f"locks/{name}", "w")
        try:
            fcntl.flock(own, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            pathlib.Path(f"starts/twice at once.{uuid.uuid4()}").touch()
        pathlib.Path(f"starts/{name}.{uuid.uuid4()}").touch()
        if gate:
            with open(gate) as file:
                fcntl.flock(file, fcntl.LOCK_SH)
        return own

    def solve(n):
        factor = int(pathlib.Path("factor.txt").read_text())
        print("solving", n, flush=True)
        with begin(n):
            pathlib.Path(f"out{n}.txt").write_text(str(n * factor))
        print("solved", n)
        return n * factor

    def executor(backend=sys.argv[1], **options):
        return farcall.Executor(backend, journal="run.farcall", progress=False, **options)
"""
SOLVE_THREE = """
    with executor() as ex:
        print(json.dumps(list(ex.map(solve, range(3)))), file=open("answer.log", "w"))
"""


class Study:
    def __init__(self, folder, backend):
        self.folder, self.backend, self._scripts = folder, backend, []
        for name in "locks", "starts":
            (folder / name).mkdir()
        (folder / "factor.txt").write_text("10")
        self._gate = open(folder / "gate", "w")  # noqa: SIM115
        fcntl.flock(self._gate, fcntl.LOCK_EX)

    def start(self, body=SOLVE_THREE, *, edit=("", ""), backend=None, env=None):
        script = write_script(self.folder, (TASKS + body).replace(*edit))
        with open(self.folder / "output.log", "w") as log:
            process = subprocess.Popen(
                [sys.executable, "-u", script, backend or self.backend],
                cwd=self.folder,
                env={**os.environ, **(env or {})},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._scripts.append(process)
        return process

    def kill(self, script, *, with_helpers=False):
        """With its helpers, it is as when its machine dies."""
        with contextlib.suppress(psutil.NoSuchProcess):
            script.send_signal(signal.SIGSTOP)
            for helper in psutil.Process(script.pid).children(recursive=True) if with_helpers else ():
                with contextlib.suppress(psutil.NoSuchProcess):
                    helper.kill()
        script.kill()
        script.wait()

    def killed_after(self, starts, body=SOLVE_THREE, *, queued=0):
        script = self.start(body)
        wait_until(lambda: len(self.starts()) >= starts or script.poll() is not None, 60)
        assert script.poll() is None, self.output()
        wait_until(lambda: self.status()["running"] >= starts + queued)
        self.kill(script)

    def answer(self, script):
        assert script.wait(120) == 0, self.output()
        return json.loads((self.folder / "answer.log").read_text())

    def open_gate(self):
        fcntl.flock(self._gate, fcntl.LOCK_UN)

    def starts(self):
        return sorted(path.stem for path in (self.folder / "starts").iterdir())

    def output(self):
        return (self.folder / "output.log").read_text()

    def command(self, name, *words, **options):
        return farcall(name, "run.farcall", *words, cwd=self.folder, **options)

    def status(self):
        return status_of("run.farcall", self.folder)

    def wait_for(self, **counts):
        """Wait until so many tasks are with jobs while no script is alive."""
        wait_until(lambda: counts.items() <= self.status()["outliving"].items(), 60)

    def wait_until_adopted(self, count):
        wait_until(lambda: (status := self.status())["state"] == "running" and status["executing"] == count)

    def close(self):
        self._gate.close()
        for script in self._scripts:
            script.kill()
            script.wait()
        if (self.folder / "run.farcall").exists() and self.status()["outliving"]:
            self.command("cancel")


def check_adoption(study, *, between=lambda: None):
    """Two of three tasks run when the script is killed, and still do when it is started again."""
    study.killed_after(2, queued=1)
    study.wait_for(running=2, queued=1, ended=0)
    between()
    script = study.start()
    study.wait_until_adopted(2)
    study.open_gate()
    assert study.answer(script) == [0, 10, 20]
    assert study.starts() == ["0", "1", "2"]
    assert [line for line in sorted(study.output().splitlines()) if "solved" in line] == [
        f"solved {n}" for n in range(3)
    ]
    assert study.status()["outliving"] is None
