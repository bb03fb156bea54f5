"""with_gateway.py COMMAND...: run a command beside a throw-away Dask Gateway, which `GatewayCluster()` finds.

The gateway has no password and does not separate users, so it runs only under loopback_only.py.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

CONFIG = """\
c.DaskGateway.address = "127.0.0.1:{api}"
c.Proxy.address = "127.0.0.1:{proxy}"
c.DaskGateway.backend_class = "dask_gateway_server.backends.local.UnsafeLocalBackend"
c.DaskGateway.authenticator_class = "dask_gateway_server.auth.SimpleAuthenticator"
c.UnsafeLocalBackend.clusters_directory = {folder!r}
c.UnsafeLocalBackend.cluster_heartbeat_period = 2
c.UnsafeLocalBackend.worker_status_period = 1
# The gateway's defaults name commands that Dask no longer installs.
c.ClusterConfig.scheduler_cmd = [{python!r}, "-m", "distributed.cli.dask_scheduler"]
c.ClusterConfig.worker_cmd = [{python!r}, "-m", "distributed.cli.dask_worker"]
c.ClusterConfig.worker_cores = 1
c.ClusterConfig.worker_memory = "2G"
"""


def free_ports(count):
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


def answers(address):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        direct.open(f"{address}/api/health", timeout=2).close()
    except OSError:
        return False
    return True


def main(command):
    api, proxy = free_ports(2)
    address = f"http://127.0.0.1:{proxy}"
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="gateway-", ignore_cleanup_errors=True))
        config, log = Path(folder, "config.py"), Path(folder, "log")
        config.write_text(CONFIG.format(api=api, proxy=proxy, folder=folder, python=sys.executable))
        output = stack.enter_context(log.open("wb"))
        server = subprocess.Popen(
            [sys.executable, "-m", "dask_gateway_server", "-f", config],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=folder,
        )
        stack.enter_context(server)
        stack.callback(server.terminate)
        deadline = time.monotonic() + 60
        while not answers(address):
            if server.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"the gateway did not start:\n{log.read_text()[-4000:]}")
            time.sleep(0.1)
        return subprocess.call(command, env={**os.environ, "DASK_GATEWAY__ADDRESS": address})


if __name__ == "__main__":
    if len(sys.argv) < 2 or not os.environ.get("LOOPBACK_ONLY"):
        sys.exit(__doc__)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    sys.exit(main(sys.argv[1:]))
