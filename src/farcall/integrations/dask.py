"""Computes an existing Dask graph with other resources for each of its stages.

The graph runs on the user's own client, as Dask's tasks. This module only annotates its layers.
"""

import inspect
import uuid
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import dask
from dask.core import flatten
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from ..backends.dask.connection import on_grid
from ..backends.dask.targets import is_fixed
from ..errors import ResourceError
from ..protocol.resources import Capacity, parse

__all__ = ["compute"]

_Request = tuple[tuple[str, float], ...]


def compute(client: Any, collections: Any, resources: Mapping[Any, Mapping[str, Any]] | None = None) -> Any:
    """Like `client.compute`, with resources for each stage: `{tuple(stage): {"GPU": 1}, ...}`.

    A stage is a collection, a task's key, or a tuple of those. It stands for the tasks that give the
    collections' own chunks. The graph is not optimised, because that would fuse stages.
    """
    if resources is not None and not isinstance(resources, Mapping):
        raise ResourceError(f'resources must look like {{tuple(stage): {{"GPU": 1}}}}, not {resources!r}')
    if not resources:
        return client.compute(collections)
    several = isinstance(collections, list | tuple | set | frozenset)
    given = [
        dask.delayed(item) if isinstance(item, list | tuple | set | dict) else item
        for item in (collections if several else [collections])
    ]
    wanted = [item for item in given if dask.is_dask_collection(item)]
    layers: dict[Any, Any] = {}
    for collection in wanted:
        graph = collection.__dask_graph__()
        layers.update(graph.layers if isinstance(graph, HighLevelGraph) else {uuid.uuid4().hex: graph})
    requests = _requests_by_key(resources, {key for layer in layers.values() for key in layer})
    _check(client, set(requests.values()))
    annotated = [part for layer in layers.values() for part in _annotated(layer, requests)]
    finishers: dict[Any, Any] = {}
    keys = [_result_key(collection, finishers) for collection in wanted]
    named = {str(number): layer for number, layer in enumerate([*annotated, MaterializedLayer(finishers)])}
    futures = iter(client.get(HighLevelGraph(named, {name: set() for name in named}), keys, sync=False))
    results = [next(futures) if dask.is_dask_collection(item) else item for item in given]
    return results if several else results[0]


def _requests_by_key(resources: Mapping[Any, Any], known: set[Any]) -> dict[Any, _Request]:
    merged: dict[Any, dict[str, float]] = {}
    for stage, given in resources.items():
        if not isinstance(given, Mapping):
            raise ResourceError(f'resources must look like {{tuple(stage): {{"GPU": 1}}}}; got {given!r}')
        request = parse(given)
        for key in _keys_of(stage, known):
            amounts = merged.setdefault(key, {})
            for name, amount in request.items():
                if amounts.setdefault(name, amount) != amount:
                    raise ResourceError(f"the task {key!r} is in two stages, with different amounts of {name}")
    return {
        key: tuple(sorted((name, amount) for name, amount in amounts.items() if amount))
        for key, amounts in merged.items()
    }


def _keys_of(stage: Any, known: set[Any]) -> Iterable[Any]:
    if dask.is_dask_collection(stage):
        return [found for key in flatten(stage.__dask_keys__()) for found in _keys_of(key, known)]
    if isinstance(stage, tuple | frozenset) and any(map(dask.is_dask_collection, stage)):
        return [key for member in stage for key in _keys_of(member, known)]
    if stage in known:
        return [stage]
    if isinstance(stage, tuple | frozenset) and all(isinstance(member, str | tuple) for member in stage):
        return [key for member in stage for key in _keys_of(member, known)]
    raise ResourceError(f"resources are given for {stage!r}, but the collections have no such task")


def _check(client: Any, requests: set[_Request]) -> None:
    # Newer versions list only a few workers unless told otherwise, and older ones cannot be told.
    all_of_them = {"n_workers": -1} if "n_workers" in inspect.signature(client.scheduler_info).parameters else {}
    workers = list(client.scheduler_info(**all_of_them).get("workers", {}).values())
    offers = [
        (1, {name: total for name, total in worker["resources"].items() if not name.startswith("farcall-")})
        for worker in workers
    ]
    capacity = Capacity(offers)
    for request in sorted(requests):
        if request and not capacity.slots_for(request):
            reason = capacity.explain_shortfall(request)
            if is_fixed(client.cluster, len(workers)):
                raise ResourceError(reason)
            warnings.warn(f"a stage has to wait: {reason}", RuntimeWarning, stacklevel=3)


def _annotated(layer: Any, requests: Mapping[Any, _Request]) -> Iterable[Any]:
    """The layer, split by request. Its other annotations stay."""
    groups: dict[_Request, dict[Any, Any]] = {}
    for key, task in layer.items():
        groups.setdefault(requests.get(key, ()), {})[key] = task
    for request, tasks in groups.items():
        annotations = dict(getattr(layer, "annotations", None) or {})
        if request:
            earlier = annotations.get("resources") or {}
            amounts = {name: on_grid(amount) for name, amount in request}
            annotations["resources"] = amounts if callable(earlier) else {**earlier, **amounts}
        yield MaterializedLayer(tasks, annotations=annotations)


def _result_key(collection: Any, finishers: dict[Any, Any]) -> Any:
    if isinstance(collection, Delayed):
        return collection.key
    finish, arguments = collection.__dask_postcompute__()
    key = f"finalize-{uuid.uuid4().hex}"
    # A lambda travels by value, and keeps Dask from reading the other arguments as keys.
    finishers[key] = (lambda chunks: finish(chunks, *arguments)), collection.__dask_keys__()
    return key
