"""The end of a job or a machine, which sends SIGTERM to every process, the script too."""

import signal
import subprocess
import sys
import time

import psutil
import pytest

from farcall.worker.supervisor.process import GRACE_SECONDS

from support.processes import wait_until, write_script

pytestmark = pytest.mark.slow

# Its handler saves, and then holds the interpreter's lock for good, beside a program that ignores the signal.
JOB = """
    import ctypes, signal, subprocess, time, farcall

    def train():
        def save(*_):
            time.sleep(1)
            print("saving", flush=True)
            open("saved", "w").close()
            ctypes.PyDLL(None).sleep(100)

        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        subprocess.Popen(["sleep", "100"])
        signal.signal(signal.SIGTERM, save)
        open("started", "w").close()
        time.sleep(100)

    farcall.Executor(workers=1).submit(train).result()
"""


@pytest.fixture
def processes(tmp_path):
    """The script, and then all that it has started."""
    command = [sys.executable, write_script(tmp_path, JOB)]
    with psutil.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as script:
        try:
            wait_until((tmp_path / "started").exists)
            yield [script, *script.children(recursive=True)]
        finally:
            if script.poll() is None:
                script.kill()


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("order", [list, reversed], ids=["the script first", "the script last"])
def test_a_tasks_own_handler_has_its_grace_and_no_more(tmp_path, processes, order):
    began = time.monotonic()
    for process in order(processes):
        process.send_signal(signal.SIGTERM)
    wait_until(lambda: all(map(has_ended, processes)), GRACE_SECONDS + 5)
    assert (tmp_path / "saved").exists() and time.monotonic() - began > GRACE_SECONDS - 1


def test_a_task_that_was_not_told_to_end_dies_with_its_script(tmp_path, processes):
    processes[0].terminate()
    wait_until(lambda: all(map(has_ended, processes)), GRACE_SECONDS - 2)
    assert not (tmp_path / "saved").exists()
