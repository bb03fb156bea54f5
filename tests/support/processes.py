"""Fresh interpreters, and waiting with a deadline."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# On PYTHONPATH, it has a process note the names in its payloads that are not pinned.
WATCHER = ROOT / "tests" / "support" / "payload_names"
# An expression for a script. Not ru_maxrss, which a process inherits from its parent.
PEAK_BYTES = 'int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024'


def write_script(folder, source, name="script.py"):
    path = Path(folder) / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source))
    return path


def run_python(*args, cwd=None, env=None, timeout=150, check=True):
    environment = {**os.environ, **(env or {})}
    if env and env.get("PYTHONPATH"):
        environment["PYTHONPATH"] += f"{os.pathsep}{WATCHER}"
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env=environment,
        timeout=timeout,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert not check or done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def run_script(folder, source, *args, **options):
    """Run `source` as `__main__` of a new interpreter whose working folder is `folder`."""
    return run_python(write_script(folder, source), *args, cwd=folder, **options)


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        time.sleep(0.02)
    return value
