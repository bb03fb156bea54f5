"""A real sge_qmaster with one node (see scripts/with_gridengine.py)."""

import contextlib
import os
import re
import subprocess

import pytest

from .dask import service

PROGRAMS = "/usr/lib/gridengine"
_ABSENT = not os.path.exists(f"{PROGRAMS}/sge_qmaster")
MARKS = [pytest.mark.engine, pytest.mark.root, pytest.mark.skipif(_ABSENT, reason="needs Grid Engine")]


@contextlib.contextmanager
def cluster(tmp_path_factory):
    """Gives the folder in which runs keep their shared files."""
    home = tmp_path_factory.mktemp("home")
    with service("with_gridengine.py") as variables, pytest.MonkeyPatch.context() as patch:
        for name, value in {**variables, "HOME": str(home), "PATH": f"{os.environ['PATH']}:{PROGRAMS}"}.items():
            patch.setenv(name, value)
        patch.chdir(home)
        yield home / ".cache" / "farcall"


def ask(*command):
    return subprocess.check_output(command, text=True)


def jobs():
    return [line.split()[0] for line in ask("qstat").splitlines()[2:]]


def own_requests(*_):
    """A task that gives what its job asked for, by Grid Engine's account, and its number of slots."""
    listed = re.search(r"hard resource_list: *(\S+)", ask("qstat", "-j", os.environ["JOB_ID"]))[1]
    return {**dict(item.split("=") for item in listed.split(",")), "slots": os.environ["NSLOTS"]}


@contextlib.contextmanager
def resources_changed(folder, *lines):
    """Define resources anew, each by a line of `qconf -sc`, for a while."""

    def load(text):
        (folder / "resources").write_text(text)
        ask("qconf", "-Mc", folder / "resources")

    before = ask("qconf", "-sc")
    names = {line.split()[0] for line in lines}
    load("\n".join([*(line for line in before.splitlines() if line.split()[0] not in names), *lines, ""]))
    try:
        yield
    finally:
        load(before)
