"""A run's address: `JOURNAL` or `HOST:JOURNAL`, told apart as `scp` does."""

import os
import re
from typing import NamedTuple

from ..errors import FarcallError

_WITH_HOST = re.compile(r"((?:[^/:@]+@)?(?:\[[^/\]]+\]|[^/:]+)):(.*)", re.DOTALL)
_HOST = re.compile(r"(?!-)([\w.+\\@-]+@)?(?!-)([\w.+%:-]+|\[[\w.%:]+\])")


class RunAddress(NamedTuple):
    """Where a run's journal is: on this machine if `host` is None, or else on that host."""

    host: str | None
    # On another host, it is relative to the home there.
    journal: str

    def __str__(self) -> str:
        if not self.host:
            return self.journal
        user, at, name = self.host.rpartition("@")
        return f"{user}{at}{f'[{name}]' if ':' in name else name}:{self.journal}"

    @classmethod
    def parse(cls, text: str) -> "RunAddress":
        """Read an address as the user has typed it. A file that exists here keeps its name, colon or not."""
        path, match = os.path.expanduser(text), _WITH_HOST.fullmatch(text)
        if not match or os.path.splitdrive(text)[0] or os.path.lexists(path):
            return cls(None, path)
        if not match[2]:
            raise FarcallError(f"{text} names no journal. An address is JOURNAL or HOST:JOURNAL.")
        return cls(checked_host(match[1]), match[2])


def checked_host(host: str) -> str:
    """Return a host as `ssh` takes it, or raise if `ssh` could mistake it for anything else."""
    if not _HOST.fullmatch(host):
        raise FarcallError(f"{host!r} is not a host. Give NAME or USER@NAME; ports and options go in ~/.ssh/config.")
    return host.replace("[", "").replace("]", "")
