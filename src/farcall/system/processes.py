"""What the system says of running processes, and what a process does when it forks."""

import contextlib
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator

if sys.platform == "win32":
    from .windows import processes as source
else:
    from .posix import procfs, ps

    source = procfs if procfs.IS_THERE else ps

# Also true of one that its parent has not yet waited for.
has_ended: Callable[[int], bool] = source.has_ended
# By a signal, and not by a debugger.
is_stopped: Callable[[int], bool] = source.is_stopped
# Seconds since it began. Raises `OSError` if there is no such process.
age: Callable[[int], float] = source.age
# The most bytes that it has held since `reset_peak_memory`, as far as the system keeps track.
peak_memory: Callable[[int], int] = source.peak_memory
reset_peak_memory: Callable[[int], None] = source.reset_peak_memory
# Bytes in use now. On Linux, pages that several processes share are divided among them.
share_of_memory: Callable[[int], int] = source.share_of_memory
# Bytes that this process holds. Cheap.
own_memory: Callable[[], int] = source.own_memory
# How many processes the kernel has killed for memory, the machine's or a cgroup's.
memory_kills: Callable[[], int] = source.memory_kills


def installed_memory() -> int:
    if sys.platform == "win32":
        return source.installed_memory()
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def work_of_children() -> object:
    """Return a value that changes whenever this process has waited for a child to end."""
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_CHILDREN)


def has_children() -> bool:
    """Say whether this process has a child that it has not waited for. The exit status of one may be lost by this."""
    if sys.platform != "win32":
        with contextlib.suppress(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)
            return True
    return False


def at_fork(**actions: Callable[[], object]) -> None:
    """`os.register_at_fork`, where there are forks."""
    if sys.platform != "win32":
        os.register_at_fork(**actions)


def variable_name(name: str) -> str:
    """As `os.environ` lists it."""
    return name.upper() if sys.platform == "win32" else name


@contextlib.contextmanager
def interrupted_after(seconds: float, error: type[BaseException]) -> Iterator[None]:
    """Raise `error` in the main thread if the block takes longer. Windows waits until that thread next runs Python."""

    def expire(*_: object) -> None:
        raise error

    if sys.platform == "win32":
        number, interrupt = signal.SIGBREAK, signal.raise_signal
    else:
        number, interrupt = signal.SIGALRM, functools.partial(signal.pthread_kill, threading.get_ident())
    previous, timer = signal.signal(number, expire), threading.Timer(seconds, interrupt, [number])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        signal.signal(number, previous)
