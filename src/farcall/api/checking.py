"""This module refuses, in the caller's thread, the tasks that an engine can never run."""

import math

from ..backends.base import lacking_for
from ..driver.engine import Engine
from ..errors import BackendError, ResourceError
from ..protocol.resources import Capacity
from ..work.options import TaskOptions

# Some other tools count these among a task's resources.
_NOT_RESOURCES = "ranks", "nodes"


def check_options(engine: Engine, options: TaskOptions) -> None:
    """Refuse what the engine cannot do, and what a pool that cannot grow will never offer."""
    backend, request = engine.backend, options.resources
    if options.ranks and "fresh" in backend.lacks:
        raise BackendError(f"the {engine.name} back end does not support ranks=: {backend.lacks['fresh']}")
    for feature, is_used in ("timeout", options.timeout is not None), ("fresh", options.fresh):
        if is_used and feature in backend.lacks:
            raise BackendError(f"the {engine.name} back end does not support {feature}=: {backend.lacks[feature]}")
    if lacking := lacking_for(backend, dict(request)):
        raise ResourceError(f"the {engine.name} back end cannot give a task {lacking}")
    backend.check(dict(request), options.duration)
    if backend.grows or engine.capacity.slots_for(request):
        return
    # With no worker at all, the pool is between a death and a restart.
    if (capacity := engine.capacity_now()) and not capacity.slots_for(request):
        raise ResourceError(capacity.explain_shortfall(request) + _advice(capacity, options))


def _advice(capacity: Capacity, options: TaskOptions) -> str:
    """Return what to add to the words for a request that no worker meets, if `ranks=` has to do with it."""
    asked = dict(options.resources)
    for name in asked.keys() & _NOT_RESOURCES:
        return f". It is an option of its own, so write options({name}={asked[name]:g})"
    if options.ranks < 2:
        return ""
    text = f". That is for {options.ranks} ranks together"
    others = tuple((name, amount) for name, amount in options.resources if name != "CPU")
    if cpus := capacity.most_of("CPU", beside=others):
        share = math.floor(1000 * cpus / options.ranks) / 1000
        text += f'. For them to fit, write resources={{"CPU": {share:g}}}'
    return text
