"""Stock dispy nodes. Start them only under scripts/loopback_only.py: they broadcast."""

import contextlib
import importlib.util
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from .processes import wait_until

SECRET = "open sesame"


def package_folder(name):
    found = importlib.util.find_spec(name)
    return Path(found.origin).parent if found else None


class Node:
    """One dispynode. `prefix` is put before its command, and `port` is where it listens."""

    def __init__(self, folder, host, *options, cpus=1, secret=SECRET, port=9701, python=None, prefix=()):
        self.host, self.port = host, port
        self.folder = Path(folder) / f"{host}-{port}"
        self.folder.mkdir(parents=True)
        self.log = self.folder.with_name(self.folder.name + ".log")
        self.process = None
        self._command = [
            *prefix,
            python or sys.executable,
            "-P",
            package_folder("dispy") / "dispynode.py",
            *("--daemon", "--clean", "--host", host, "--cpus", cpus, "--secret", secret),
            *("--dispy_port", port - 1, "--dest_path_prefix", self.folder, *options),
        ]

    @property
    def url(self):
        return f"dispy://{self.host}:{self.port}"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self, wait=True):
        assert os.environ.get("LOOPBACK_ONLY"), "run under scripts/loopback_only.py"
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                list(map(str, self._command)),
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        if wait:
            self.wait_until_up()

    def wait_until_up(self):
        def listens():
            assert self.process.poll() is None, self.log.read_text()
            with contextlib.suppress(OSError), socket.create_connection((self.host, self.port), 1):
                return True

        wait_until(listens, 60)

    def kill(self, with_jobs=True):
        """SIGKILL the node, and wait until farcall's processes on it have noticed."""
        if self.process:
            with contextlib.suppress(ProcessLookupError):
                (os.killpg if with_jobs else os.kill)(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.process = None
            wait_until(lambda: not self.processes())

    def processes(self):
        """Process id -> "job", "keeper" or "child", for all that works in the folder of a run."""
        found = {}
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if self.process and int(entry.name) == self.process.pid:
                    continue
                if os.readlink(entry / "cwd").startswith(f"{self.folder}/dispy/node/"):
                    command = (entry / "cmdline").read_text()
                    kind = "job" if "dispynode" in command else "keeper" if "dispy.keeper" in command else "child"
                    found[int(entry.name)] = kind
        return found

    def pids(self, kind):
        return [pid for pid, found in self.processes().items() if found == kind]

    def files(self):
        """All but what dispy keeps for itself: its settings, and an empty folder for each client address."""
        top = self.folder / "dispy" / "node"
        found = [Path(parent, name) for parent, folders, files in os.walk(top) for name in folders + files]
        return [path for path in found if path.parent != top or (path.is_file() and path.name != "config.pkl")]

    def contents(self):
        """Path -> bytes. dispy removes its file on a job some time after the result has arrived."""
        found = {}
        for path in filter(Path.is_file, self.files()):
            with contextlib.suppress(FileNotFoundError):
                found[path] = path.read_bytes()
        return found

    def is_clean(self):
        return not self.processes() and not self.files()


class Nodes(list):
    @property
    def url(self):
        return "dispy://" + ",".join(node.url.removeprefix("dispy://") for node in self)


@contextlib.contextmanager
def dispy_nodes(count=2, *options, port=9701, **settings):
    """Nodes of one CPU each on 127.0.0.2 and up. Connect with `Executor(nodes.url, secret=SECRET)`."""
    with tempfile.TemporaryDirectory(prefix="dispy-") as folder, contextlib.ExitStack() as stack:
        nodes = Nodes(
            Node(os.path.realpath(folder), f"127.0.0.{number + 2}", *options, port=port, **settings)
            for number in range(count)
        )
        for node in nodes:
            stack.callback(node.kill)
            node.start(wait=False)
        for node in nodes:
            node.wait_until_up()
        yield nodes


def bare_python(folder, python=sys.executable):
    """An interpreter with dispy but neither farcall nor cloudpickle, and the folder of its packages."""
    subprocess.run([python, "-m", "venv", "--without-pip", folder], check=True)
    (packages,) = Path(folder).glob("lib/*/site-packages")
    for name in ("dispy", "pycos", "psutil"):
        if source := package_folder(name):
            (packages / name).symlink_to(source)
    return Path(folder) / "bin" / "python", packages
