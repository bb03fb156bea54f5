"""Refuses arguments that can be copied, but whose copy would be of no use to a task.

A lock inside an object travels as a new lock. But one that is passed as an argument is meant to coordinate tasks, and a
copy would silently fail to.
"""

import _thread
import queue
import sys
import threading

from ...errors import PackError
from .. import pools

_COORDINATORS = (
    _thread.LockType,
    type(threading.RLock()),
    threading.Barrier,
    threading.Condition,
    threading.Event,
    threading.Semaphore,
    queue.Queue,
    queue.SimpleQueue,
)
_ASYNCIO_COORDINATORS = ("Barrier", "Condition", "Event", "Lock", "Queue", "Semaphore")
_answers: dict[type, bool] = {}


def may_be_meant_to_be_shared(cls: type) -> bool:
    answer = _answers.get(cls)
    if answer is None:
        if len(_answers) > 4096:
            _answers.clear()
        asyncio = sys.modules.get("asyncio")
        asynchronous = tuple(getattr(asyncio, name, ()) for name in _ASYNCIO_COORDINATORS)
        answer = _answers[cls] = issubclass(cls, (_COORDINATORS, asynchronous)) or bool(pools.refusal_of(cls))
    return answer


def refuse_if_meant_to_be_shared(value: object, name: str) -> None:
    """Raise `PackError` for a lock, queue or pool. `name` is the path that it shows, such as "argument guard"."""
    if refusal := pools.refusal_of(type(value)):
        raise PackError(*refusal, name)
    if may_be_meant_to_be_shared(type(value)):
        raise PackError(
            f"the task would get a separate copy of this {type(value).__name__}, which coordinates nothing",
            "Return values, and order tasks by passing futures: ex.submit(second, ex.submit(first)). "
            "For one that is private to each worker, pass farcall.per_worker(threading.Lock) or the like.",
            name,
        )
