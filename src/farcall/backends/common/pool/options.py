"""What the user asked for, in the URL and in keywords."""

import math
import os
import re
import shlex
import urllib.parse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ....errors import BackendError
from ....system import time_spans
from ....system.event_log import log
from ....system.private import make_private_folder
from ...base import Settings
from ..spool.launch import python_command
from .commands import parse_time
from .dialect import SiteDialect, Totals, Words

_IN_URLS = ("partition", "account", "time", "idle", "workers", "python", "shared_folder", "file_wait")
_FILE_WAIT = 20


class PoolOptions(NamedTuple):
    """The options of a pool of jobs, checked and in their normal forms. Times are in seconds."""

    shared_folder: Path
    file_wait: float
    python: list[str] | None
    workers: float = math.inf
    partition: str | None = None
    account: str | None = None
    time: float | None = None
    # None lets it follow the wait in the queue.
    idle: float | None = None
    setup: str = ""
    # The value of `sbatch=` or `qsub=`: arguments, or a function from a request to arguments.
    further: Any = None
    # The values of the dialect's own options.
    own: Mapping[str, str] = {}

    def users_words(self, dialect: SiteDialect, request: Totals) -> Words:
        given = self.further(dict(request)) if callable(self.further) else self.further
        words = shlex.split(given) if isinstance(given, str) else given or ()
        if not isinstance(words, Sequence) or not all(isinstance(word, str | os.PathLike) for word in words):
            raise TypeError(
                f"{dialect.programs[0]} must be a list of arguments, or a function that gives one, not {given!r}"
            )
        return dialect.users_words(self.partition, self.account, self.time, list(map(os.fspath, words)))


def option_names(dialect: type[SiteDialect]) -> list[str]:
    return [*_IN_URLS, "setup", dialect.programs[0], *dialect.own_options]


def read_options(settings: Settings, dialect: type[SiteDialect]) -> PoolOptions:
    names = option_names(dialect)
    if unknown := sorted(settings.options.keys() - names):
        raise TypeError(f"the {dialect.name} back end has no option {unknown[0]!r}; it has {', '.join(names)}")
    if settings.resources:
        raise BackendError(
            f"Executor(resources=...) sizes a pool on this machine. {dialect.name}'s jobs take the shape of their "
            "tasks: use ex.options(resources=...)."
        )
    # The URL wins, because it is what moves an unchanged script to another site.
    in_url = _from_url(settings.target, [*_IN_URLS, *dialect.own_options])
    given = {"workers": settings.workers, **settings.options, **in_url}
    given = {name: value for name, value in given.items() if value is not None}
    return PoolOptions(
        workers=given.get("workers", math.inf),
        partition=_name("partition", given["partition"]) if "partition" in given else None,
        account=_name("account", given["account"]) if "account" in given else None,
        time=_time(given["time"]) if "time" in given else None,
        idle=time_spans.finite_pause("idle", given["idle"]) if "idle" in given else None,
        setup=_lines(given.get("setup", "")),
        further=given.get(dialect.programs[0]),
        own={name: _name(name, given[name]) for name in dialect.own_options if name in given},
        python=python_command(given.get("python")),
        file_wait=time_spans.finite_pause("file_wait", given.get("file_wait", _FILE_WAIT)),
        shared_folder=_shared_folder(given.get("shared_folder")),
    )


def _shared_folder(given: Any) -> Path:
    """Return the folder that will hold the run's own. The user's may be a group's, but farcall's is private."""
    if given:
        return Path(given).expanduser().absolute()
    # TACC forbids jobs to work in the home folder. Elsewhere $SCRATCH may be a disk of one node.
    scratch = os.environ.get("SCRATCH") if "TACC_SYSTEM" in os.environ else None
    folder = Path(scratch or "~", ".cache", "farcall").expanduser().absolute()
    try:
        make_private_folder(folder)
    except OSError as error:
        raise BackendError(f"cannot use the default of shared_folder=: {error}") from error
    return folder


def _from_url(url: str, names: Sequence[str]) -> dict[str, Any]:
    scheme, _, rest = url.partition("://")
    partition, _, query = rest.partition("?")
    found: dict[str, Any] = {"partition": urllib.parse.unquote(partition.rstrip("/")) or None}
    for name, value in urllib.parse.parse_qsl(query, keep_blank_values=True):
        if name not in names or not value or found.get(name):
            raise BackendError(
                f'cannot use {name}={value!r} in {url!r}. Write it like "{scheme}://PARTITION?account=x&time=4h", '
                f"with a value for any of {', '.join(names)}, once each."
            )
        found[name] = value
    if workers := found.get("workers"):
        if not re.fullmatch("0*[1-9][0-9]{0,8}", workers):
            raise BackendError(f"workers in {url!r} must be a whole number, 1 or more")
        found["workers"] = int(workers)
    return {name: value for name, value in found.items() if value}


def _name(option: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise TypeError(f"{option} must be a name, not {value!r}")
    return value.strip()


def _time(value: Any) -> float:
    if isinstance(value, str) and value.strip().isdecimal():
        log.warning('time=%r is read as seconds; for minutes, as sbatch reads it, write "%sm"', value, value.strip())
    elif isinstance(value, str) and (span := parse_time(value.strip())):
        return span
    if (span := time_spans.seconds("time", value)) <= 0:
        raise ValueError(f"time must be more than zero, not {value!r}")
    return span


def _lines(setup: Any) -> str:
    lines = setup if isinstance(setup, list | tuple) else [setup]
    if not all(isinstance(line, str) and "\0" not in line for line in lines):
        raise TypeError(f"setup must be shell lines, as text or a list, not {setup!r}")
    return "\n".join(lines).replace("\r\n", "\n")
