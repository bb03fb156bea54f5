"""Notices a module whose file was edited after this process imported it."""

import os
import sys
import time
import types
import warnings

from ..packing.inspection.nature import nested_code
from .sources import Source


def warn_if_edited(source: Source) -> None:
    """Workers run the file, while this process goes on running what it imported."""
    module = sys.modules.get(source.module)
    if type(module) is not types.ModuleType or type(module.__loader__).__name__ != "SourceFileLoader":
        return
    try:
        if os.path.getmtime(source.path) < _process_start():
            return
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            on_disk = set(nested_code(compile(source.text, source.path, "exec", dont_inherit=True)))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return
    members = list(vars(module).values())
    members += [member for cls in members if type(cls) is type for member in vars(cls).values()]
    loaded = [member.__code__ for member in members if type(member) is types.FunctionType]
    if any(code.co_filename == source.path and code not in on_disk for code in loaded):
        warnings.warn(
            f"{source.path} was edited after it was imported. Workers run the file as it is now; "
            f"importlib.reload({source.module}) brings this process up to date.",
            stacklevel=2,
        )


def _process_start() -> float:
    with open("/proc/self/stat") as status:
        ticks = int(status.read().rpartition(")")[2].split()[19])
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return time.time() - age - 1
