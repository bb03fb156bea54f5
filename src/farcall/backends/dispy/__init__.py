"""Stock dispy nodes."""

from .backend import DispyBackend

__all__ = ["DispyBackend"]
