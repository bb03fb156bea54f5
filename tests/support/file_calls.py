"""Counts, with strace, every system call that a SLURM run makes on its shared folder or on a file in it."""

import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

# The first seconds of a task, and the first idle ones, are left out.
SETTLING = 6

SCRIPT = """
    import json, os, sys, time, farcall

    def work(seconds, saves):
        began = time.time()
        while time.time() < began + seconds:
            print("still at it", flush=True)
            if saves:
                farcall.checkpoint(time.time())
            time.sleep(0.2)
        return os.environ["SLURM_JOB_ID"], began, time.time()

    seconds, options = float(sys.argv[1]), json.loads(sys.argv[2])
    with farcall.Executor("slurm", progress=False, **options) as ex:
        # The shapes differ, so each task has a job of its own.
        tasks = {"busy": (seconds, False), "idle": (0, False), **({"saving": (seconds, True)} if sys.argv[3] else {})}
        shapes = {name: ex.options(resources={"CPU": 1 << n}) for n, name in enumerate(tasks)}
        futures = {name: shapes[name].submit(work, *tasks[name]) for name in tasks}
        with open("spans.json", "w") as file:
            json.dump({name: future.result() for name, future in futures.items()}, file)
"""


class Rate(NamedTuple):
    calls: int
    seconds: float

    @property
    def per_second(self):
        return self.calls / self.seconds


def measure(folder, seconds, idle_seconds, saving=False):
    """Gives the rates of a job whose task prints, an idle job, the client and, with `saving`, a job that saves."""
    folder = Path(folder)
    shared, wrapper = folder / "shared", folder / "traced-python"
    strace = "strace --seccomp-bpf -f -y -ttt -qq -s 0 -e trace=%file,%desc -e signal=none"
    trace = f'{folder}/trace."${{SLURM_JOB_ID:-client}}"'
    wrapper.write_text(f'#!/bin/sh\nexec {strace} -o {trace} {sys.executable} "$@"\n')
    wrapper.chmod(0o755)
    (folder / "script.py").write_text(textwrap.dedent(SCRIPT))
    options = json.dumps({"shared_folder": str(shared), "python": str(wrapper)})
    command = [wrapper, "script.py", str(seconds), options, "saving" if saving else ""]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL, env=os.environ | {"SLURM_JOB_ID": ""})
    spans = json.loads((folder / "spans.json").read_text())
    spans["client"] = "client", max(began for _, began, _ in spans.values()), spans["busy"][2]
    job, _, ended = spans["idle"]
    spans["idle"] = job, ended, min(ended + idle_seconds, spans["busy"][2])
    return {name: _rate(folder / f"trace.{job}", shared, a + SETTLING, b) for name, (job, a, b) in spans.items()}


def _rate(trace, shared, start, end):
    lines = [line for line in trace.read_text(errors="replace").splitlines() if str(shared) in line]
    # A call that another thread interrupts takes two lines, and a process that is started may only mention the folder.
    times = [float(line.split()[1]) for line in lines if not re.search(r"<\.\.\. \w+ resumed>| execve\(", line)]
    return Rate(sum(start <= at < end for at in times), end - start)
