"""`ssh://` on three throw-away hosts, as root: a second start, and a large output beside `scp`."""

import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import farcall

# A whole script, to the moment at which each host has run a task.
START = """
import socket, time
began = time.monotonic()
import farcall

def where(_):
    time.sleep(0.05)
    return socket.gethostname()

with farcall.Executor("ssh://ada,bee,cee", workers=1, progress=False) as ex:
    seen = {ex.submit(where, 0).result()}
    first = time.monotonic() - began
    while len(seen) < 3:
        seen.update(future.result() for future in [ex.submit(where, n) for n in range(3)])
    print(first, time.monotonic() - began)
"""


def run(table):
    if os.geteuid() or not shutil.which("sshd", path="/usr/sbin"):
        print("SSH is left out: it needs root and openssh-server", file=sys.stderr)
        return
    from support.hosts import build_once, hosts

    with hosts() as machines, tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        build_once(machines)
        for host in machines.values():
            host.boot([folder])
        starts = [subprocess.check_output([sys.executable, "-c", START]).split() for _ in range(table.runs + 1)]
        first, last = (statistics.median(map(float, column)) for column in zip(*starts[1:], strict=True))
        figures = f"first result after {first:.1f} s, one from each after {last:.1f} s"
        table.row("A second start on three hosts over SSH", "", figures)
        with farcall.Executor("ssh://ada", workers=1, progress=False) as ex:
            rounds = [_bring_home(ex, machines["ada"], table.size(1000)) for _ in range(table.runs + 1)]
        own, by_scp = map(statistics.median, zip(*rounds[1:], strict=True))
        table.show("A 1 GB output comes home over SSH", "`scp`", own, by_scp, rates=False)


def _bring_home(ex, host, megabytes):
    """Return the seconds from the end of a task to its result, and those that `scp` takes for the same file."""

    def write(original):
        with open(original, "wb") as file:
            file.writelines([os.urandom(1_000_000)] * megabytes)
        os.link(original, "output")
        return time.monotonic()  # The hosts have this machine's clock.

    original = str(host.home / "original")
    ended = ex.submit(write, original).result()
    own, began = time.monotonic() - ended, time.monotonic()
    subprocess.run(["scp", "-q", f"ada:{original}", "by_scp"], check=True)
    by_scp = time.monotonic() - began
    subprocess.run(["cmp", "output", "by_scp"], check=True)
    for path in original, "output", "by_scp":
        Path(path).unlink()
    return own, by_scp
