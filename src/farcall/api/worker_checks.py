"""Has a worker look at the files, variables and packages that the client cannot see for itself."""

import concurrent.futures
from collections.abc import Callable, Sequence
from typing import Any

from ..blobs.shelf import unhold
from ..driver.errands import frozen_call, new_errand
from ..driver.events import ErrandAdded
from ..driver.mailbox import Mailbox
from ..errors import BackendError
from ..planning.nodes import Task
from ..planning.pacing import Pace
from ..protocol.cells import Cell
from ..submitting.packer import Packer
from ..work.nodes import CallWork, Node
from ..work.setting import Setting
from ..worker.child.watching.present import look_on_a_worker

_PATIENCE = 0.2


class WorkerChecks:
    """`decode` rebuilds a cell. `has_stopped` says whether the run has been cut short."""

    def __init__(
        self, packer: Packer, mailbox: Mailbox, decode: Callable[[Cell], Any], has_stopped: Callable[[], bool]
    ) -> None:
        self._packer, self._mailbox, self._decode, self._has_stopped = packer, mailbox, decode, has_stopped

    def ask(self, node: Node, facts: Sequence[tuple[int, str, Any]]) -> Sequence[Any]:
        """Return the present states of the facts on a worker that could run these tasks. This waits for one."""
        setting, shelf = node.policy.group, self._packer.shelf
        assert isinstance(setting, Setting)
        call = self._packer.call(look_on_a_worker, (facts,), {}, setting)
        errand = frozen_call(Task((), node.policy, Pace(), CallWork(call, "")), 0, shelf)
        assert errand
        task = new_errand(node, 0, errand)
        task.policy = task.policy._replace(check_files=False, timeout=None, duration=0, fresh=False)
        future = task.work.future = concurrent.futures.Future()
        self._mailbox.post(ErrandAdded(task))
        while not concurrent.futures.wait([future], _PATIENCE).done:
            if self._has_stopped():
                raise BackendError("the run has stopped")
        if task.cause:
            raise task.cause.error
        states: Sequence[Any] = self._decode(unhold(task.work.value))
        return states
