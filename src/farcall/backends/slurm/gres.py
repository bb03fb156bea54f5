"""The arguments of `sbatch` for a job's GPUs and other generic resources (gres).

Users name a gres in `sbatch=` to choose a model, as in `--gres=gpu:a100:1`. The model is kept, and the count is
raised to what the job's tasks need.
"""

import collections
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from .arguments import SbatchArguments

# Each takes a list of `[TYPE:]COUNT`.
_GPU_OPTIONS = "gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket"
_SUFFIXES = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40, "p": 1 << 50}


class _Gres(NamedTuple):
    """One item of a list such as `gpu:a100:2,ssd:10`: the words before its count, and the count."""

    words: tuple[str, ...]
    number: int

    @classmethod
    def parse(cls, text: str) -> "_Gres":
        *words, last = text.split(":")
        if count := re.fullmatch(r"(\d+)([kmgtp]?)", last.lower()):
            return cls(tuple(words), int(count[1]) * _SUFFIXES[count[2]])
        return cls((*words, last), 1)

    def __str__(self) -> str:
        return ":".join([*self.words, str(self.number)])


def arguments(totals: Mapping[str, float], users: SbatchArguments, nodes: int = 1) -> list[str]:
    """The arguments that must follow the user's own, for a job to have at least these totals on each node."""
    needed = {"gpu" if name == "GPU" else name: int(n) for name, n in totals.items() if name not in ("CPU", "memory")}
    words = []
    if gpu_options := [option for option in _GPU_OPTIONS if users.get(option)]:
        gpus = needed.pop("gpu", 0)
        for option in gpu_options:
            entries = _entries(users.get(option))
            if (raised := _raised(entries, (), gpus * nodes if option == "gpus" else gpus)) != entries:
                words.append(f"--{option}={','.join(map(str, raised))}")
    # An argument replaces the variable as a whole, so what the variable names is carried over.
    entries = raised = _entries(users.get("gres") or os.environ.get("SBATCH_GRES"))
    for name, amount in needed.items():
        raised = _raised(raised, tuple(name.split(":")), amount)
    if raised != entries:
        words.append(f"--gres={','.join(map(str, raised))}")
    return words


def amounts(listed: str) -> dict[str, int]:
    """Return the totals in a node's list, as `sinfo` prints it, by name and by name with type."""
    totals: dict[str, int] = collections.Counter()
    for entry in _entries(re.sub(r"\(.*?\)", "", listed)):
        for name in {entry.words[0], ":".join(entry.words[:2])}:
            totals["GPU" if name == "gpu" else name] += entry.number
    return totals


def _entries(listed: str | None) -> list[_Gres]:
    texts = [re.sub("^gres[:/]", "", text) for text in (listed or "").split(",")]
    return [_Gres.parse(text) for text in texts if text.lower() not in ("", "none")]


def _raised(entries: list[_Gres], name: tuple[str, ...], amount: int) -> list[_Gres]:
    """The same entries, with at least `amount` among those whose words begin with `name`."""
    matching = [position for position, entry in enumerate(entries) if entry.words[: len(name)] == name]
    missing = amount - sum(entries[position].number for position in matching)
    if missing <= 0:
        return entries
    if not matching:
        return [*entries, _Gres(name, amount)]
    raised, first = list(entries), entries[matching[0]]
    raised[matching[0]] = first._replace(number=first.number + missing)
    return raised
