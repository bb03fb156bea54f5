"""Tells the listings of Python's import system from a program's own, in a Python that a task has started.

To find a module, Python asks about a folder of `sys.path` by its absolute path, lists it, and then asks about either a
module in that folder or the next folder of `sys.path`. A listing that differs from this in any way counts.
"""

import os

from .....packing.inspection.ownership import is_installed
from .threads import TracedThread

_MODULES = ".py", ".pyc", ".so"


def may_be_for_an_import(thread: TracedThread, folder: str) -> bool:
    """Return whether the calls up to the listing of `folder` are those of an import."""
    asked_about = thread.asked_about
    if not asked_about or asked_about.endswith("/.") or not thread.runs_python:
        return False
    return os.path.realpath(asked_about) == folder and _holds_modules(folder)


def follows_an_import(folder: str, asked_about: str) -> bool:
    """Return whether the path that is asked about right after the listing of `folder` is one that an import needs."""
    if not asked_about:
        return False
    if is_installed(asked_about + os.sep):
        return True
    if asked_about.endswith(_MODULES):
        return True
    return os.path.realpath(asked_about) != folder and _holds_modules(asked_about)


def _holds_modules(folder: str) -> bool:
    """Return whether a module or a package lies in the folder."""
    try:
        names = os.listdir(folder)
    except OSError:
        return False
    return any(name.endswith(_MODULES) or os.path.exists(f"{folder}/{name}/__init__.py") for name in names)
