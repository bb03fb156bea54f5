"""SLURM's commands, and what it prints. Jobs use this too, so it needs only the standard library."""

import math
import os
import re
import subprocess
from collections.abc import Iterable, Sequence
from typing import NamedTuple

SCRIPT = "job.sh"
_SECONDS = 25
# What would give a job the size of the one that submits it, or hide jobs from `squeue` and `scancel`.
_INHERITED = re.compile(
    r"SLURM_(?!CONF|CLUSTERS$|JWT$)|SLURMD_|SQUEUE_|SCANCEL_|SINFO_|SBATCH_WAIT$|(CUDA|ROCR)_VISIBLE_DEVICES$"
)
_PASSING = re.compile(
    r"timed out|unable to contact|temporarily|try again|connect(ion)? (failure|refused|reset)|zero bytes|standby"
    r"|communication|nodes are busy|node not available|partition not available|Submit\w*(Limit|Job)|MaxJobCount",
    re.IGNORECASE,
)
_OVER = "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED REVOKED TIMEOUT"
_TAIL_BYTES, _TAIL_LINES = 4096, 12
_MEMORY = re.compile(r"slurmstepd.*(exceeded.* memory limit|oom[-_]kill|out of memory)", re.IGNORECASE)
_SIGNAL = re.compile(r"\*\*\* JOB \d+ ON \S+ CANCELLED AT \S+(?: DUE TO (TIME LIMIT|PREEMPTION|NODE FAILURE))?")
_STATES = {"TIME LIMIT": "TIMEOUT", "PREEMPTION": "PREEMPTED", "NODE FAILURE": "NODE_FAIL", None: "CANCELLED"}


class Refused(Exception):
    """A command failed. Its text is SLURM's."""

    @property
    def will_pass(self) -> bool:
        text = str(self)
        # SLURM has one message for all the limits of an account, and may name the limit on another line.
        unnamed_limit = "job submit limit" in text and not re.search(r"\b(QOS|Assoc)[A-Z]|\bMax[A-Z]", text)
        return unnamed_limit or bool(_PASSING.search(text))


class Listing(NamedTuple):
    """What `squeue` says of a job."""

    state: str
    reason: str
    lifetime: float | None
    seconds_left: float | None
    node: str

    @property
    def is_over(self) -> bool:
        return self.state in _OVER.split()


class Partition(NamedTuple):
    default_time: float = math.inf
    longest_time: float = math.inf
    # Of its nodes.
    least_memory: float = 0
    most_memory: float = math.inf
    gives_whole_nodes: bool = False


def run(*command: str) -> str:
    """All that a command printed."""
    env = {name: value for name, value in os.environ.items() if not _INHERITED.match(name)}
    if "SLURM_JOB_ID" in os.environ:
        env.pop("TMPDIR", None)  # It may be this job's own, on this node alone.
    try:
        # In a session of its own, so that Ctrl-C cannot lose the id of a job that has just been submitted.
        ended = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env=env, timeout=_SECONDS, start_new_session=True
        )
    except subprocess.TimeoutExpired:
        raise Refused(f"{command[0]} timed out after {_SECONDS} s") from None
    except OSError as error:
        raise Refused(f"cannot run {command[0]}: {error}") from None
    text = os.fsdecode(ended.stdout + ended.stderr)
    if ended.returncode:
        raise Refused("; ".join(text.strip().splitlines()[-5:]) or f"{command[0]} gave status {ended.returncode}")
    return text


def submit(arguments: Sequence[str]) -> str:
    text = run("sbatch", "--parsable", *arguments)
    if not (found := re.search(r"^(?:Submitted batch job )?(\d+)(;.*)?$", text, re.MULTILINE)):
        raise Refused(f"sbatch gave no job id: {text.strip()}")
    return found[1]


def try_out(arguments: Sequence[str]) -> str:
    """The partition in which such a job would run, if SLURM says."""
    found = re.search(r" in partition (\S+)", run("sbatch", "--test-only", *arguments))
    return found[1] if found else ""


def jobs_of(folder: str) -> dict[str, Listing]:
    """A run's jobs, with those that ended lately. They are known by their script, which no other job can have."""
    options = "--noheader", "--all", "--array", "--states=all", f"--user={os.getuid()}", "--format=%i|%T|%r|%l|%L|%N|%o"
    row = r"^(\d+_\d+)" + r"\|([^|\n]*)" * 5 + re.escape(f"|{folder}/{SCRIPT}")
    return {
        job: Listing(state, reason, parse_time(limit), parse_time(left), node)
        for job, state, reason, limit, left, node in re.findall(row, run("squeue", *options), re.MULTILINE)
    }


def cancel(jobs: Iterable[str], *, only_queued: bool = False) -> None:
    if jobs := list(jobs):
        run("scancel", "--quiet", *["--state=PENDING"] * only_queued, *jobs)


def partitions() -> dict[str, Partition]:
    """By name. The default one is also under ""."""
    found: dict[str, Partition] = {}
    text = run("sinfo", "--noheader", "--all", "--exact", "--format=%P|%L|%l|%m|%h")
    rows = re.findall(r"^([^|\n]+)\|(.*)\|(.*)\|(\d+)\+?\|(.*)$", text, re.MULTILINE)
    for name, default, limit, _, sharing in rows:
        longest, sizes = parse_time(limit) or math.inf, [int(row[3]) << 20 for row in rows if row[0] == name]
        partition = Partition(parse_time(default) or longest, longest, min(sizes), max(sizes), sharing == "EXCLUSIVE")
        found[name.removesuffix("*")] = partition
        if name.endswith("*"):
            found[""] = partition
    return found


def end_of(log: str) -> str | None:
    """None if there is no such log."""
    try:
        with open(log, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
            return "\n".join(file.read(_TAIL_BYTES).decode(errors="replace").splitlines()[-_TAIL_LINES:])
    except OSError:
        return None


def state_in(log: str | None) -> str:
    """The state in which a job ends, if its log tells. `squeue` may only say FAILED, and `sacct` be disabled."""
    signalled = _SIGNAL.search(log or "")
    state = _STATES[signalled[1]] if signalled else ""
    # A kill for memory is logged as a cancellation too. One of a single process earlier does not explain a time-out.
    return "OUT_OF_MEMORY" if state in ("", "CANCELLED") and _MEMORY.search(log or "") else state


def parse_time(text: str) -> float | None:
    """The seconds in any of SLURM's spellings, in which a bare number is minutes. None if it is none of them."""
    if text.upper() in ("UNLIMITED", "INFINITE"):
        return math.inf
    if not (found := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)):
        return None
    parts = list(map(int, found[2].split(":")))
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    return int(found[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
