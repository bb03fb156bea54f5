"""This module has a worker look at the files, variables and packages that the client cannot see for itself."""

import concurrent.futures
from collections.abc import Sequence
from typing import Any

from ..blobs.spill import load_cell
from ..driver.errands import frozen_call, new_errand
from ..driver.loop import Driver
from ..errors import BackendError
from ..submitting.packer import Packer
from ..work.nodes import Node, Task
from ..worker.child.watching.present import look_on_a_worker

_PATIENCE = 0.2


def ask_a_worker(packer: Packer, driver: Driver, node: Node, facts: Sequence[tuple[int, str, Any]]) -> Sequence[Any]:
    """Return the present states of the facts on a worker that could run these tasks. This waits for an errand."""
    assert node.options.environment
    call = packer.call(look_on_a_worker, (facts,), {}, node.options.environment)
    inputs = frozen_call(Task(call, "", node.options), 0)
    assert inputs
    task = new_errand(node, 0, call, inputs)
    task.options = task.options._replace(check_files=False, timeout=None, duration=0, fresh=False)
    task.options = task.options._replace(ranks=0, concurrencies=(), rates=())
    future = task.future = concurrent.futures.Future()
    driver.mailbox.post(driver.admission.add_unseen, task)
    while not concurrent.futures.wait([future], _PATIENCE).done:
        if driver.aborted:
            raise BackendError("the run has stopped")
    if task.cause:
        raise task.cause.error
    states: Sequence[Any] = packer.store.decode(load_cell(task.value))
    return states
