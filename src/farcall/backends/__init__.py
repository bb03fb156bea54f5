"""Thin adapters, one per engine, and what another package needs in order to add its own."""

from ..worker.supervisor.host import Host
from .base import Backend, Batch, BatchLost, Demand, Disconnected, Reply, Settings, Worker

__all__ = ["Backend", "Batch", "BatchLost", "Demand", "Disconnected", "Host", "Reply", "Settings", "Worker"]
