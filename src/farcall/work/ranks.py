"""This module works out what a task with `ranks=` or `nodes=` asks of the engine."""

import math

from ..protocol.resources import NODES
from .options import TaskOptions

_SLACK = 1e-9


def with_totals(stated: TaskOptions, *, spans_nodes: bool) -> TaskOptions:
    """Return the options with the request of one node's ranks together, in place of that of each rank.

    An engine that has no jobs of several nodes can still give a task one node: any of its workers is on one.
    """
    if stated.nodes == 1 and not spans_nodes:
        stated = stated._replace(nodes=0)
    ranks, nodes = stated.ranks, stated.nodes
    if 0 < ranks < nodes:
        raise ValueError(f"ranks={ranks} cannot fill nodes={nodes}. It counts the ranks of all nodes together.")
    each, on_a_node = dict(stated.resources), math.ceil(max(1, ranks) / max(1, nodes))
    if nodes:  # SLURM gives whole CPUs to each rank.
        each["CPU"] = max(1, math.ceil(each["CPU"]))
    totals = {name: amount * on_a_node for name, amount in each.items()}
    if 0 < each.get("GPU", 0) < 1 and (nodes or totals["GPU"] > 1):  # No rank's share can lie on two devices.
        totals["GPU"] = math.ceil(on_a_node / int(1 / each["GPU"] + _SLACK))
    if nodes:
        totals[NODES] = nodes
    request = tuple(sorted(totals.items()))
    if not ranks:  # The program that it starts has a process for each CPU, and each inherits the count of threads.
        return stated._replace(resources=request, threads=1)
    return stated._replace(resources=request, fresh=True)
