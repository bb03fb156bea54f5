"""The parts of the kernel's interface that Python does not wrap: call numbers, registers, ptrace and seccomp."""

import ctypes
import os
import platform
import struct
from collections.abc import Collection, Mapping
from typing import NamedTuple


class Architecture(NamedTuple):
    """The numbers by which one kind of processor knows its system calls and registers."""

    # As seccomp and as a program's ELF header name it.
    audit: int
    elf: int
    numbers: Mapping[str, int]
    # Among the general registers: the one with the call's number, and those with its arguments.
    number_register: int
    argument_registers: tuple[int, ...]


_ON_EVERY_MACHINE = {"io_uring_setup": 425, "openat2": 437, "faccessat2": 439}
# fmt: off
ARCHITECTURES = {
    "x86_64": Architecture(0xC000003E, 62, _ON_EVERY_MACHINE | {
        "open": 2, "stat": 4, "lstat": 6, "access": 21, "clone": 56, "execve": 59, "truncate": 76, "getdents": 78,
        "getcwd": 79, "chdir": 80, "rename": 82, "mkdir": 83, "rmdir": 84, "creat": 85, "link": 86, "unlink": 87,
        "symlink": 88, "readlink": 89, "ptrace": 101, "pivot_root": 155, "chroot": 161, "mount": 165,
        "getdents64": 217, "openat": 257, "mkdirat": 258, "newfstatat": 262, "unlinkat": 263, "renameat": 264,
        "linkat": 265, "symlinkat": 266, "readlinkat": 267, "faccessat": 269, "setns": 308, "renameat2": 316,
        "seccomp": 317, "memfd_create": 319, "execveat": 322, "statx": 332,
        "ftruncate": 77, "chmod": 90, "statfs": 137, "fchmodat": 268, "utimensat": 280, "fallocate": 285,
        "fcntl": 72, "flock": 73,
    }, 15, (14, 13, 12, 7, 9)),
    "aarch64": Architecture(0xC00000B7, 183, _ON_EVERY_MACHINE | {
        "getcwd": 17, "mkdirat": 34, "unlinkat": 35, "symlinkat": 36, "linkat": 37, "renameat": 38, "mount": 40,
        "pivot_root": 41, "truncate": 45, "faccessat": 48, "chdir": 49, "chroot": 51, "openat": 56, "getdents64": 61,
        "readlinkat": 78, "newfstatat": 79, "ptrace": 117, "clone": 220, "execve": 221, "setns": 268,
        "renameat2": 276, "seccomp": 277, "memfd_create": 279, "execveat": 281, "statx": 291,
        "statfs": 43, "ftruncate": 46, "fallocate": 47, "fchmodat": 53, "utimensat": 88, "fcntl": 25, "flock": 32,
    }, 8, (0, 1, 2, 3, 4)),
}
# fmt: on

AT_FDCWD, AT_SYMLINK_NOFOLLOW, AT_EMPTY_PATH = -100, 0x100, 0x1000
# F_SETLK and F_SETLKW, for a process and for an open file.
LOCKING_COMMANDS = 6, 7, 37, 38
WAIT_FOR_THREADS = 0x40000000
EVENT_EXEC, EVENT_SECCOMP, EVENT_STOP = 4, 7, 128
_CONT, _GETREGSET, _SEIZE, _LISTEN = 7, 0x4204, 0x4206, 0x4208
# Follow fork, vfork, clone and exec, and stop at the filter. Without a tracer the filter would make calls fail, so if
# the watcher is killed, all that it traces is killed too.
_OPTIONS = 0x2 | 0x4 | 0x8 | 0x10 | 0x80 | 0x100000
_CLONE_UNTRACED, _IN_EACH_LOCKING_COMMAND = 0x800000, 0x4
_SET_NO_NEW_PRIVS, _SET_PTRACER = 38, 0x59616D61
# Filter all threads, and leave off a mitigation that older kernels turn on, which slows computation.
_SET_MODE_FILTER, _FILTER_FLAGS = 1, 0x1 | 0x4
_LOAD, _IF_EQUAL, _IF_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _TRACE = 0x7FFF0000, 0x7FF00000

_libc = ctypes.CDLL(None, use_errno=True)
_ptrace = _libc.ptrace
_ptrace.argtypes = ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p


def architecture() -> Architecture:
    if platform.machine() not in ARCHITECTURES or struct.calcsize("P") != 8:
        raise OSError(f"farcall does not know the system calls of {platform.machine()}")
    return ARCHITECTURES[platform.machine()]


class Registers:
    """Reads the registers of a stopped thread into `values`."""

    def __init__(self) -> None:
        self._buffer = (ctypes.c_int64 * 34)()
        self._vector = (ctypes.c_uint64 * 2)(ctypes.addressof(self._buffer), ctypes.sizeof(self._buffer))
        self._address = ctypes.addressof(self._vector)
        self.values = memoryview(self._buffer).cast("B").cast("q")

    def read(self, thread: int) -> bool:
        """Return whether the thread is still there."""
        return not _ptrace(_GETREGSET, thread, 1, self._address)


def seize(thread: int) -> None:
    _checked(_ptrace(_SEIZE, thread, None, _OPTIONS), "ptrace")


def resume(thread: int, signal: int = 0) -> None:
    _ptrace(_CONT, thread, None, signal)


def leave_suspended(thread: int) -> None:
    """Let a thread that got a stop signal wait for SIGCONT, as if nobody traced it."""
    _ptrace(_LISTEN, thread, None, None)


def allow_tracer(pid: int) -> None:
    """Where Yama lets only ancestors trace this process, make an exception. Elsewhere the call just fails."""
    _libc.prctl(*map(ctypes.c_ulong, (_SET_PTRACER, pid, 0, 0, 0)))


def memory_file() -> int:
    number = architecture().numbers["memfd_create"]
    return _checked(_libc.syscall(ctypes.c_long(number), b"farcall", ctypes.c_long(1)), "memfd_create")


def install_filter(calls: Collection[str]) -> None:
    """From now on, stop for the tracer at these calls, in this process and all its descendants."""
    program = b"".join(struct.pack("HBBI", *step) for step in filter_for(architecture(), calls))
    steps = ctypes.create_string_buffer(program)
    description = struct.pack("HP", len(program) // 8, ctypes.addressof(steps))
    _checked(_libc.prctl(*map(ctypes.c_ulong, (_SET_NO_NEW_PRIVS, 1, 0, 0, 0))), "prctl")
    arguments = map(ctypes.c_long, (architecture().numbers["seccomp"], _SET_MODE_FILTER, _FILTER_FLAGS))
    _checked(_libc.syscall(*arguments, description), "seccomp")


def filter_for(machine: Architecture, calls: Collection[str]) -> list[tuple[int, int, int, int]]:
    """Return a BPF program. Each step is an operation, the steps to skip if it is true and if false, and a value."""
    # For some calls a bit of one argument decides. With an empty path, a `stat` only asks about an open file.
    by_a_bit = {
        "newfstatat": (3, AT_EMPTY_PATH, _ALLOW, _TRACE),
        "statx": (2, AT_EMPTY_PATH, _ALLOW, _TRACE),
        "fcntl": (1, _IN_EACH_LOCKING_COMMAND, _TRACE, _ALLOW),
        "clone": (0, _CLONE_UNTRACED, _TRACE, _ALLOW),
    }
    steps = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, machine.audit), (_RETURN, 0, 0, _ALLOW), (_LOAD, 0, 0, 0)]
    for name in sorted(machine.numbers.keys() & set(calls)):
        body = [(_RETURN, 0, 0, _TRACE)]
        if name in by_a_bit:
            argument, bit, if_set, if_clear = by_a_bit[name]
            test = [(_LOAD, 0, 0, 16 + 8 * argument), (_IF_BIT, 0, 1, bit)]
            body = [*test, (_RETURN, 0, 0, if_set), (_RETURN, 0, 0, if_clear)]
        steps += [(_IF_EQUAL, 0, len(body), machine.numbers[name]), *body]
    return [*steps, (_RETURN, 0, 0, _ALLOW)]


def _checked(result: int, call: str) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{call} is refused here: {os.strerror(ctypes.get_errno())}")
    return result
