"""Telling the pending jobs that wait from those that never start. `sbatch` takes a job that is over a limit."""

import contextlib
import getpass
import math
import re
import time
from typing import NamedTuple

from ..common.pool.commands import parse_time
from ..common.pool.dialect import Obstacle, Refused
from .nodes import NodeTable
from .programs import obstacle_in, run, setting

# Not "InvalidAccount": a cluster without accounting gives that reason to jobs that do start.
_NEVER_STARTS = re.compile(
    r"PartitionConfig|BadConstraints|NeverSatisfied|InvalidQOS|NotAllowed|not.permitted|MaxMemPerLimit"
    r"|(QOS|Assoc)Max\w+Per(Job|Node)|QOSMin"
)
# These limits are on all that a user or a group has at once, so a job may be waiting for others to end.
_SHARED_LIMIT = re.compile(r"(QOS|Assoc)(Max\w+Per(User|Account)|Grp)")
_ALONE_SECONDS = 30
_UNITS = {"": 1, "K": 1 / 1024, "M": 1, "G": 1 << 10, "T": 1 << 20, "P": 1 << 30}


class _JobStanding(NamedTuple):
    """How a job stands to the limits of its partition, its QOS, its partition's QOS and its user's association."""

    # The greatest of the time limits that it is over. A smaller one may be overridden.
    longest_time: float | None = None
    # Whether it asks for more of something than a user or a group may have at once. None if no such limit shows.
    is_too_large: bool | None = None


class PendingJobs:
    """Judges the reasons that `squeue` gives. It looks up the limits once for each array that is held by one."""

    def __init__(self) -> None:
        self._standings: dict[str, _JobStanding] = {}
        self._alone_since = math.inf

    def note(self, *, user_runs_jobs: bool) -> None:
        self._alone_since = math.inf if user_runs_jobs else min(self._alone_since, time.monotonic())

    def refusal(self, job: str, reason: str, nodes: NodeTable) -> Refused | None:
        if obstacle_in(reason) is Obstacle.TOO_LONG:
            return Refused(reason, Obstacle.TOO_LONG, self._standing(job, nodes).longest_time)
        if _NEVER_STARTS.search(reason):
            return Refused(reason, Obstacle.EVERY_JOB if "account" in reason.lower() else Obstacle.THIS_REQUEST)
        if _SHARED_LIMIT.match(reason):
            is_too_large = self._standing(job, nodes).is_too_large
            if is_too_large is None and "PerUser" in reason:
                # The site hides its limits, but a user who runs nothing cannot be waiting for their own jobs.
                is_too_large = time.monotonic() > self._alone_since + _ALONE_SECONDS
            if is_too_large:
                return Refused(reason, Obstacle.THIS_REQUEST)
        return None

    def _standing(self, job: str, nodes: NodeTable) -> _JobStanding:
        if (array := job.partition("_")[0]) not in self._standings:
            self._standings[array] = _look_up(job, nodes)
        return self._standings[array]


def may_submit_nothing(account: str | None) -> bool:
    """Return whether an account's limit on the submitted jobs of all its users is zero."""
    accounts = [account] if account else [row[0] for row in _table("user", getpass.getuser(), "format=DefaultAccount")]
    return any(["0"] in _table("assoc", f"account={name}", "user=", "format=GrpSubmit") for name in accounts)


def _look_up(job: str, nodes: NodeTable) -> _JobStanding:
    try:
        details = run("scontrol", "show", "job", job)
    except Refused:
        return _JobStanding()
    partition, user = setting("Partition", details), getpass.getuser()
    names = ",".join(filter(None, [setting("QOS", details), nodes.qos(partition)]))
    of_qos = _table("qos", f"name={names}", "format=MaxWall,MaxTRESPU,MaxTRESPA,GrpTRES")
    of_user = _table("assoc", f"user={user}", f"account={setting('Account', details)}", "format=MaxWall,GrpTRES")
    lifetime = parse_time(setting("TimeLimit", details)) or math.inf
    walls = [parse_time(row[0]) or math.inf for row in of_qos + of_user]
    walls += [node.longest_time for node in nodes.of(partition)]
    asked = _amounts(setting("ReqTRES", details) or setting("TRES", details))
    caps = _caps(of_qos) + _caps(of_user)
    return _JobStanding(
        longest_time=max((wall for wall in walls if wall < lifetime), default=None),
        is_too_large=any(asked.get(name, 0) > most for name, most in caps) if caps else None,
    )


def _caps(rows: list[list[str]]) -> list[tuple[str, float]]:
    """List the limits in all columns but the first. One row may override another, so the larger of theirs counts."""
    caps: dict[tuple[int, str], float] = {}
    for row in rows:
        for column, cell in enumerate(row[1:]):
            for name, amount in _amounts(cell).items():
                caps[column, name] = max(amount, caps.get((column, name), 0))
    return [(name, amount) for (_, name), amount in caps.items()]


def _table(*query: str) -> list[list[str]]:
    with contextlib.suppress(Refused):
        return [line.split("|") for line in run("sacctmgr", "--noheader", "--parsable2", "show", *query).splitlines()]
    return []


def _amounts(listed: str) -> dict[str, float]:
    """Read a list such as "cpu=4,mem=10G,gres/gpu=1"."""
    found = re.findall(r"([^,=]+)=([\d.]+)([KMGTP]?)", listed)
    return {name: float(number) * _UNITS[unit] for name, number, unit in found}
