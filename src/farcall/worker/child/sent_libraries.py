"""Has a task in a copy of the project load the user's shared libraries as they were sent with its modules.

A module's `__file__` leads into the copy, where a library is as it is at home by now. One that the user has rebuilt
during the run would reach only the processes that had yet to load it.
"""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from ...packing.hooks.on_import import when_imported
from ...shipping.importing import finder

# The module, the class and the method, whose first argument is called `name`.
_LOADERS = ("ctypes", "CDLL", "__init__"), ("cffi.api", "FFI", "dlopen")


def load_as_sent(is_a_tasks_work: Callable[[str], bool]) -> None:
    """From now on, load a library that was sent from where it was unpacked, unless a task has built it anew."""

    def as_sent(name: Any) -> Any:
        if isinstance(name, str | bytes | os.PathLike) and os.sep in (text := os.fsdecode(name)):
            path = os.path.abspath(text)
            if path in finder.libraries and not is_a_tasks_work(path):
                return finder.libraries[path]
        return name

    def redirect(module: str, cls: str, method: str) -> None:
        owner = getattr(sys.modules[module], cls)
        load = getattr(owner, method)

        @functools.wraps(load)
        def loading(self: object, name: Any, *args: Any, **keywords: Any) -> Any:
            return load(self, as_sent(name), *args, **keywords)

        setattr(owner, method, loading)

    for module, cls, method in _LOADERS:
        when_imported(module, functools.partial(redirect, module, cls, method))
