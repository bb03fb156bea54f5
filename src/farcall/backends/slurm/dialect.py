"""SLURM's commands, and what their answers mean."""

import contextlib
import math
import os
import re
import time
from collections.abc import Collection, Mapping, Sequence

from ...errors import BackendError
from ...system.job_time import job_time
from ...system.machine import visible_gpus
from ..common.pool.commands import parse_time
from ..common.pool.dialect import (
    Allocation,
    JobState,
    Listing,
    Obstacle,
    Refused,
    SiteDialect,
    Submission,
    Totals,
    Way,
    Words,
)
from . import requests
from .arguments import SbatchArguments
from .limits import PendingJobs, may_submit_nothing
from .nodes import NodeTable
from .programs import obstacle_in, run

_STATES = {
    "PENDING REQUEUED REQUEUE_HOLD REQUEUE_FED RESV_DEL_HOLD": JobState.QUEUED,
    "SUSPENDED STOPPED": JobState.SUSPENDED,
    "COMPLETING STAGE_OUT": JobState.ENDING,
    "COMPLETED": JobState.COMPLETED,
    "CANCELLED": JobState.CANCELLED,
    "PREEMPTED": JobState.PREEMPTED,
    "TIMEOUT": JobState.TIMEOUT,
    "OUT_OF_MEMORY": JobState.OUT_OF_MEMORY,
    "NODE_FAIL BOOT_FAIL": JobState.NODE_FAILED,
    "FAILED DEADLINE REVOKED": JobState.FAILED,
}
_WRONG_OPTION = re.compile(r"invalid (partition|qos|--)|option|unable to open|permission denied", re.IGNORECASE)
# What precedes these in a log differs between versions.
_KILLED_FOR_MEMORY = re.compile(r"error:.*(exceeded.* memory limit|oom[-_]kill|out of memory)", re.IGNORECASE)
_SIGNALLED = re.compile(r"\*\*\* JOB \d+ ON \S+ CANCELLED AT \S+(?: DUE TO (TIME LIMIT|PREEMPTION|NODE FAILURE))?")
_CAUSES = {"TIME LIMIT": JobState.TIMEOUT, "PREEMPTION": JobState.PREEMPTED, "NODE FAILURE": JobState.NODE_FAILED}


class Slurm(SiteDialect):
    """The dialect that submits, lists and cancels the pool's jobs with `sbatch`, `squeue` and `scancel`."""

    name = "SLURM"
    programs = ("sbatch", "squeue", "scancel")

    def __init__(self, folder: str, options: Mapping[str, str] | None = None) -> None:
        super().__init__(folder, options)
        self._nodes, self._pending = NodeTable(), PendingJobs()
        # For the user's arguments: the partitions that a job goes to, and whether it gets a whole node there.
        self._landings: dict[Words, tuple[str | None, bool]] = {}

    def users_words(self, partition: str | None, account: str | None, time: float | None, more: Sequence[str]) -> Words:
        if "," in (os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS", "")):
            raise BackendError("SBATCH_CLUSTERS or SLURM_CLUSTERS names several clusters, and a run needs just one")
        values = {"partition": partition, "account": account, "time": time and _minutes(time)}
        return (*(f"--{name}={value}" for name, value in values.items() if value), *SbatchArguments.checked(more).words)

    def stated_time(self, users: Words) -> float | None:
        if (seconds := parse_time(SbatchArguments(users).get("time") or "")) is None:
            return None
        return 60 * math.ceil(seconds / 60) if 0 < seconds < math.inf else math.inf

    def check(self, users: Words) -> None:
        try:
            self._test("--time=1", *users)
        except Refused as refusal:
            if refusal.obstacle is Obstacle.THIS_REQUEST and _WRONG_OPTION.search(str(refusal)):
                refusal.obstacle = Obstacle.EVERY_JOB
            raise

    def ways(self, totals: Totals, users: Words) -> list[Way]:
        if users not in self._landings:
            self._landings[users] = self._find_landing(SbatchArguments(users))
        partitions, is_whole = self._landings[users]
        nodes = self._nodes.of(partitions)
        default_memory = self._nodes.default_memory(nodes[0].partition) if nodes else (math.inf, math.inf)
        return requests.ways(totals, SbatchArguments(users), nodes, is_whole, default_memory)

    def try_out(self, way: Way, lifetime: float) -> None:
        named = SbatchArguments(way.words).get("partition")
        try:
            chosen, _ = self._test(*way.words, f"--time={_minutes(lifetime)}")
        except Refused as refusal:
            if "node configuration is not available" in str(refusal):
                # The test counts only the nodes that are available now. A real submission counts them all.
                self._nodes.read()
                if any(node.holds(way.totals) and not node.is_available for node in self._nodes.of(named)):
                    refusal.obstacle = Obstacle.NOT_NOW
            raise
        # By default `sbatch` takes a job that is too long for its partition, and it then never starts.
        nodes = self._nodes.of(named if chosen in (named or "").split(",") else chosen)
        if lifetime > (longest := max((node.longest_time for node in nodes), default=math.inf)):
            raise Refused("PartitionTimeLimit", Obstacle.TOO_LONG, longest)

    def submit(self, jobs: Submission) -> dict[str, str]:
        words = [*jobs.way.words, f"--time={_minutes(jobs.lifetime)}", "--chdir=/", "--ignore-pbs"]
        if jobs.runs_the_script:
            # "singleton" waits for the user's earlier jobs of the same name.
            name = os.path.basename(self.folder)
            words += [f"--job-name={name}", "--dependency=singleton", "--requeue", "--open-mode=truncate"]
        else:
            words.append("--no-requeue")
        if jobs.excluded_nodes:
            nodes = filter(None, [SbatchArguments(jobs.way.words).get("exclude"), *jobs.excluded_nodes])
            words.append(f"--exclude={','.join(nodes)}")
        # In a path with a backslash SLURM fills in no pattern, so the jobs of an array could not have a log each.
        has_backslash = "\\" in jobs.log
        log, suffixes = jobs.log.replace("\\", "\\\\") if has_backslash else jobs.log.replace("%", "%%"), [""]
        if jobs.size > 1 and not has_backslash:
            log, suffixes = f"{log}_%a", [f"_{index}" for index in range(jobs.size)]
            words.append(f"--array=0-{jobs.size - 1}")
        text = run(
            "sbatch", "--parsable", *words, f"--output={log}", f"--error={log}", self.script, jobs.brief.encode()
        )
        if not (found := re.search(r"^(?:Submitted batch job )?(\d+)(;.*)?$", text, re.MULTILINE)):
            raise Refused(f"sbatch gave no job id: {text.strip()}", obstacle_in(text))
        return {found[1] + suffix: jobs.log + suffix for suffix in suffixes}

    def jobs(self) -> dict[str, Listing]:
        """List the run's jobs, which are known by their script, with those that ended lately."""
        text = _squeue(f"--user={os.getuid()}", "--array", "--states=all", "--format=%i|%T|%r|%l|%L|%N|%o")
        self._pending.note(
            user_runs_jobs=bool(re.search(r"^[\d_+]+\|(RUNNING|COMPLETING|SUSPENDED)", text, re.MULTILINE))
        )
        listings = {}
        row = r"^([\d_]+)" + r"\|([^|\n]*)" * 5 + re.escape(f"|{self.script}")
        for job, word, reason, limit, left, node in re.findall(row, text, re.MULTILINE):
            state = next((state for words, state in _STATES.items() if word in words.split()), JobState.RUNNING)
            refusal = self._pending.refusal(job, reason, self._nodes) if state is JobState.QUEUED else None
            listings[job] = Listing(
                state, reason.removeprefix("None"), node, parse_time(limit), parse_time(left), refusal
            )
        return listings

    def cancel(self, jobs: Collection[str]) -> None:
        run("scancel", "--quiet", *jobs)

    def may_submit_later(self, way: Way, refusal: Refused) -> bool:
        if re.search(r"Grp|PerAccount|MaxJobCount", str(refusal)):  # The jobs that count are also other users'.
            return not may_submit_nothing(SbatchArguments(way.words).get("account"))
        return bool(re.search(r"^\d", _squeue(f"--user={os.getuid()}", "--format=%i"), re.MULTILINE))

    def ending_in(self, log: str) -> JobState | None:
        """Read the log, because `squeue` may only say FAILED, and `sacct` be disabled."""
        signalled = _SIGNALLED.search(log)
        if signalled and signalled[1]:
            return _CAUSES[signalled[1]]
        # A kill for memory is logged as a cancellation too.
        if _KILLED_FOR_MEMORY.search(log):
            return JobState.OUT_OF_MEMORY
        return JobState.CANCELLED if signalled else None

    def most_memory(self, users: Words | None) -> float:
        nodes = self._nodes.of(self._landings[users][0]) if users in self._landings else []
        return max((node.totals["memory"] for node in nodes or self._nodes.kinds), default=math.inf)

    def facts(self) -> dict[str, str]:
        facts = {"version": run("sbatch", "--version").strip()}
        for partitions, is_whole in self._landings.values():
            facts |= {"partition": partitions or "the default one", "whole nodes": "yes" if is_whole else "no"}
        return facts

    def allocation(self, expected: Totals) -> Allocation:
        env = os.environ
        job = env["SLURM_JOB_ID"]
        if "SLURM_ARRAY_TASK_ID" in env:
            job = f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
        cpus = int(env.get("SLURM_CPUS_ON_NODE", 0))
        mebibytes = int(env.get("SLURM_MEM_PER_NODE", 0)) or int(env.get("SLURM_MEM_PER_CPU", 0)) * cpus
        totals = {name: amount for name, amount in [("CPU", cpus), ("memory", mebibytes << 20)] if amount}
        if (devices := visible_gpus()) is not None:
            totals["GPU"] = len(devices)
        elif "SLURM_GPUS_ON_NODE" in env:
            totals["GPU"] = int(env["SLURM_GPUS_ON_NODE"])
        return Allocation(
            job, env["SLURMD_NODENAME"], totals, float(env.get("SLURM_JOB_END_TIME", "inf")) - time.time()
        )

    def ask_time_left(self) -> float:
        if "SLURM_JOB_END_TIME" in os.environ:  # It is set from version 23.02.
            return math.inf
        seconds_left, _ = job_time() or (math.inf, math.inf)
        return seconds_left

    def _test(self, *words: str) -> tuple[str | None, int]:
        """Return the partition in which such a job would run and the CPUs that it would get, if SLURM says."""
        text = run("sbatch", "--test-only", *words, self.script)
        partition, cpus = re.search(r" in partition (\S+)", text), re.search(r" using (\d+) processors", text)
        return partition and partition[1], int(cpus[1]) if cpus else 0

    def _find_landing(self, users: SbatchArguments) -> tuple[str | None, bool]:
        self._nodes.read()
        partitions, cpus = users.get("partition"), 0
        with contextlib.suppress(Refused):
            chosen, cpus = self._test("--time=1", *users.without("cpus-per-task").words)
            partitions = partitions or chosen
        nodes = self._nodes.of(partitions)
        # A site can give whole nodes in many ways, which all show in the CPUs that the smallest job would get.
        if "--exclusive" in users.words or any(2 < node.totals["CPU"] == cpus for node in nodes):
            return partitions, True
        return partitions, bool(nodes) and all(self._nodes.is_exclusive(node.partition) for node in nodes)


def _squeue(*options: str) -> str:
    return run("squeue", "--noheader", "--all", *options)


def _minutes(seconds: float) -> str:
    return str(math.ceil(seconds / 60)) if seconds < math.inf else "UNLIMITED"
