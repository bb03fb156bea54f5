"""Ray: a batch is a task, and a blob is a list of objects."""

from .backend import RayBackend

__all__ = ["RayBackend"]
