"""Grid Engine's commands, and what their answers mean."""

import contextlib
import getpass
import math
import os
import re
import shlex
import signal
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from xml.etree import ElementTree

from ...errors import BackendError
from ...system.machine import visible_gpus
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
from .inside import choose_gpus, exported_variables
from .programs import run
from .requests import SiteNames, amount_in, checked, resources_in, without

# The first that has a letter of a job's state counts. A job that has none of them is queued.
_STATES = {"E": JobState.FAILED, "d": JobState.ENDING, "sST": JobState.SUSPENDED, "rt": JobState.RUNNING}
# With -notify, SIGUSR2 comes before a kill. SIGXCPU says that the job has passed s_vmem.
_WARNINGS = {"SIGUSR2": JobState.CANCELLED, "SIGTERM": JobState.CANCELLED, "SIGXCPU": JobState.OUT_OF_MEMORY}


class GridEngine(SiteDialect):
    """The dialect that submits, lists and cancels the pool's jobs with `qsub`, `qstat` and `qdel`."""

    name = "Grid Engine"
    programs = ("qsub", "qstat", "qdel")
    own_options = ("parallel_environment", "memory_resource", "gpu_resource")
    warnings = tuple(_WARNINGS)

    def __init__(self, folder: str, options: Mapping[str, str] | None = None) -> None:
        super().__init__(folder, options)
        self._job_name, self._names, self._most_memory = os.path.basename(folder), SiteNames(self.options), math.inf
        self._reported: dict[str, bool] = {}
        self._made_at = time.monotonic()

    def users_words(self, partition: str | None, account: str | None, time: float | None, more: Sequence[str]) -> Words:
        values = {"-q": partition, "-A": account, "-l": time and f"h_rt={_seconds_text(time)}"}
        return (*(word for option, value in values.items() if value for word in (option, value)), *checked(more))

    def stated_time(self, users: Words) -> float | None:
        resources = resources_in(users)
        return min((_seconds(resources[name]) for name in ("h_rt", "s_rt") if name in resources), default=None)

    def check(self, users: Words) -> None:
        run("qsub", *users, "-w", "v", self.script)

    def ways(self, totals: Totals, users: Words) -> list[Way]:
        if "memory" in totals and self._most_memory == math.inf:
            with contextlib.suppress(Refused):
                sizes = re.findall(r"'mem_total'>([^<]+)", run("qhost", "-xml"))
                self._most_memory = max(map(amount_in, sizes), default=0) or math.inf
        return self._names.ways(totals, users)

    def prepare(self) -> str:
        if found := re.search(r"\$(HOME|USER|JOB_ID|JOB_NAME|HOSTNAME|TASK_ID)", self.folder):
            raise BackendError(
                f"Grid Engine would replace the {found[0]} in {self.folder}. Pass another shared_folder=."
            )
        variables = Path(self.folder, "variables")
        variables.write_bytes(os.fsencode(exported_variables()))
        return f". {shlex.quote(str(variables))}; cd /"

    def try_out(self, way: Way, lifetime: float) -> None:
        # The check would refuse any amount of what nodes only report, such as free memory where that is not counted.
        reported = [name for name, value in resources_in(way.words).items() if self._is_only_reported(name, value)]
        if reported and way.totals.get("memory", 0) > self._most_memory:
            raise Refused("no node has so much memory", Obstacle.THIS_REQUEST)
        run("qsub", *without(way.words, reported), *self._time(lifetime), "-w", "v", self.script)

    def submit(self, jobs: Submission) -> dict[str, str]:
        words = [*jobs.way.words, *self._time(jobs.lifetime)]
        if jobs.excluded_nodes:
            allowed = resources_in(jobs.way.words)
            nodes = allowed.get("hostname") or allowed.get("h") or "*"
            words += ["-l", f"hostname=({nodes})&!({'|'.join(jobs.excluded_nodes)})", "-w", "e"]
        # The log is named relative to its folder, because -o gives a meaning to commas, colons and dollars.
        folder, log = os.path.split(jobs.log)
        suffixes = [""]
        if jobs.size > 1:
            log, suffixes = f"{log}.$TASK_ID", [f".{index + 1}" for index in range(jobs.size)]
            words += ["-t", f"1-{jobs.size}"]
        words += [
            "-N",
            self._job_name,
            "-wd",
            folder,
            "-o",
            log,
            *["-j", "y", "-S", "/bin/bash", "-b", "n", "-notify"],
            "-C",
            "",
        ]
        words += ["-r", "y", "-hold_jid", self._job_name] if jobs.runs_the_script else ["-r", "n"]
        text = run("qsub", "-terse", *words, self.script, jobs.brief.encode())
        if not (found := re.search(r"^(\d+)(\.\S+)?$", text, re.MULTILINE)):
            raise Refused(f"qsub gave no job id: {text.strip()}", Obstacle.THIS_REQUEST)
        return {found[1] + suffix: jobs.log + suffix for suffix in suffixes}

    def jobs(self) -> dict[str, Listing]:
        """List the run's jobs, which are known by their name. It deletes those in an error state, which would stay."""
        listings, reasons = {}, dict[str, str]()
        for entry in _users_jobs():
            if entry.findtext("JB_name") != self._job_name:
                continue
            number, task, letters = (entry.findtext(tag, "") for tag in ("JB_job_number", "tasks", "state"))
            state = next((state for signs, state in _STATES.items() if set(signs) & set(letters)), JobState.QUEUED)
            if state in (JobState.QUEUED, JobState.FAILED) and number not in reasons and len(reasons) < 3:
                reasons[number] = "it is held" if "h" in letters else _reason(number)
            limit = entry.findtext("hard_request[@name='h_rt']")
            listings[f"{number}.{task}" if task else number] = Listing(
                state,
                reason=reasons.get(number, "") if state is not JobState.RUNNING else "",
                node=entry.findtext("queue_name", "").partition("@")[2],
                lifetime=_seconds(limit) if limit else None,
            )
        if failed := [job for job, listing in listings.items() if listing.state is JobState.FAILED]:
            self.cancel(failed)
        return listings

    def cancel(self, jobs: Collection[str]) -> None:
        run("qdel", *jobs)

    def may_submit_later(self, way: Way, refusal: Refused) -> bool:
        return "per user" not in str(refusal) or bool(_users_jobs())

    def ending_in(self, log: str) -> JobState | None:
        return next((state for name, state in _WARNINGS.items() if f"the job got {name}" in log), None)

    def most_memory(self, users: Words | None) -> float:
        return self._most_memory

    def facts(self) -> dict[str, str]:
        names = self._names
        return {
            "version": run("qstat", "-help").partition("\n")[0],
            "parallel environments": ", ".join(names.parallel_environments) or "none found; pass parallel_environment=",
            "memory resources": ", ".join(names.memory),
            "GPU resource": ", ".join(names.gpu) or "none found; pass gpu_resource=",
        }

    def allocation(self, expected: Totals) -> Allocation:
        # SIGUSR1 comes both before a suspension and at s_rt. The job's own clock sees to the second.
        signal.signal(signal.SIGUSR1, lambda *_: None)
        totals = {"CPU": int(os.environ["NSLOTS"])}
        if "GPU" in expected:
            choose_gpus(int(expected["GPU"]))
            totals["GPU"] = len(visible_gpus() or ())
        job, task = os.environ["JOB_ID"], os.environ["SGE_TASK_ID"]
        return Allocation(job if task == "undefined" else f"{job}.{task}", os.environ["HOSTNAME"], totals)

    def ask_time_left(self) -> float:
        with contextlib.suppress(Refused):  # Not every site lets its nodes ask.
            limits = re.findall(r"\b[hs]_rt=([\d:]+)", run("qstat", "-j", os.environ["JOB_ID"]))
            return self._made_at + min(map(_seconds, limits), default=math.inf) - time.monotonic()
        return math.inf

    def _is_only_reported(self, name: str, value: str) -> bool:
        if name not in self._reported and self._names.consumption.get(name) == "NO":
            try:
                run("qsub", "-l", f"{name}={value}", "-w", "v", self.script)
                self._reported[name] = False
            except Refused as refusal:
                self._reported[name] = "unknown resource" in str(refusal)
        return self._reported.get(name, False)

    def _time(self, lifetime: float) -> list[str]:
        """Ask for both limits, so that the job goes to no queue in which either is shorter."""
        names = ["h_rt", "s_rt"] if "s_rt" in self._names.consumption else ["h_rt"]
        return ["-l", ",".join(f"{name}={_seconds_text(lifetime)}" for name in names)]


def _users_jobs() -> list[ElementTree.Element]:
    text = run("qstat", "-xml", "-r", "-g", "d", "-s", "prs", "-u", getpass.getuser())
    try:
        return list(ElementTree.fromstring(text[: text.rfind(">") + 1]).iter("job_list"))
    except ElementTree.ParseError:
        raise Refused(f"qstat gave no list of jobs: {text[:200]}") from None


def _reason(job: str) -> str:
    """Return why a job is in an error state, or else the first reason for which it waits."""
    with contextlib.suppress(Refused):
        if found := re.search(r"^(?:error reason[^:]*|scheduling info):\s*(.*)", run("qstat", "-j", job), re.MULTILINE):
            return "" if "turned off" in found[1] else found[1]
    return ""


def _seconds(text: str) -> float:
    """Read Grid Engine's spelling of a time: seconds, or hours, minutes and seconds between colons."""
    if not re.fullmatch(r"\d+|\d*:\d*:\d*", text):
        return math.inf
    return sum(int(part or 0) * 60**power for power, part in enumerate(reversed(text.split(":"))))


def _seconds_text(seconds: float) -> str:
    return str(math.ceil(seconds)) if seconds < math.inf else "INFINITY"
