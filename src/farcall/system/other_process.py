"""What can be seen of a process that farcall did not start."""

import os
import time


def command_and_age(pid: int) -> tuple[list[str], float]:
    """Its words, and the seconds since it began. It raises `OSError` where the system does not show them."""
    with open(f"/proc/{pid}/cmdline", "rb") as command, open(f"/proc/{pid}/stat", "rb") as stat:
        words = os.fsdecode(command.read()).split("\0")
        began = int(stat.read().rpartition(b")")[2].split()[19]) / os.sysconf("SC_CLK_TCK")
    return words, time.clock_gettime(time.CLOCK_BOOTTIME) - began
