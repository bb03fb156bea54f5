"""Dask clusters whose parts are processes of their own. Start them only in a loopback-only namespace."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from .processes import ROOT, wait_until

# Dask allows no shorter TCP time-out.
TCP_TIMEOUT = 11
QUICK_TIMEOUTS = {
    "DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP": f"{TCP_TIMEOUT}s",
    "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "3s",
}


class Cluster:
    def __init__(self, folder, python, host, env):
        self._folder, self._python, self._host, self._env = Path(folder), str(python), host, env
        ip = self._ip = host.address if host else "127.0.0.1"
        self._port = _free_port()
        self.address, self.url = f"tcp://{ip}:{self._port}", f"dask://{ip}:{self._port}"
        self.scheduler = None
        self.workers = []
        self._started = []

    def start_scheduler(self):
        options = [f"--host={self._ip}", f"--port={self._port}"]
        self.scheduler = self._start("scheduler", options, self._ip, self._host)
        wait_until(lambda: _listens(self._ip, self._port), 60)

    def add_worker(self, threads=1, *, resources="", memory="4GB", host=None, env=None, options=("--no-nanny",)):
        """Returns at once. The process's `scratch` is where runs keep their files."""
        host = host or self._host
        ip = host.address if host else self._ip
        options = [self.address, f"--host={ip}", f"--nthreads={threads}", f"--memory-limit={memory}", *options]
        options += [f"--resources={resources}"] if resources else []
        self.workers.append(self._start("worker", options, ip, host, env))
        return self.workers[-1]

    def wait_for_workers(self):
        for worker in self.workers:
            wait_until(lambda w=worker: w.poll() is not None or "Registered to" in w.log.read_text(), 90)

    def client(self):
        from distributed import Client

        return Client(self.address, set_as_default=False)

    def leftovers(self):
        return [path for worker in self.workers for path in worker.scratch.iterdir()]

    def address_of(self, worker):
        return re.search(r"Start worker at: +(\S+)", worker.log.read_text())[1]

    def kill(self, process):
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def stop(self):
        for process in self._started:
            self.kill(process)

    def _start(self, role, options, ip, host, env=None):
        home = self._folder / f"{role}{len(self._started)}"
        (home / "scratch").mkdir(parents=True)
        command = [self._python, "-m", f"distributed.cli.dask_{role}", *options]
        own = {"FARCALL_SCRATCH": str(home / "scratch"), "TMPDIR": str(self._folder), "PYTHONPATH": ""}
        with (home / "log").open("wb") as log:
            process = subprocess.Popen(
                [*(host.prefix if host else ()), *command, "--no-dashboard", f"--dashboard-address={ip}:0"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=home,
                env={**os.environ, **own, **self._env, **(env or {})},
                start_new_session=True,
            )
        process.scratch, process.log = home / "scratch", home / "log"
        self._started.append(process)
        return process


@contextlib.contextmanager
def cluster(workers=2, *, without_farcall=False, host=None, env=None, **worker):
    """Yield a `Cluster` with a scheduler and `workers` of one thread. Its `url` is for `Executor`."""
    assert os.environ.get("LOOPBACK_ONLY"), "run under scripts/loopback_only.py"
    with tempfile.TemporaryDirectory(prefix="dask-", ignore_cleanup_errors=True) as folder:
        python = python_without_farcall(Path(folder) / "env") if without_farcall else sys.executable
        started = Cluster(folder, python, host, env or {})
        try:
            for _ in range(workers):
                started.add_worker(**worker)
            started.start_scheduler()
            started.wait_for_workers()
            yield started
        finally:
            started.stop()


def local_cluster(**options):
    """A `LocalCluster` in this process, which starts at once."""
    from distributed import LocalCluster

    assert os.environ.get("LOOPBACK_ONLY"), "run under scripts/loopback_only.py"
    quiet = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    return LocalCluster(processes=False, protocol="tcp://", host="127.0.0.1", **quiet, **options)


def python_without_farcall(folder):
    """A new environment with every package of this one but farcall."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "farcall" not in entry.name:
            (packages / entry.name).symlink_to(entry)
    python = folder / "bin" / "python"
    attempt = subprocess.run([python, "-I", "-c", "import farcall"], capture_output=True, text=True)
    assert "No module named 'farcall'" in attempt.stderr
    return python


def remains(client):
    """What the scheduler and the workers hold of any farcall run."""

    def on_scheduler(dask_scheduler):
        s = dask_scheduler
        names = [*s.tasks, *s.plugins, *s.worker_plugins, *s.handlers, *s.resources, *s.clients]
        names += [name for worker in s.workers.values() for name in worker.resources]
        return [repr(name) for name in [*names, s.handlers["adaptive_target"]] if "farcall" in repr(name)]

    def on_worker(dask_worker):
        names = [*dask_worker.state.tasks, *dask_worker.plugins, *dask_worker.state.available_resources]
        return [repr(name) for name in names if "farcall" in repr(name)]

    found = client.run(on_worker).values()
    return [*client.run_on_scheduler(on_scheduler), *(name for names in found for name in names)]


@contextlib.contextmanager
def service(script, *options):
    """Run scripts/<script>, which ends when its command does, and yield the variables that it sets."""
    command = [sys.executable, ROOT / "scripts" / script, *options, "sh", "-c", "env -0; echo; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        output = b""
        while not output.endswith(b"\0\n"):
            output += (line := process.stdout.readline())
            assert line, f"{script} did not start"
        variables = dict(entry.split("=", 1) for entry in output.decode().split("\0")[:-1])
        yield {name: value for name, value in variables.items() if name.startswith(("SLURM_", "DASK_", "SGE_"))}


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _listens(ip, port):
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((ip, port)) == 0
