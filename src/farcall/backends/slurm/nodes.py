"""A site's partitions and nodes, and what a job gets there."""

import contextlib
import functools
import math
import re
from typing import NamedTuple

from ...protocol.resources import NODES
from ..common.pool.commands import parse_time
from ..common.pool.dialect import Refused, Totals
from . import gres
from .programs import run, setting

_AVAILABLE = re.compile(r"(idle|mixed|allocated|completing|planned)[-+~#%!]?")


class NodeKind(NamedTuple):
    """The equal nodes of one partition."""

    partition: str
    is_in_default: bool
    longest_time: float
    totals: Totals
    is_available: bool

    def holds(self, totals: Totals) -> bool:
        return all(self.totals.get(name, 0) >= amount for name, amount in totals.items() if name != NODES)


class NodeTable:
    """What `sinfo` and `scontrol` say. All of it is advice: it is empty where a site hides them."""

    def __init__(self) -> None:
        self.kinds: list[NodeKind] = []
        self._details = functools.cache(_show)

    def read(self) -> None:
        with contextlib.suppress(Refused):
            text = run("sinfo", "--noheader", "--all", "--exact", "--format=%P|%l|%c|%m|%G|%T")
            rows = re.findall(r"^([^|\n]+?)(\*?)\|(.*)\|(\d+)\+?\|(\d+)\+?\|(.*)\|(.*)$", text, re.MULTILINE)
            self.kinds = [
                NodeKind(
                    partition,
                    is_in_default=bool(star),
                    longest_time=parse_time(limit) or math.inf,
                    totals={**gres.amounts(devices), "CPU": int(cpus), "memory": int(mebibytes) << 20},
                    is_available=bool(_AVAILABLE.fullmatch(state)),
                )
                for partition, star, limit, cpus, mebibytes, devices, state in rows
            ]

    def of(self, partitions: str | None) -> list[NodeKind]:
        """Return the nodes of a list of partitions, or else of the default one."""
        if partitions:
            return [kind for kind in self.kinds if kind.partition in partitions.split(",")]
        return [kind for kind in self.kinds if kind.is_in_default]

    def is_exclusive(self, partition: str) -> bool:
        details = self._details("partition", partition)
        return setting("OverSubscribe", details) == "EXCLUSIVE" or setting("Exclusive", details) in ("NODE", "TOPO")

    def qos(self, partition: str) -> str:
        return setting("QoS", self._details("partition", partition)).removesuffix("N/A")

    def default_memory(self, partition: str) -> tuple[float, float]:
        """Return the bytes that a job which asks for no memory gets: so many for each CPU, or else so many in all."""
        for subject in ("partition", partition), ("config",):
            per_cpu, per_node = (setting(f"DefMemPer{unit}", self._details(*subject)) for unit in ("CPU", "Node"))
            if per_cpu.isdecimal() and int(per_cpu):
                return int(per_cpu) << 20, math.inf
            if per_node.isdecimal() and int(per_node):
                return math.inf, int(per_node) << 20
        return math.inf, math.inf


def _show(*subject: str) -> str:
    try:
        return run("scontrol", "show", *subject)
    except Refused:
        return ""
