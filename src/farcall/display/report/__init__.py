"""One self-contained HTML page about a run. It has no script, and its size is bounded whatever the run's."""

from .page import render

__all__ = ["render"]
