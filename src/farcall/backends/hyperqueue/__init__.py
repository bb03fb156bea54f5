"""HyperQueue: a batch is a job of one task, and all data goes through a shared folder."""

from .backend import HyperQueueBackend

__all__ = ["HyperQueueBackend"]
