"""From a task's request to the kind of job that runs it."""

import contextlib
import dataclasses
import functools
import math
import os
import re
import threading
import time
from collections.abc import Mapping

from ...errors import BackendError, ResourceError
from ...work.resources import describe
from ..common.spool.job import LEAST_CPU
from . import commands, gres
from .commands import Partition, Refused
from .options import SbatchArguments, SlurmOptions, time_argument

# A supervisor and its child need a good part of this themselves.
_LEAST_MEMORY = 256 << 20
# How much more than it asked for a task may be given, so that it can share a shape.
_NEAR = 1.5
_MOST_PER_GPU = 8
_EXACT = ("CPU", "GPU")
_UNITS = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}
_NOBODYS_JOBS = re.compile(r"invalid account|account not permitted|fatal|cannot run sbatch", re.IGNORECASE)
_WRONG_OPTION = re.compile(r"invalid (partition|qos|--)|option|unable to open|permission denied", re.IGNORECASE)
_REFUSAL_SECONDS = 60


@dataclasses.dataclass(eq=False)
class Shape:
    """A kind of job. Its jobs may differ in length."""

    name: str
    # What each job is given at least, under farcall's names.
    totals: Mapping[str, float]
    further: SbatchArguments
    partition: Partition
    # The time limit of a job that asks for none, and the most that one may ask for.
    default_time: float
    longest_time: float
    # What its last two jobs took to start, where that was much of their time.
    slow_starts: tuple[float, float] = (0, 0)
    limited_by: str = "PartitionTimeLimit"
    # The least of each resource that its tasks ask for.
    least: Mapping[str, float] = dataclasses.field(default_factory=dict)
    _refusal: tuple[float, str] = (-math.inf, "")

    def __str__(self) -> str:
        return f"{{{describe(sorted(self.totals.items()))}}}"

    @property
    def refusal(self) -> str:
        """Why SLURM lately would not run such a job."""
        return self._refusal[1] if time.monotonic() < self._refusal[0] else ""

    @property
    def longest_task(self) -> float:
        return self.longest_time - min(self.slow_starts)

    def refuse(self, words: str) -> None:
        self._refusal = time.monotonic() + _REFUSAL_SECONDS, f"SLURM refuses a job for {self}: {words}"

    def slots(self, totals: Mapping[str, float]) -> int:
        """How many of its smallest batches fit these."""
        least = {**self.least, "CPU": max(self.least.get("CPU", 1), LEAST_CPU)}
        return max(1, min(int(totals[name] / amount + 1e-9) for name, amount in least.items()))

    def time_for(self, seconds: float) -> float:
        """The limit of a job for tasks of this length, with room for its start and for a slower node."""
        seconds += max(self.slow_starts)
        if self.default_time >= 1.25 * seconds + 60 * bool(seconds):
            return self.default_time
        return min(60 * math.ceil(seconds / 30 + 2), self.longest_time)

    def arguments(self, lifetime: float) -> list[str]:
        """The user's own come after farcall's, and win, unless they would give a task less than it asked for."""
        further, cpus = self.further, int(self.totals["CPU"])
        words = ["--job-name=farcall", "--nodes=1", "--ntasks=1", f"--cpus-per-task={cpus}", *further.words]
        if (theirs := further.get("cpus-per-task")) and theirs.isdecimal() and int(theirs) < cpus:
            words.append(f"--cpus-per-task={cpus}")
        if lifetime != self.default_time:
            words.append(time_argument(lifetime))
        return [*words, *self._memory(), *gres.arguments(self.totals, further)]

    def _memory(self) -> list[str]:
        needed, totals = self.totals.get("memory", 0), self.totals
        for option, count in ("mem", 1), ("mem-per-cpu", totals["CPU"]), ("mem-per-gpu", totals.get("GPU", 1)):
            if found := re.fullmatch(r"(\d+)([KMGT]?)B?", (self.further.get(option) or "").upper()):
                enough = not int(found[1]) or int(found[1]) * _UNITS[found[2] or "M"] * count >= needed
                return [] if enough else [f"--{option}={math.ceil(needed / count / _UNITS['M'])}M"]
        whole = self.partition.gives_whole_nodes or "--exclusive" in self.further.words
        if whole and needed <= self.partition.least_memory:
            return ["--mem=0"]  # All of the node's, or the job could not use its CPUs.
        return [f"--mem={needed / _UNITS['M']:.0f}M"] if needed else []


class Shapes:
    """Asks SLURM once about each new shape. Safe from any thread."""

    def __init__(self, options: SlurmOptions, script: str) -> None:
        self._options, self._script = options, script
        self._lock = threading.Lock()
        self.by_name: dict[str, Shape] = {}
        self._partitions: dict[str, Partition] = {}
        self._remembered = functools.lru_cache(4096)(self._find)

    def check_options(self) -> None:
        """Refuse what is wrong whatever the tasks ask for."""
        if isinstance(self._options.sbatch, SbatchArguments):
            try:
                commands.try_out([*self._options.arguments_for({}).words, self._script])
            except Refused as refusal:
                if not refusal.will_pass and (is_for_all_jobs(str(refusal)) or _WRONG_OPTION.search(str(refusal))):
                    raise BackendError(f"SLURM refuses this executor's jobs: {refusal}") from None

    def of(self, request: Mapping[str, float], duration: float = 0) -> Shape:
        """Raises `ResourceError` if there is none that SLURM would start."""
        shape = self._remembered(tuple(sorted(request.items())))
        if shape.refusal:
            raise ResourceError(shape.refusal)
        if duration and duration >= shape.longest_task:
            fixed = _stated_time(shape.further)
            raise ResourceError(
                f"a task with a duration of {duration:g} s can never fit a job of {shape.longest_time:g} s, which is "
                + ("the time= of this executor" if fixed else f"the most that SLURM allows ({shape.limited_by})")
                + f", and of which its start takes {min(shape.slow_starts):.0f} s" * all(shape.slow_starts)
                + ". Allow longer jobs, or leave out duration= and have the task call farcall.checkpoint."
            )
        return shape

    def most_memory(self, request: Mapping[str, float]) -> float:
        """Of the largest node that such a request may get. It does not ask SLURM."""
        partitions = list(self._partitions.values())
        if isinstance(self._options.sbatch, SbatchArguments):
            partitions = self._listed(self._options.arguments_for(request)) or partitions
        return max((partition.most_memory for partition in partitions), default=math.inf)

    def _find(self, amounts: tuple[tuple[str, float], ...]) -> Shape:
        request = dict(amounts)
        for name in request.keys() - {"memory", *_EXACT}:
            if not re.fullmatch(r"\w[\w.-]*(:\w[\w.-]*)?", name):
                raise ResourceError(f"{name!r} cannot be the name of a SLURM gres")
        further, exact = self._options.arguments_for(request), _whole(request)
        # A device that tasks share needs CPUs and memory for them all.
        sharers = min(int(1 / request.get("GPU", 1) + 1e-9), _MOST_PER_GPU) or 1
        shared = _whole({name: amount * sharers for name, amount in request.items()})
        with self._lock:
            alike = [s for s in self.by_name.values() if s.further == further and s.totals.keys() == exact.keys()]
            shape = next((s for s in alike if _covers(s.totals, shared) or _covers(s.totals, exact)), None)
            if not shape:
                # The first request is taken at its word. Once a near one follows, more are likely to.
                varies = any(_covers(shared, s.totals) for s in alike)
                choices = [_rounded(shared, steps) for steps in (2, 16) if varies] + [shared, exact]
                shape = self._first_accepted([t for n, t in enumerate(choices) if t not in choices[:n]], further)
            shape.least = {name: min(amount, shape.least.get(name, amount)) for name, amount in request.items()}
        return shape

    def _first_accepted(self, choices: list[dict[str, float]], further: SbatchArguments) -> Shape:
        if not self._partitions:
            with contextlib.suppress(Refused):
                self._partitions = commands.partitions()
        for totals in choices:
            shape = self._shape(totals, further, "")
            try:
                shape = self._shape(
                    totals, further, commands.try_out([*shape.arguments(shape.default_time), self._script])
                )
            except Refused as refusal:
                if is_for_all_jobs(str(refusal)):
                    raise BackendError(f"SLURM refuses this executor's jobs: {refusal}") from None
                if not refusal.will_pass:
                    shape.refuse(str(refusal))
                    continue
            break
        else:
            raise ResourceError(shape.refusal)
        self.by_name[shape.name] = shape
        return shape

    def _shape(self, totals: Mapping[str, float], further: SbatchArguments, chosen: str) -> Shape:
        listed = self._listed(further)
        partition = self._partitions.get(chosen) or (listed[0] if listed else Partition())
        longest = max(each.longest_time for each in [partition, *listed[1:]])
        stated = _stated_time(further)
        return Shape(
            str(len(self.by_name)), totals, further, partition, stated or partition.default_time, stated or longest
        )

    def _listed(self, further: SbatchArguments) -> list[Partition]:
        names = further.get("partition") or os.environ.get("SBATCH_PARTITION", "")
        return [self._partitions[name] for name in names.split(",") if name in self._partitions]


def is_for_all_jobs(refusal: str) -> bool:
    return bool(_NOBODYS_JOBS.search(refusal))


def _stated_time(further: SbatchArguments) -> float | None:
    stated = commands.parse_time(further.get("time") or os.environ.get("SBATCH_TIMELIMIT", ""))
    return 60 * math.ceil(stated / 60) if stated and stated < math.inf else stated


def _whole(request: Mapping[str, float]) -> dict[str, float]:
    """In amounts that SLURM can give."""
    totals: dict[str, float] = {name: max(1, math.ceil(amount - 1e-9)) for name, amount in request.items()}
    if "memory" in totals:
        totals["memory"] = max(_LEAST_MEMORY, math.ceil(totals["memory"] / _UNITS["M"]) * _UNITS["M"])
    return totals


def _covers(totals: Mapping[str, float], request: Mapping[str, float]) -> bool:
    return all(need <= totals[name] <= need * (1 if name in _EXACT else _NEAR) for name, need in request.items())


def _rounded(totals: Mapping[str, float], steps: int) -> dict[str, float]:
    """Each amount up to the next of `steps` steps between two powers of two."""
    units = {name: max(1, 2 ** (int(amount).bit_length() - 1) // steps) for name, amount in totals.items()}
    units |= dict.fromkeys(_EXACT, 1)
    return {name: math.ceil(amount / units[name]) * units[name] for name, amount in totals.items()}
