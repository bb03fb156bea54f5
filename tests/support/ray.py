"""A Ray cluster whose nodes are process trees of their own. Start it only in a loopback-only namespace."""

import contextlib
import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from .processes import wait_until

# A dead node is noticed within eight seconds.
_QUICK_TIMEOUTS = {
    "health_check_initial_delay_ms": 5000,
    "health_check_period_ms": 500,
    "health_check_timeout_ms": 2000,
    "health_check_failure_threshold": 3,
}
# Otherwise gRPC often kills the process that the head forks for a client.
_RELIABLE_FORKS = {"GRPC_ENABLE_FORK_SUPPORT": "0"}
_PR_SET_PDEATHSIG = 1


class Node:
    def __init__(self, process, scratch):
        self._process = process
        # Where the runs keep their files on this node.
        self.scratch = scratch

    def pids(self):
        parents = {}
        for path in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError, IndexError):
                parents[int(path.parent.name)] = int(path.read_bytes().rpartition(b")")[2].split()[1])
        found = [self._process.pid]
        for ancestor in found:
            found += [pid for pid, parent in parents.items() if parent == ancestor]
        return found

    def kill(self):
        """SIGKILL every process of the node."""
        if self._process.returncode is None:
            for pid in self.pids():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self._process.wait()


class Cluster:
    def __init__(self, scratch, python):
        self._scratch, self._python = Path(scratch), python
        self.nodes = []
        # For `ray.init` or RAY_ADDRESS, and for Ray Client.
        self.address = self.url = None

    def start_head(self, cpus, *, resources=None, gpus=0, host=None, quick_timeouts=False, more=(), env=None, port=0):
        ip = host.address if host else "127.0.0.2"
        free_port, client_port = _free_ports(2)
        port = port or free_port
        self.address, self.url = f"{ip}:{port}", f"ray://{ip}:{client_port}"
        options = [
            "--head",
            f"--port={port}",
            f"--ray-client-server-port={client_port}",
            f"--temp-dir={self._scratch}/ray",
            "--include-dashboard=false",
            "--disable-usage-stats",
            f"--system-config={json.dumps(_QUICK_TIMEOUTS if quick_timeouts else {})}",
            *more,
        ]
        node = self._start(options, ip, cpus, gpus, resources, host, env)
        wait_until(lambda: _listens(ip, client_port), 90)
        return node

    def add_node(self, cpus, *, resources=None, gpus=0, host=None, env=None):
        ip = host.address if host else f"127.0.0.{len(self.nodes) + 2}"
        return self._start([f"--address={self.address}"], ip, cpus, gpus, resources, host, env)

    def leftovers(self):
        return [path for node in self.nodes for path in node.scratch.iterdir()]

    def _start(self, options, ip, cpus, gpus, resources, host, env):
        scratch = self._scratch / f"node{len(self.nodes)}"
        scratch.mkdir()
        log = scratch.with_suffix(".log")
        options += [
            "--block",
            f"--node-ip-address={ip}",
            f"--num-cpus={cpus}",
            f"--num-gpus={gpus}",
            f"--resources={json.dumps(resources or {})}",
            f"--object-store-memory={500 << 20}",
            "--min-worker-port=0",
            "--max-worker-port=0",
            "--dashboard-agent-listen-port=0",
        ]
        with log.open("wb") as output:
            process = subprocess.Popen(
                [
                    *(host.prefix if host else ()),
                    self._python,
                    "-u",
                    "-m",
                    "ray.scripts.scripts",
                    "start",
                    *options,
                ],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=scratch,
                env={**os.environ, "FARCALL_SCRATCH": str(scratch), "PYTHONPATH": "", **_RELIABLE_FORKS} | (env or {}),
                start_new_session=True,
                preexec_fn=lambda: ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
            )
        self.nodes.append(Node(process, scratch))
        try:
            wait_until(lambda: "Ray runtime started" in log.read_text() or process.poll() is not None, 120)
            assert process.returncode is None
        except AssertionError as error:
            for path in log, *self._scratch.glob("ray/session_latest/logs/raylet*"):
                error.add_note(f"{path}:\n" + path.read_text().partition("StackTrace")[0][-2000:])
            raise
        return self.nodes[-1]


@contextlib.contextmanager
def cluster(cpus=2, *, python=sys.executable, **head):
    """Yield a `Cluster` with a head node of `cpus`. Its `url` is for `Executor`."""
    assert os.environ.get("LOOPBACK_ONLY"), "run under scripts/loopback_only.py"
    # Newer versions start no cluster without a token, and older ones lack the command.
    subprocess.run([python, "-m", "ray.scripts.scripts", "get-auth-token", "--generate"], capture_output=True)
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as scratch:
        started = Cluster(scratch, str(python))
        try:
            started.start_head(cpus, **head)
            yield started
        finally:
            for node in started.nodes:
                node.kill()


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("", 0))).getsockname()[1] for _ in range(count)]


def _listens(ip, port):
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((ip, port)) == 0
