"""Dry runs, and what they print."""

import re
from typing import NamedTuple

from .commands import farcall


class Forecast(NamedTuple):
    text: str
    # By name: the counts of all tasks, the reused, those that would run and the unknown.
    counts: dict[str, list[int]]
    # By name and number: why a task would run.
    reasons: dict[tuple[str, int], str]


def dry_run(*words, **options):
    text = farcall("run", "--dry-run", *words, **options).stdout
    rows = re.findall(r"^(\w+) +([\d,]+) +([\d,]+) +([\d,]+) +([\d,]+)\b", text, re.MULTILINE)
    counts = {name: [int(count.replace(",", "")) for count in others] for name, *others in rows}
    reasons = {}
    for name, numbers, reason in re.findall(r"^(\w+)[\[#]([\d, -]+)\]?: (.*)", text, re.MULTILINE):
        for first, _, last in (some.partition("-") for some in numbers.split(", ")):
            reasons |= {(name, number): reason for number in range(int(first), int(last or first) + 1)}
    return Forecast(text, counts, reasons)


def state_of_files(folder):
    """All that a write, a new link or a change of mode would show in.

    Any reader of SQLite's log rebuilds its index, and as root also sets the log's owner again.
    """
    files = [path for path in folder.rglob("*") if not path.is_dir() and not path.name.endswith("-shm")]
    times = {
        path: path.lstat().st_mtime_ns if path.name.endswith("-wal") else path.lstat().st_ctime_ns for path in files
    }
    return {path: times.get(path) for path in folder.rglob("*") if path in times or path.is_dir()}
