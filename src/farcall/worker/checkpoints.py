"""`farcall.checkpoint` and `farcall.restore`, with which a task that is lost goes on from where it was.

They only find the running batch's `Saver`, which does the work. Payloads name this module, so it stays here.
"""

import os
from typing import Any, Protocol

from ..errors import FarcallError
from ..system.processes import at_fork

# This variable is set in every process that runs tasks, and so in every process that a task starts.
IN_A_TASK = "FARCALL_IN_A_TASK"


class StateKeeper(Protocol):
    """What these two functions need of the `Saver`, whose module a script need not import."""

    def offer(self, state: object) -> None: ...

    def restore(self, default: Any) -> Any: ...


# Set while a batch runs in this process.
keeper: StateKeeper | None = None
# Whether this is the very process that runs tasks, and not one that a task started.
runs_tasks = False


def checkpoint(state: object) -> None:
    """Say that the task could go on from `state`. It is saved now if that is worth it. Outside a task, do nothing."""
    if keeper:
        keeper.offer(state)
    else:
        _refuse_in_a_tasks_child("checkpoint")


def restore(default: Any = None) -> Any:
    """A copy of the state that an earlier attempt of this task saved last, or else `default`."""
    if keeper:
        return keeper.restore(default)
    _refuse_in_a_tasks_child("restore")
    return default


def _refuse_in_a_tasks_child(name: str) -> None:
    """A task has one checkpoint but may start many processes, and nothing says which of them it is for."""
    if not runs_tasks and IN_A_TASK in os.environ:
        raise FarcallError(
            f"farcall.{name} was called in a process that a task started, which has no checkpoint. "
            "Call farcall.restore in the task and pass the state on, "
            "and send each new state back to the task for farcall.checkpoint."
        )


def _forget_after_fork() -> None:
    global keeper, runs_tasks
    keeper, runs_tasks = None, False


at_fork(after_in_child=_forget_after_fork)
