"""This module refuses, in the caller's thread, the tasks that an engine can never run."""

from ..backends.base import lacking_for
from ..driver.engine import Engine
from ..errors import BackendError, ResourceError
from ..work.options import TaskOptions

_FOR_RANKS = '. That is for {} ranks together. For them to share CPUs, write resources={{"CPU": 0.5}} or less'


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
        advice = _FOR_RANKS.format(options.ranks) if options.ranks > 1 else ""
        raise ResourceError(capacity.explain_shortfall(request) + advice)
