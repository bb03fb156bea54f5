"""Reads the list of nodes from a dispy URL."""

import re
from typing import NamedTuple

from ...errors import BackendError

NODE_PORT = 9701

_NODE = re.compile(r"(?:(?P<name>\w[\w.-]*)|\[(?P<ipv6>[0-9a-f:.]+)\])(?::(?P<port>[0-9]{1,5}))?", re.ASCII)


class Address(NamedTuple):
    """Where a node listens. As text it leaves out the usual port, and is then the worker's name."""

    host: str
    port: int

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == NODE_PORT else f"{host}:{self.port}"


def parse(url: str) -> list[Address]:
    # No message quotes the URL: someone may have put the secret in it.
    form = 'Use "dispy://host1,host2", with ":port" after a host whose node is not on port 9701.'
    listed = url.partition("://")[2].removesuffix("/")
    if not listed:
        raise BackendError(f"the dispy URL is malformed: it names no node. {form}")
    if "@" in listed or "?" in listed:
        raise BackendError(
            f"the dispy URL is malformed: it may hold only hosts. {form} "
            "Give the secret as secret= or in FARCALL_DISPY_SECRET."
        )
    addresses = []
    for position, entry in enumerate(listed.split(","), 1):
        match = _NODE.fullmatch(entry.strip().lower())
        port = int(match["port"] or NODE_PORT) if match else 0
        if not match or not 1 < port < 65536:
            raise BackendError(f"the dispy URL is malformed at its node number {position}. {form}")
        addresses.append(Address(match["name"] or match["ipv6"], port))
    return list(dict.fromkeys(addresses))
