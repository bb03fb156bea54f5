"""Three hosts behind real `sshd`s, each with an empty home, the system's Python, no pip and no packages.

None sees this checkout, this Python or another's home. `ssh` also knows `nowhere`, on whose port nothing listens.
"""

import contextlib
import glob
import os
import shlex
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import psutil

from .processes import ROOT, wait_until

NAMES = "ada", "bee", "cee"

_PACKAGES = "/usr/lib/python3*/*-packages", "/usr/local/lib/python3*/*-packages"
_SERVER = """\
ListenAddress 127.0.0.1:{port}
HostKey {folder}/key
AuthorizedKeysFile {folder}/key.pub
PidFile none
StrictModes no
UsePAM no
PasswordAuthentication no
Subsystem sftp internal-sftp
SetEnv HOME={home} PIP_CONFIG_FILE=/dev/null PIP_NO_INDEX=1 UV_NO_CONFIG=1 UV_OFFLINE=1 {variables}
"""
_CLIENT = """\
Host *
    HostName 127.0.0.1
    HostKeyAlias any
    IdentityFile {folder}/key
    IdentitiesOnly yes
    IdentityAgent none
    BatchMode yes
    StrictHostKeyChecking yes
    UserKnownHostsFile {folder}/known_hosts
"""


class Host:
    def __init__(self, name, folder):
        self.name, self.home, self.port, self._folder = name, folder / name, _free_port(), folder
        self._process = None
        self.home.mkdir()

    def boot(self, hidden=(), own_pids=True, cpus=None, variables=""):
        """Start it, without a view of `hidden`. With `own_pids`, nothing of it outlives `kill`."""
        self.kill()
        others = [self._folder / name for name in NAMES if name != self.name]
        hidden = [*hidden, *(folder for pattern in _PACKAGES for folder in glob.glob(pattern))]
        steps = [f"mount -t tmpfs none {shlex.quote(str(path))}" for path in (sys.prefix, ROOT, *others, *hidden)]
        files = self._folder / self.name
        server = _SERVER.format(port=self.port, folder=self._folder, home=self.home, variables=variables)
        Path(f"{files}.conf").write_text(server)
        limit = f"taskset -c {','.join(map(str, sorted(os.sched_getaffinity(0))[:cpus]))}"
        steps += [
            f"echo {self.name} > /proc/sys/kernel/hostname",
            f"exec {limit} /usr/sbin/sshd -D -E {files}.log -f {files}.conf",
        ]
        pids = ["--pid", "--kill-child", "--mount-proc"] if own_pids else []
        self._process = subprocess.Popen(["unshare", "--mount", "--uts", *pids, "sh", "-ec", "\n".join(steps)], cwd="/")
        wait_until(self._listens)

    def kill(self):
        """Cut its power."""
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None
            wait_until(lambda: not self._listens())

    def processes(self):
        """Return all that runs there but `sshd`."""
        found = []
        for process in psutil.Process(self._process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if not process.name().startswith("sshd") and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def logins(self):
        return (self._folder / f"{self.name}.log").read_text().count("Accepted publickey")

    def stored(self):
        """Return the folders that executors have there."""
        return list(self.home.glob(".cache/farcall/executors/*"))

    def _listens(self):
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", self.port))


@contextlib.contextmanager
def hosts():
    """Give the hosts by name. They are not booted yet."""
    os.makedirs("/run/sshd", exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="hosts-", dir="/tmp") as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key"], check=True)
        (folder / "known_hosts").write_text(f"any {(folder / 'key.pub').read_text()}")
        found = {name: Host(name, folder) for name in NAMES}
        ports = {"nowhere": _free_port(), **{name: host.port for name, host in found.items()}}
        entries = [f"Host {name}\n    Port {port}\n" for name, port in ports.items()]
        (folder / "config").write_text("".join([*entries, _CLIENT.format(folder=folder)]))
        (folder / "bin").mkdir()
        for program in "ssh", "scp":
            (folder / "bin" / program).write_text(f'#!/bin/sh\nexec /usr/bin/{program} -F {folder}/config "$@"\n')
            (folder / "bin" / program).chmod(0o755)
        stack.enter_context(mock.patch.dict(os.environ, PATH=f"{folder}/bin:{os.environ['PATH']}"))
        for host in found.values():
            stack.callback(host.kill)
        yield found


def build_once(machines, hidden=()):
    """Have the first host build its environment, and give the others that, since a build takes a while."""
    first, *others = machines.values()
    with tempfile.TemporaryDirectory() as project:
        first.boot([project, *hidden])
        script = f"import farcall, h5py; farcall.Executor('ssh://{first.name}').submit(h5py.is_hdf5, '').result()"
        subprocess.run([sys.executable, "-c", script], cwd=project, check=True, capture_output=True)
    first.kill()
    for host in others:
        subprocess.run(["cp", "-al", first.home / ".cache", host.home], check=True)


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
