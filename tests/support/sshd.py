"""A host called `site`, which sees neither this checkout, nor this Python, nor pytest's folders."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from .processes import ROOT

MARKS = [
    pytest.mark.engine,
    pytest.mark.root,
    pytest.mark.skipif(not shutil.which("sshd", path="/usr/sbin"), reason="needs OpenSSH's server"),
]


@contextlib.contextmanager
def site(tmp_path_factory, *inside):
    """Gives the home there. `inside` names scripts that wrap the server."""
    command = [word for name in (*inside, "with_sshd.py") for word in (sys.executable, ROOT / "scripts" / name)]
    hidden = ":".join(map(str, [sys.prefix, ROOT, tmp_path_factory.getbasetemp()]))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    report = 'printf "%s\\n" "$PATH" "$SITE_HOME" "$SLURM_CONF"; exec cat'
    with (
        subprocess.Popen([*command, "sh", "-c", report], env=os.environ | {"SITE_HIDES": hidden}, **pipes) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        path, home, slurm = (server.stdout.readline().strip() for _ in range(3))
        assert home, "the server did not start"
        patch.setenv("PATH", path)
        patch.setenv("SLURM_CONF", slurm)
        yield Path(home)


def mirror_of(folder, home):
    return home / "farcall-runs" / folder.relative_to("/")


def logins(home):
    return (home.parent / "log").read_text().count("Accepted publickey")


def kill_connection(command):
    import psutil

    (ssh,) = psutil.Process(command.pid).children()
    ssh.kill()
