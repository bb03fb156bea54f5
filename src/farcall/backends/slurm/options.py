"""What the user asked for, in the URL and in keywords."""

import math
import os
import re
import shlex
import urllib.parse
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import BackendError
from ...system import time_spans
from ...system.event_log import log
from ...system.private import make_private_folder
from ..base import Settings
from ..common.spool.launch import python_command
from .commands import parse_time

NAMES = ("partition", "account", "time", "setup", "sbatch", "python", "shared_folder", "file_wait")
_IN_URLS = ("partition", "account", "time", "workers", "python", "shared_folder", "file_wait")
_FILE_WAIT = 20
_SHARED_FOLDER = "~/.cache/farcall"
_SHORT = {"a": "array", "A": "account", "c": "cpus-per-task", "D": "chdir", "e": "error", "G": "gpus", "J": "job-name"}
_SHORT |= {"M": "clusters", "o": "output", "p": "partition", "t": "time", "W": "wait", "x": "exclude"}
_NOT_THE_USERS = {
    "array": "farcall sizes the arrays; workers= caps the jobs",
    "chdir": "tasks run in the client's working folder",
    "clusters": "set the variable SLURM_CLUSTERS, which all of SLURM's commands follow",
    "requeue": "farcall replaces jobs itself",
    **dict.fromkeys(["output", "error"], "what tasks print comes back to the client, and errors quote the job's log"),
    **dict.fromkeys(["wrap", "wait", "test-only"], "farcall submits the jobs itself"),
}


class SbatchArguments(NamedTuple):
    """Further arguments for `sbatch`."""

    words: tuple[str, ...] = ()

    def get(self, name: str) -> str | None:
        """The last value of an option, by its long name. It is "" for a flag."""
        found = None
        for word, following in zip(self.words, (*self.words[1:], "-"), strict=False):
            if word.startswith("--"):
                option, _, value = word[2:].partition("=")
            else:
                option, value = _SHORT.get(word[1:2], "") if word.startswith("-") else "", word[2:]
            if option == name:
                found = value or ("" if following.startswith("-") else following)
        return found


class SlurmOptions(NamedTuple):
    workers: float
    # From `partition=`, `account=` and `time=`.
    common: tuple[str, ...]
    sbatch: SbatchArguments | Callable[[dict[str, float]], Any]
    setup: str
    python: list[str] | None
    shared_folder: Path
    file_wait: float

    def arguments_for(self, request: Mapping[str, float]) -> SbatchArguments:
        further = self.sbatch if isinstance(self.sbatch, SbatchArguments) else _arguments(self.sbatch(dict(request)))
        return SbatchArguments((*self.common, *further.words))


def read_options(settings: Settings) -> SlurmOptions:
    if unknown := sorted(settings.options.keys() - NAMES):
        raise TypeError(f"the SLURM back end has no option {unknown[0]!r}; it has {', '.join(NAMES)}")
    if settings.resources:
        raise BackendError(
            "Executor(resources=...) sizes a pool on this machine. SLURM's jobs take the shape of their tasks: "
            "use ex.options(resources=...)."
        )
    # The URL wins, because it is what moves an unchanged script to another site.
    given = {"workers": settings.workers, **settings.options, **_from_url(settings.target)}
    given = {name: value for name, value in given.items() if value is not None}
    common = [f"--{name}={_name(name, given[name])}" for name in ("partition", "account") if name in given]
    if "time" in given:
        common.append(time_argument(_time(given["time"])))
    sbatch, file_wait = given.get("sbatch"), time_spans.finite_pause("file_wait", given.get("file_wait", _FILE_WAIT))
    return SlurmOptions(
        workers=given.get("workers", math.inf),
        common=tuple(common),
        sbatch=sbatch if callable(sbatch) else _arguments(sbatch),
        setup=_lines(given.get("setup", "")),
        python=python_command(given.get("python")),
        shared_folder=_shared_folder(given.get("shared_folder")),
        file_wait=file_wait,
    )


def time_argument(seconds: float) -> str:
    return f"--time={math.ceil(seconds / 60) if seconds < math.inf else 'UNLIMITED'}"


def _shared_folder(given: Any) -> Path:
    """The folder that will hold the run's own. One that the user names may be a group's, but farcall's is private."""
    folder = Path(given or _SHARED_FOLDER).expanduser().absolute()
    if not given:
        try:
            make_private_folder(folder)
        except OSError as error:
            raise BackendError(f"cannot use the default of shared_folder=: {error}") from error
    return folder


def _from_url(url: str) -> dict[str, Any]:
    partition, _, query = url.partition("://")[2].partition("?")
    found: dict[str, Any] = {"partition": urllib.parse.unquote(partition.rstrip("/")) or None}
    for name, value in urllib.parse.parse_qsl(query, keep_blank_values=True):
        if name not in _IN_URLS or not value or found.get(name):
            raise BackendError(
                f'cannot use {name}={value!r} in {url!r}. Write it like "slurm://PARTITION?account=x&time=4h", '
                f"with a value for any of {', '.join(_IN_URLS)}, once each."
            )
        found[name] = value
    if workers := found.get("workers"):
        if not re.fullmatch("0*[1-9][0-9]{0,8}", workers):
            raise BackendError(f"workers in {url!r} must be a whole number, 1 or more")
        found["workers"] = int(workers)
    return {name: value for name, value in found.items() if value}


def _name(option: str, value: Any) -> str:
    if not isinstance(value, str) or not value or "\0" in value:
        raise TypeError(f"{option} must be a name, not {value!r}")
    return value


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


def _arguments(given: Any) -> SbatchArguments:
    items = shlex.split(given) if isinstance(given, str) else () if given is None else given
    if not isinstance(items, Sequence) or not all(isinstance(item, str | os.PathLike) for item in items):
        raise TypeError(f'sbatch must be a list such as ["--qos=long"], or a function that gives one, not {given!r}')
    words: list[str] = []
    for word in map(os.fspath, items):
        # "--qos long", as it would stand in a job script, is two arguments.
        spaced = re.fullmatch(r"(--[\w-]+|-\w)\s+(.+)", word, re.DOTALL)
        takes_value = bool(words and re.fullmatch(r"--[\w-]+|-\w", words[-1]))
        if "\0" in word or word in ("-", "--") or not (word.startswith("-") or takes_value):
            raise ValueError(f'sbatch takes options such as "--qos=long", not {word!r}')
        words += spaced.groups() if spaced else [word]
    arguments = SbatchArguments(tuple(words))
    for name, reason in _NOT_THE_USERS.items():
        if arguments.get(name) is not None:
            raise ValueError(f"sbatch= cannot hold --{name}: {reason}")
    return arguments
