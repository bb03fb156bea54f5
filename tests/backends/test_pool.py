"""The parts of the pool of jobs, and of its dialects, that need no scheduler."""

import collections
import math
import time

import pytest

from farcall.backends.common.pool import endings
from farcall.backends.common.pool.dialect import JobState, Tempo, Way
from farcall.backends.common.pool.shapes import Shape
from farcall.backends.common.pool.sizing import JobNeed, Load
from farcall.backends.common.pool.worker import idle_seconds
from farcall.backends.slurm.dialect import Slurm


@pytest.mark.parametrize(
    ("stated", "queue_wait", "idle"), [(None, 2, 60), (None, 240, 240), (None, 9000, 600), (5, 240, 5)]
)
def test_the_idle_time_follows_the_wait_in_the_queue_within_bounds(stated, queue_wait, idle):
    assert idle_seconds(stated, queue_wait) == idle


@pytest.mark.parametrize("prefix", ["slurmstepd: ", "slurmstepd-one: ", "[2025-09-01T10:00:00.000] ", ""])
@pytest.mark.parametrize(
    ("lines", "state"),
    [
        (
            ["Job 7 exceeded memory limit (4 > 3), being killed", "*** JOB 7 ON one CANCELLED AT 10:00 ***"],
            "OUT_OF_MEMORY",
        ),
        (
            ["Detected 1 oom_kill event in StepId=7.batch. Some of the step tasks have been OOM Killed."],
            "OUT_OF_MEMORY",
        ),
        (["Detected 1 oom-kill event(s)", "*** JOB 7 ON one CANCELLED AT 10:00 DUE TO TIME LIMIT ***"], "TIMEOUT"),
        (["*** JOB 7 ON one CANCELLED AT 10:00 DUE to SIGNAL Terminated ***"], "CANCELLED"),
        (["*** JOB 7 ON one CANCELLED AT 10:00 DUE TO PREEMPTION ***"], "PREEMPTED"),
    ],
)
def test_a_log_tells_how_a_slurm_job_ended_whatever_its_lines_start_with(prefix, lines, state):
    assert Slurm("/run").ending_in("\n".join(f"{prefix}error: {line}" for line in lines)) is JobState[state]


@pytest.mark.parametrize(
    ("learned", "needs", "minutes"),
    [
        ({}, 1, 10),
        ({"waits": [1200]}, 1, 80),
        ({"in_use_since": -3600}, 1, 60),
        ({"in_use_since": -86400}, 1, 240),
        ({"cut_after": 100}, 0, math.inf),
        ({"cut_after": 100}, 1200, math.inf),
        ({"cut_after": 100, "durations": [1200]}, 1200, 34),
    ],
)
def test_the_length_of_a_job_follows_what_was_learned(monkeypatch, learned, needs, minutes):
    monkeypatch.setattr(time, "monotonic", lambda: 0)
    shape = Shape("0", {"CPU": 1}, (), collections.deque([Way((), {"CPU": 1})]), **learned)
    load = Load(batches=1, seconds=needs, needs=needs, is_unmeasured=not needs)
    assert JobNeed(shape, [], [], load, 60, Tempo()).lifetime() == 60 * minutes


def test_the_first_line_of_a_loss_stands_alone_as_a_warning():
    error = endings.loss("SLURM job 9", "job 9 on one", JobState.FAILED, 60, 0, "Killed")
    assert str(error).splitlines() == ["SLURM job 9 failed", "Its last lines of log:", "Killed"]
