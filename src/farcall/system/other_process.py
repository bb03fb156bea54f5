"""What can be seen of a process that farcall did not start."""

import os

from .processes import age


def command_and_age(pid: int) -> tuple[list[str], float]:
    """Its words, and the seconds since it began. It raises `OSError` where the system does not show them."""
    with open(f"/proc/{pid}/cmdline", "rb") as command:
        return os.fsdecode(command.read()).split("\0"), age(pid)
