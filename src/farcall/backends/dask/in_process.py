"""A Dask cluster that lives in this process, and listens on no port."""

import logging
from collections.abc import Mapping
from typing import Any

from ...system.machine import memory_bytes, pool_size
from . import internals


def start_cluster(name: str, folder: str, workers: int | None, resources: Mapping[str, float]) -> Any:
    """Start a scheduler, and one worker that offers this machine's totals. The worker reports as `name`."""
    import dask
    import distributed

    dask.config.set(
        {
            "temporary-directory": folder,
            "distributed.worker.profile.enabled": False,
            "distributed.scheduler.http.routes": [],
            "distributed.worker.http.routes": [],
        }
    )
    internals.name_this_process(name)
    slots, totals = pool_size(workers, resources)
    worker = {"protocol": "inproc://", "nthreads": slots, "resources": totals, "memory_limit": memory_bytes()}
    named_worker = internals.without_web_server(distributed.Worker)
    named_worker.farcall_name = name  # type: ignore[attr-defined]
    return distributed.SpecCluster(
        scheduler={"cls": internals.without_web_server(distributed.Scheduler), "options": {"protocol": "inproc://"}},
        workers={name: {"cls": named_worker, "options": worker}},
        silence_logs=logging.CRITICAL,
    )
