"""Chooses the best view of its tasks' files that a child can have."""

import sys

from ....protocol.pipes import SharedStatus
from .python_view import PythonView
from .scope import Scope
from .views import FileView


def open_view(wanted: str, scope: Scope, status: SharedStatus) -> FileView:
    """Return the view that `Watching.view` asks for, or Python's if the kernel's cannot be had."""
    if wanted == "no files":
        return FileView()
    view = _best_view(wanted, scope, status)
    view.labels.install()
    if scope.lookout:
        scope.lookout.use_a_view(sees_all=not view.blindness)
    return view


def _best_view(wanted: str, scope: Scope, status: SharedStatus) -> FileView:
    reason = "it ran without the kernel's view of its files"
    if wanted == "kernel" and sys.platform == "linux":
        from .linux.view import KernelView

        try:
            return KernelView(scope, status)
        except OSError as error:
            reason += f" ({error})"

    return PythonView(scope, reason, status)
