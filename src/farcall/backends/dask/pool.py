"""The Dask cluster that farcall starts when it is given none. It lives in a process of its own, for one executor."""

import importlib.util
import json
import os
import pickle
import select
import subprocess
import sys
import tempfile

from ...errors import BackendError
from ...system.machine import memory_bytes, pool_size
from ..base import Settings
from .targets import Target

_STARTING_SECONDS = 120
# In a process of its own, and not through multiprocessing, which would run the user's script again.
# One worker is enough, because tasks run in its children; and so it can offer the machine's totals.
# Dask always starts web servers, which ask for no key. They get no pages, and are stopped at once.
_MAIN = """\
import json, logging, os, pickle, sys, threading
config = json.loads(sys.argv[1])
sys.path[:] = config["path"]
answer = open(os.dup(1), "wb")
os.dup2(2, 1)
is_up = threading.Event()
def end_if_orphaned():  # It would make its folder again after the client's had been removed.
    os.read(0, 1)
    if not is_up.is_set():
        os._exit(1)
threading.Thread(target=end_if_orphaned, daemon=True).start()
import dask, distributed
dask.config.set({
    "temporary-directory": config["folder"], "distributed.worker.profile.enabled": False,
    "distributed.scheduler.http.routes": [], "distributed.worker.http.routes": [],
})
security = distributed.Security.temporary()
with distributed.LocalCluster(
    n_workers=1, processes=False, threads_per_worker=config["slots"], resources=config["resources"],
    memory_limit=config["memory"], protocol="tls://", security=security, host="127.0.0.1", dashboard_address=None,
    scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}, silence_logs=logging.CRITICAL,
) as cluster:
    for server in cluster.scheduler, *cluster.workers.values():
        cluster.loop.add_callback(server.http_server.stop)
    is_up.set()
    pickle.dump((cluster.scheduler_address, security), answer)
    answer.close()
    sys.stdin.read()
os._exit(0)
"""


class Pool:
    """A Dask cluster on this machine. It speaks TLS, and only to holders of a key that it makes when it starts."""

    def __init__(self, settings: Settings) -> None:
        if os.name != "posix":
            raise BackendError('on Windows, farcall starts no Dask cluster. Use "local", or "dask://HOST:PORT"')
        if not importlib.util.find_spec("cryptography"):
            raise BackendError(
                "farcall closes the Dask cluster that it starts to other users with a key, and needs a package "
                "to make one, which its dask extra has: pip install cryptography"
            )
        self._slots, self._totals = pool_size(settings.workers, settings.resources)
        self._folder = settings.folder
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        self.stop()
        config = {
            "path": [entry or os.getcwd() for entry in sys.path if isinstance(entry, str)],
            "folder": tempfile.mkdtemp(prefix="dask-", dir=self._folder),
            "slots": self._slots,
            "resources": self._totals,
            "memory": memory_bytes(),
        }
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _MAIN, json.dumps(config)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "FARCALL_SCRATCH": str(config["folder"])},
            start_new_session=True,  # Ctrl-C is for the client.
        )

    def target(self) -> Target:
        """Wait until the cluster that `start` began is up, and return its address and key."""
        assert self._process and self._process.stdout
        poll = select.poll()
        poll.register(self._process.stdout, select.POLLIN)
        answer = self._process.stdout.read() if poll.poll(_STARTING_SECONDS * 1000) else b""
        if not answer:
            raise BackendError("the local Dask cluster did not start; its error, if any, is on stderr")
        address, security = pickle.loads(answer)
        return Target(address, security)

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with process:
                process.kill()
