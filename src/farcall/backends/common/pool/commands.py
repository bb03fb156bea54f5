"""Running a scheduler's programs, and reading what they and its jobs print."""

import math
import os
import re
import subprocess
from collections.abc import Callable, Mapping, Sequence

from .dialect import Obstacle, Refused

_PATIENCE_SECONDS = 25
_TAIL_BYTES, _TAIL_LINES = 4096, 12


def run(command: Sequence[str], env: Mapping[str, str], obstacle_in: Callable[[str], Obstacle]) -> str:
    """Return all that a command printed. If it fails, `obstacle_in` says what its words mean."""
    try:
        # It has a session of its own, so that Ctrl-C cannot lose the id of a job that has just been submitted.
        ended = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=env,
            timeout=_PATIENCE_SECONDS,
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        raise Refused(f"{command[0]} timed out after {_PATIENCE_SECONDS} s") from None
    except OSError as error:
        raise Refused(f"cannot run {command[0]}: {error}", Obstacle.EVERY_JOB) from None
    text = os.fsdecode(ended.stdout + ended.stderr)
    if ended.returncode:
        words = "; ".join(text.strip().splitlines()[-5:]) or f"{command[0]} gave status {ended.returncode}"
        raise Refused(words, obstacle_in(words))
    return text


def end_of(log: str) -> str | None:
    """Return the last lines of a job's log, or None if there is no such file."""
    try:
        with open(log, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
            return "\n".join(file.read(_TAIL_BYTES).decode(errors="replace").splitlines()[-_TAIL_LINES:])
    except OSError:
        return None


def parse_time(text: str) -> float | None:
    """Return the seconds in any of SLURM's spellings, in which a bare number is minutes. None if it is none of them."""
    if text.upper() in ("UNLIMITED", "INFINITE"):
        return math.inf
    if not (found := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)):
        return None
    parts = list(map(int, found[2].split(":")))
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    return int(found[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
