"""Starting, watching and ending a worker's process, which each system does in its own way."""

import os
import signal
import subprocess
import sys
from typing import Any

if sys.platform == "win32":
    from .windows.children import APART, JANITOR, SAMPLER_SIGNAL, STACK_SIGNAL, c_library, settle_in
    from .windows.children import WindowsChild as Child
else:
    from .posix.children import APART, JANITOR, SAMPLER_SIGNAL, STACK_SIGNAL, c_library, settle_in
    from .posix.children import PosixChild as Child

# APART: options of `Popen` for a process that Ctrl-C and a hang-up must not reach. JANITOR: a command that removes the
# folder named after it once its input ends. The signals are 0 where there are none.
__all__ = [
    "APART",
    "JANITOR",
    "OWN_GROUP",
    "SAMPLER_SIGNAL",
    "STACK_SIGNAL",
    "Child",
    "c_library",
    "ending",
    "settle_in",
    "signal_group",
]
OWN_GROUP: dict[str, Any] = {} if sys.platform == "win32" else {"process_group": 0}

_WINDOWS_CRASHES = {0xC0000005: "an access violation", 0xC00000FD: "a stack overflow", 0xC0000409: "an abort"}


def ending(status: int) -> str:
    """What a process did that has this return code."""
    if status in _WINDOWS_CRASHES:
        return f"was ended by {_WINDOWS_CRASHES[status]} (status {status:#x})"
    if status >= 0:
        return f"exited with status {status if status < 1 << 16 else hex(status)}"
    try:
        return f"was ended by {signal.Signals(-status).name} (signal {-status})"
    except ValueError:
        return f"was ended by signal {-status}"


def signal_group(process: "subprocess.Popen[bytes]", name: str) -> bool:
    """Signal a process that has its `OWN_GROUP`, and its children. Return False if the system lacks that signal."""
    if sys.platform != "win32":
        os.killpg(process.pid, getattr(signal, name))
    elif name == "SIGINT":
        return False
    else:
        process.kill()
    return True
