"""A real slurmctld with two nodes (see scripts/with_slurm.py), and stand-ins that count or spoil its commands."""

import contextlib
import os
import shutil
import subprocess

import pytest

from .dask import service

MARKS = [pytest.mark.engine, pytest.mark.root, pytest.mark.skipif(not shutil.which("slurmd"), reason="needs SLURM")]


@contextlib.contextmanager
def cluster(tmp_path_factory, *options):
    """Gives the folder in which runs keep their shared files."""
    home = tmp_path_factory.mktemp("home")
    with service("with_slurm.py", *options) as variables, pytest.MonkeyPatch.context() as patch:
        for name, value in {**variables, "HOME": str(home)}.items():
            patch.setenv(name, value)
        patch.chdir(home)
        yield home / ".cache" / "farcall"


def jobs():
    return subprocess.check_output(["squeue", "--noheader", "--format=%A"], text=True).split()


def limits():
    """The time limits of the jobs that are queued or run."""
    return subprocess.check_output(["squeue", "--noheader", "--array", "--format=%l"], text=True).split()


def own_limit(*_):
    """A task that gives the time limit of its job."""
    command = ["squeue", "--noheader", f"--jobs={os.environ['SLURM_JOB_ID']}", "--format=%l"]
    return subprocess.check_output(command, text=True).split()[0]


def configure(*lines):
    with open(os.environ["SLURM_CONF"], "a") as file:
        print(*lines, sep="\n", file=file)
    subprocess.run(["scontrol", "reconfigure"], check=True)


def intercept(monkeypatch, folder, command, lines=""):
    """Run shell lines before each call of a command. Gives a function that lists the calls' arguments so far."""
    (programs := folder / "programs").mkdir(exist_ok=True)
    (log := programs / f"{command}.log").touch()
    (programs / command).write_text(f'#!/bin/sh\necho "$*" >> {log}\n{lines}\nexec {shutil.which(command)} "$@"\n')
    (programs / command).chmod(0o755)
    monkeypatch.setenv("PATH", f"{programs}:{os.environ['PATH']}")
    return lambda: [line for line in log.read_text().splitlines() if "--test-only" not in line]
