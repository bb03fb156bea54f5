"""What can be seen of a process that farcall did not start."""

import os

from .processes import age


def command_and_age(pid: int) -> tuple[list[str], float]:
    """Return the words of a process's command and its age in seconds. Raises `OSError` if the system hides them."""
    with open(f"/proc/{pid}/cmdline", "rb") as command:
        return os.fsdecode(command.read()).split("\0"), age(pid)
