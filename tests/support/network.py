"""Hosts in network namespaces of the test's own, joined by a bridge, and cut off with nftables. Needs root.

The bridge lives in the caller's loopback-only namespace, so nothing has a route to anywhere else.
"""

import contextlib
import os
import signal
import subprocess

from .processes import wait_until

_SUBNET = "10.77.0"
_BRIDGE = "testbridge"
# Dropping on the way out tells the sender at once; a real partition is silent. So the far ends drop instead.
_CUT = """
table inet {table} {{
    chain in {{ type filter hook input priority 0; iifname "{device}" {match} drop; }}
}}
"""


class Host:
    def __init__(self, hosts, address, device, prefix):
        self.address = address
        # Put before a command to run it on this host.
        self.prefix = prefix
        self._hosts, self._device = hosts, device
        self._table = "cut_" + address.replace(".", "_")
        self._cut_at = []
        self._started = []

    def run(self, *command, **options):
        return subprocess.run([*self.prefix, *map(str, command)], check=True, timeout=60, **options)

    def start(self, *command, **options):
        """Like `Popen`, in a process group of its own that ends with the network."""
        process = subprocess.Popen([*self.prefix, *map(str, command)], start_new_session=True, **options)
        self._started.append(process)
        return process

    def kill(self):
        """SIGKILL all that was started here, as if the power failed."""
        while self._started:
            process = self._started.pop()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def partition(self):
        """Silently lose every packet between this host and the others."""
        for host in self._hosts:
            match = "" if host is self else f"ip saddr {self.address}"
            rules = _CUT.format(table=self._table, device=host._device, match=match)
            host.run("nft", "-f", "-", input=rules, text=True)
            self._cut_at.append(host)

    def heal(self):
        while self._cut_at:
            self._cut_at.pop().run("nft", "delete", "table", "inet", self._table)


@contextlib.contextmanager
def hosts(count):
    """Yield `[here, *others]`: the calling process's own host, then `count` new ones."""
    assert os.environ.get("LOOPBACK_ONLY"), "run under scripts/loopback_only.py"
    made = []
    here = Host(made, f"{_SUBNET}.1", _BRIDGE, [])
    made.append(here)
    with contextlib.ExitStack() as stack:
        _ip(here, f"link add {_BRIDGE} type bridge")
        stack.callback(_ip, here, f"link delete {_BRIDGE}")
        # A bridge without an address of its own takes one of its ports', and changes it as they come.
        _ip(
            here,
            f"link set {_BRIDGE} address 02:00:00:77:00:01 up",
            f"addr add {here.address}/24 dev {_BRIDGE}",
        )
        for number in range(2, count + 2):
            holder = stack.enter_context(subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE))
            namespace = f"/proc/{holder.pid}/ns/net"
            wait_until(lambda path=namespace: os.readlink(path) != os.readlink("/proc/self/ns/net"))
            host = Host(made, f"{_SUBNET}.{number}", "eth0", ["nsenter", f"--net={namespace}"])
            port = f"testport{number}"
            _ip(here, f"link add {port} type veth peer name eth0 netns {holder.pid}")
            stack.callback(_ip, here, f"link delete {port}")
            _ip(here, f"link set {port} master {_BRIDGE} up")
            _ip(host, "link set lo up", f"addr add {host.address}/24 dev eth0", "link set eth0 up")
            made.append(host)
        for host in made:
            stack.callback(host.heal)
            stack.callback(host.kill)
        yield list(made)


def _ip(host, *commands):
    host.run("ip", "-batch", "-", input="\n".join(commands) + "\n", text=True)
