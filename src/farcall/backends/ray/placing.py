"""Tells Ray where a batch may run: away from nodes that it must avoid, or on the CPUs of the task that submits it."""

import functools
import time
from collections.abc import Mapping
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, NodeLabelSchedulingStrategy, NotIn

from ..base import Batch
from .resources import name_of, task_options

_SILENCE_REMEMBERED = 120


class Placing:
    """Gives the remote `function` the options of each batch. Every request also takes the resources in `slot`."""

    def __init__(self, function: Any, slot: Mapping[str, float], *, is_client: bool) -> None:
        self._function, self._slot = function, slot
        self._with_options = functools.lru_cache(256)(self._make)
        self.nodes: list[dict[str, Any]] = []
        self._silent_at: dict[str, float] = {}
        context = None if is_client else ray.get_runtime_context()
        is_task = context and (context.worker.mode == ray.WORKER_MODE)
        # Ray lends out a waiting task's CPUs only within its own `get`, so parents could hold them all for ever.
        self.own_cpus: float = context.get_assigned_resources().get("CPU", 0) if context and is_task else 0
        self._own_node = context and context.get_node_id()

    def note_silence(self, node: str) -> None:
        self._silent_at[node] = time.monotonic()

    def function_for(self, batch: Batch, *, on_own_cpus: bool) -> Any:
        request = tuple(batch.resources.items())
        if on_own_cpus:
            here = NodeAffinitySchedulingStrategy(self._own_node, soft=True)
            return self._function.options(**task_options({**batch.resources, "CPU": 0}), scheduling_strategy=here)
        return self._with_options(request, self._avoided(batch) if batch.avoid or self._silent_at else ())

    def nodes_for(self, batch: Batch) -> list[dict[str, Any]]:
        """Return the nodes that may have a batch which takes no slot."""
        avoided = {node_id for _, node_id in self._avoided(batch)}
        return [node for node in self.nodes if node["Resources"].get("CPU", 0) >= 1 and node["NodeID"] not in avoided]

    def _avoided(self, batch: Batch) -> tuple[tuple[str, str], ...]:
        """Return the labels of the nodes to avoid, unless no other node fits. The label for a node's id differs between
        versions.
        """
        since = time.monotonic() - _SILENCE_REMEMBERED
        self._silent_at = {node: at for node, at in self._silent_at.items() if at > since}
        needs = batch.resources.items()
        fitting = [node for node in self.nodes if all(node["Resources"].get(name, 0) >= n for name, n in needs)]
        avoided = [node for node in fitting if name_of(node) in batch.avoid or node["NodeID"] in self._silent_at]
        labels = [label for node in avoided for label in node["Labels"].items() if label[1] == node["NodeID"]]
        return tuple(labels) if len(avoided) < len(fitting) else ()

    def _make(self, request: tuple[tuple[str, float], ...], avoided: tuple[tuple[str, str], ...]) -> Any:
        options = task_options({**dict(request), **self._slot})
        if avoided:
            elsewhere = {avoided[0][0]: NotIn(*(node for _, node in avoided))}
            options["scheduling_strategy"] = NodeLabelSchedulingStrategy(elsewhere)
        return self._function.options(**options)
