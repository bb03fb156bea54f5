"""Translates between farcall's names for resources and Ray's."""

import math
from collections.abc import Mapping
from typing import Any

from ..base import Worker
from .task import worker_name

# Holds an instance to `workers=` batches at once where its CPUs would allow more.
SLOT = "farcall_slot"
_SMALLEST = 0.0001


def task_options(request: Mapping[str, float]) -> dict[str, Any]:
    """Return the options of a Ray task that asks for this."""
    custom = {name: max(amount, _SMALLEST) for name, amount in request.items() if amount > 0}
    gpus = custom.pop("GPU", 0)
    return {
        "num_cpus": custom.pop("CPU", 0),
        "num_gpus": gpus if gpus < 1 else math.ceil(gpus),  # Ray shares one device, but not several.
        "memory": math.ceil(custom.pop("memory", 0)) or None,
        "resources": custom,
    }


def instance_options(workers: int | None, totals: Mapping[str, float]) -> dict[str, Any]:
    """Return the keywords of `ray.init` for an instance of this size."""
    custom = dict(totals)
    whole = {"num_cpus": custom.pop("CPU", workers), "num_gpus": custom.pop("GPU", None)}
    whole["_memory"] = custom.pop("memory", None)
    if workers and workers != whole["num_cpus"]:
        custom[SLOT] = workers
    return {"resources": custom} | {name: math.ceil(n) for name, n in whole.items() if n is not None}


def name_of(node: Mapping[str, Any]) -> str:
    return worker_name(node["NodeManagerHostname"], node["NodeID"])


def worker_of(node: Mapping[str, Any]) -> Worker:
    totals = dict(node["Resources"])
    totals.pop("object_store_memory", None)
    slots = totals.pop(SLOT, totals.get("CPU", 0))
    return Worker(name_of(node), math.ceil(slots), totals)
