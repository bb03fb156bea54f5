"""Runs the batches that take no slot, in one actor on each node. As Ray tasks, each would need a worker process."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ...shipping import runtime
from .resources import worker_of

_MOST_CALLS = 100_000


class NodeActors:
    """The actors of one run. Each is started for its node's first batch, and ends when its handle is dropped."""

    def __init__(self) -> None:
        self._class, self._turns = _actor_class(), itertools.count()
        self._by_node: dict[str, Any] = {}

    def submit(self, nodes: Sequence[Mapping[str, Any]], *arguments: Any) -> tuple[str, Any]:
        """Give a batch to one of the nodes, which take turns. Return its id, and Ray's reference to the result."""
        node = nodes[next(self._turns) % len(nodes)]
        node_id = node["NodeID"]
        if not (actor := self._by_node.get(node_id)):
            there = NodeAffinitySchedulingStrategy(node_id, soft=False)
            actor = self._by_node[node_id] = self._class.options(scheduling_strategy=there).remote()
        return node_id, actor.run.remote(worker_of(node).slots, *arguments)

    def forget(self, node_id: str) -> None:
        """Have a node's next batch start a new actor."""
        self._by_node.pop(node_id, None)


def _actor_class() -> Any:
    recipe, archive = runtime.FarFunction("backends.ray.task", "run_beside_others").recipe, runtime.archive()

    class FarcallActor:
        """It travels by value, and holds only plain data, as the function of a Ray task does."""

        def __init__(self) -> None:
            self._run = eval(*recipe)

        async def run(self, *arguments: Any) -> Any:
            return await self._run(archive, *arguments)

    return ray.remote(num_cpus=0, max_concurrency=_MOST_CALLS)(FarcallActor)
