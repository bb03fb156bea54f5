"""A HyperQueue server and workers, each a process of its own. Only for a loopback-only namespace."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from .processes import run_python, wait_until

# The wheel starts a worker only for a server of the same process, whose address it reads from a link. So a
# worker's process has a server that nobody uses, with the link pointed at the real one.
_PROGRAM = """
import os, signal, sys, threading
from hyperqueue.cluster import LocalCluster, WorkerConfig
folder, ready, *worker = sys.argv[1:]
cluster = LocalCluster(folder)
if worker:
    os.remove(folder + "/hq-current")
    os.symlink(os.path.realpath(worker[0] + "/hq-current"), folder + "/hq-current")
    cluster.start_worker(WorkerConfig(cores=int(worker[1])))
if "--time-limit" in worker:
    # The wheel's workers have no time limit, but SIGINT makes one end in the same way.
    threading.Timer(float(worker[3].removesuffix("s")), os.kill, (os.getpid(), signal.SIGINT)).start()
open(ready, "w").close()
sys.stdin.read()
os._exit(0)
"""
_COUNT = """
import sys, hyperqueue
def count(jobs):
    print(sum(job["total"] - job["finished"] - job["failed"] for job in jobs.values() if not job["completed"]))
    sys.exit()
hyperqueue.Client(sys.argv[1]).connection.wait_for_jobs(list(range(1, 2000)), count)
"""


class Cluster:
    def __init__(self, scratch):
        self._scratch = Path(scratch)
        self._started = []
        self.folder = self._scratch / "server"
        self.url = f"hq://{self.folder}"
        self.server = None
        self.workers = []

    def start_server(self):
        self.server = self._start(self.folder)

    def add_worker(self, cores=1, prefix=(), time_limit=None):
        folder = self._scratch / f"worker{len(self._started)}"
        limit = ["--time-limit", f"{time_limit}s"] if time_limit else []
        self.workers.append(self._start(folder, self.folder, cores, *limit, prefix=prefix))
        return self.workers[-1]

    def kill(self, process):
        """SIGKILL a server, or a worker."""
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            process.stdin.close()

    def queued(self):
        """How many tasks have yet to end, by the server's own count."""
        return int(run_python("-P", "-c", _COUNT, self.folder).stdout)

    def leftovers(self):
        return list(self.folder.glob("farcall-*"))

    def stop(self):
        for process in self._started:
            self.kill(process)

    def _start(self, folder, *worker, prefix=()):
        ready = self._scratch / f"ready{len(self._started)}"
        process = subprocess.Popen(
            [*prefix, sys.executable, "-P", "-c", _PROGRAM, *map(str, (folder, ready, *worker))],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )
        self._started.append(process)
        wait_until(lambda: ready.exists() or process.poll() is not None)
        assert process.returncode is None, "HyperQueue did not start"
        return process


@contextlib.contextmanager
def cluster(workers=2, cores=1):
    """Yield a `Cluster`. Its `url` is for `Executor`."""
    assert os.environ.get("LOOPBACK_ONLY"), "run under scripts/loopback_only.py"
    with tempfile.TemporaryDirectory(prefix="hq-", ignore_cleanup_errors=True) as scratch:
        started = Cluster(scratch)
        try:
            started.start_server()
            for _ in range(workers):
                started.add_worker(cores)
            yield started
        finally:
            started.stop()
