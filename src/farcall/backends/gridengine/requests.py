"""The ways to ask `qsub` for a job's CPUs, memory and devices, under the names that a site has given them."""

import contextlib
import functools
import itertools
import math
import re
import shlex
from collections.abc import Collection, Mapping, Sequence

from ...errors import ResourceError
from ..common.pool.dialect import Refused, Totals, Way, Words
from .programs import run

# The names that sites use, the most usual first.
_PARALLEL_NAMES = ["smp", "sharedmem", "shared", "threaded", "threads", "openmp", "omp", "serial"]
_MEMORY_NAMES = ["mem_free", "m_mem_free", "h_vmem", "h_rss", "h_data", "virtual_free", "mem", "memory", "rmem", "tmem"]
_GPU_NAMES = ["gpu", "gpus", "ngpus", "num_gpus", "gpu_card", "cuda", "nvidia_gpu"]
_UNITS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}
_NOT_THE_USERS = {
    "-t": "farcall sizes the arrays; workers= caps the jobs",
    "-N": "farcall knows its jobs by their name",
    "-r": "farcall replaces jobs itself",
    **dict.fromkeys(["-cwd", "-wd"], "tasks run in the client's working folder"),
    **dict.fromkeys(["-o", "-e", "-j"], "what tasks print comes back to the client, and errors quote the job's log"),
    **dict.fromkeys(["-b", "-S", "-sync", "-verify"], "farcall submits the jobs itself"),
}


def checked(given: Sequence[str]) -> Words:
    """Return the user's arguments as words. "-l a=1", as it would stand in a job script, is two."""
    words = tuple(word for item in given for word in (shlex.split(item) if item.startswith("-") else [item]))
    if words and (not words[0].startswith("-") or "\0" in "".join(words)):
        raise ValueError(f'qsub takes options such as "-P physics", not {words[0]!r}')
    for option in _NOT_THE_USERS.keys() & set(words):
        raise ValueError(f"qsub= cannot hold {option}: {_NOT_THE_USERS[option]}")
    return words


def resources_in(words: Words) -> dict[str, str]:
    """Return what the `-l` options among these words ask for."""
    lists = [following for word, following in itertools.pairwise(words) if word == "-l"]
    return {name: value for item in ",".join(lists).split(",") for name, _, value in [item.strip().partition("=")]}


def without(words: Words, resources: Collection[str]) -> list[str]:
    """Return these words with some resources taken out of their `-l` options."""
    kept: list[str] = []
    for word in words:
        if kept[-1:] != ["-l"]:
            kept.append(word)
        elif items := [item for item in word.split(",") if item.strip().partition("=")[0] not in resources]:
            kept.append(",".join(items))
        else:
            kept.pop()
    return kept


def amount_in(text: str) -> float:
    """Read a number such as "2" or "1.5G". It is 0 if it is none."""
    found = re.fullmatch(r"(\d+\.?\d*)([kmgtKMGT]?)", text)
    return float(found[1]) * _UNITS[found[2]] if found else 0


class SiteNames:
    """The site's parallel environments and resources, from the user's options or else from `qconf`."""

    def __init__(self, options: Mapping[str, str]) -> None:
        self._options = options

    @functools.cached_property
    def consumption(self) -> dict[str, str]:
        """For each resource that a job may ask for: "YES" if it is counted by slot, "NO" if not at all, or "JOB"."""
        rows = [line.split() for line in _qconf("-sc").splitlines() if not line.startswith("#")]
        return {row[0]: row[5] for row in rows if len(row) > 5 and row[4] != "NO"}

    @functools.cached_property
    def parallel_environments(self) -> list[str]:
        """Those that keep a job's slots on one node."""
        if name := self._options.get("parallel_environment"):
            return [name]
        names = [
            name for name in _qconf("-spl").split() if re.search(r"allocation_rule\s+\$pe_slots", _qconf("-sp", name))
        ]
        return sorted(names, key=[*_PARALLEL_NAMES, *names].index)

    @functools.cached_property
    def memory(self) -> list[str]:
        """All that the site counts, since a job has the least of them. If it counts none, the node's free memory."""
        if name := self._options.get("memory_resource"):
            return [name]
        return self._counted(_MEMORY_NAMES) or ["mem_free"]

    @functools.cached_property
    def gpu(self) -> list[str]:
        if name := self._options.get("gpu_resource"):
            return [name]
        return self._counted(_GPU_NAMES)[:1]

    def ways(self, totals: Totals, users: Words) -> list[Way]:
        """List a way for each parallel environment. The user's arguments win, unless they give a task too little."""
        slots, environments = int(totals["CPU"]), self.parallel_environments if totals["CPU"] > 1 else []
        if "-pe" in users[:-2]:
            at = users.index("-pe")
            environments, slots = [users[at + 1]], max(slots, int(amount_in(users[at + 2].partition("-")[0])))
            users = users[:at] + users[at + 3 :]
        if "-soft" in users:
            users = (*users, "-hard")
        if slots > 1 and not environments:
            raise ResourceError(
                "found no parallel environment of Grid Engine's that keeps a job on one node, which a task with "
                "several CPUs needs. Pass parallel_environment= with one of those that `qconf -spl` lists."
            )
        words, expected = (
            (*users, *self._requests(totals, slots, resources_in(users))),
            {**totals, "CPU": slots},
        )
        return [Way((*words, "-pe", name, str(slots)), expected) for name in environments] or [Way(words, expected)]

    def _requests(self, totals: Totals, slots: int, users: Mapping[str, str]) -> list[str]:
        if "GPU" in totals and not self.gpu:
            raise ResourceError(
                "found no resource of Grid Engine's that counts GPUs. Pass gpu_resource= with one of those that "
                "`qconf -sc` lists."
            )
        words = []
        for resource in sorted(totals.keys() - {"CPU"}):
            for name in {"memory": self.memory, "GPU": self.gpu}.get(resource, [resource]):
                # Limits such as h_vmem are multiplied by the slots, even where they are not counted.
                is_by_slot = self.consumption.get(name) == "YES" or name.startswith(("h_", "s_"))
                amount = totals[resource] / slots if is_by_slot else totals[resource]
                if amount_in(users.get(name, "")) < amount:
                    value = f"{math.ceil(amount / _UNITS['M'])}M" if resource == "memory" else math.ceil(amount)
                    words += ["-l", f"{name}={value}"]
        return words

    def _counted(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if self.consumption.get(name, "NO") != "NO"]


def _qconf(*options: str) -> str:
    """Return what `qconf` prints, or nothing where the site does not let users run it."""
    with contextlib.suppress(Refused):
        return run("qconf", *options)
    return ""
