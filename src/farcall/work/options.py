"""This module defines the options with which tasks run."""

from typing import Any, NamedTuple

from ..protocol.resources import Amounts
from .environment import WorkerEnvironment


class TaskOptions(NamedTuple):
    """Task options are all that the tasks of one batch must have in common. Most come from `Executor.options`."""

    resources: Amounts = (("CPU", 1.0),)
    retries: int = 0
    timeout: float | None = None
    fresh: bool = False
    # The pickled classes of the exceptions that `retries` covers, if not all; and the pause before the first retry.
    retry_on: bytes = b""
    backoff: float = 0
    return_exceptions: bool = False
    # The seconds that a task needs on one worker, if the user has said.
    duration: float = 0
    # With a journal: whether an earlier result may be taken, and whether the files that it depends on count.
    reuse: bool = True
    check_files: bool = True
    # For libraries that start threads, if the task has stated its CPUs. Its request may come to hold more.
    threads: int = 0
    # The client's code and surroundings, as they were when the task was submitted.
    environment: WorkerEnvironment | None = None
    # An errand is a task that farcall runs for itself. This then holds its inputs, which equal no others, so that it
    # has a batch of its own.
    errand: Any = None
