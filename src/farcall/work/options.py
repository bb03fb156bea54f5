"""This module defines the options with which tasks run."""

from typing import TYPE_CHECKING, Any, NamedTuple

from ..protocol.resources import Amounts
from .environment import WorkerEnvironment

if TYPE_CHECKING:
    from .limits import Concurrency, Rate

_ONE_CPU: Amounts = (("CPU", 1.0),)


class TaskOptions(NamedTuple):
    """Task options are all that the tasks of one batch must have in common. Most come from `Executor.options`."""

    resources: Amounts = _ONE_CPU
    retries: int = 0
    timeout: float | None = None
    fresh: bool = False
    # The pickled classes of the exceptions that `retries` covers, if not all; and the pause before the first retry.
    retry_on: bytes = b""
    backoff: float = 0
    # The pickled function that gives each pause instead, if there is one.
    backoff_function: bytes = b""
    # The limits that these tasks share with others: how many may run at once, and how many may start in what time.
    # Each call of `options` on the way to their executor may have added one, and all hold.
    concurrencies: "tuple[Concurrency, ...]" = ()
    rates: "tuple[Rate, ...]" = ()
    return_exceptions: bool = False
    # The seconds that a task needs on one worker, if the user has said.
    duration: float = 0
    # With a journal: whether an earlier result may be taken, and whether the files that it depends on count.
    reuse: bool = True
    check_files: bool = True
    # For libraries that start threads, if the task has stated its CPUs. Its request may come to hold more.
    threads: int = 0
    # How many processes run the task at once, and how many nodes it has. Each is 0 unless the user has said.
    ranks: int = 0
    nodes: int = 0
    # The client's code and surroundings, as they were when the task was submitted.
    environment: WorkerEnvironment | None = None
    # An errand is a task that farcall runs for itself. This then holds its inputs, which equal no others, so that it
    # has a batch of its own.
    errand: Any = None

    @property
    def is_limited(self) -> bool:
        return bool(self.concurrencies or self.rates)

    @property
    def may_share_a_process(self) -> bool:
        """This says whether such tasks run side by side in one process. Those that state `resources` do not."""
        needs_its_own = self.threads or self.fresh or self.ranks or self.nodes or self.errand
        return bool(self.concurrencies) and self.resources == _ONE_CPU and not needs_its_own
