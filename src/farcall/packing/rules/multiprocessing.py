"""Rules for the locks, queues, pipes, shared values and proxies of `multiprocessing`.

A copy of one would be connected to nothing. So it is lent to local workers, as `packing/lending/` describes, or
refused.
"""

import sys
from collections.abc import Callable
from multiprocessing import context as spawning
from typing import Any

from ...errors import PackError
from .. import context, pools
from ..leases import KeepAlive
from ..lending import borrower, lender
from ..registry import Rule

_ADVICE = (
    "Give it to local workers as they start: farcall.Executor(initializer=set_up, initargs=(lock,)). "
    "Or return values from tasks, and order tasks by passing futures: ex.submit(second, ex.submit(first))"
)
_SHARED = "it works only between a process and the children that it starts"


def rule_for(cls: type) -> Rule | None:
    if pools.refusal_of(cls):
        return pools.reduce_pool
    for base in cls.__mro__:
        name = f"{base.__module__}.{base.__qualname__}".removeprefix("multiprocessing.")
        if name in _LENDABLE:
            return _lending(*_LENDABLE[name])
        if name in _RULES:
            return _RULES[name]
    return None


def installed_rule_for(cls: type) -> None:
    return None


def _lending(reason: str, reduce: Callable[[Any, str], Any]) -> Rule:
    def lend_or_refuse(obj: object) -> Any:
        if (key := lender.lend(obj)) is None:
            raise PackError(reason, _ADVICE)
        return reduce(obj, key)

    return lend_or_refuse


def _as_if_spawning(reduce: Callable[[], Any]) -> Any:
    """Call `reduce` as if a child process were being started.

    These objects give their parts only to a process that is being started.
    """
    outer = spawning.get_spawning_popen()
    spawning.set_spawning_popen(lender)  # type: ignore[arg-type]
    try:
        return reduce()
    finally:
        spawning.set_spawning_popen(outer)


def _reduce_to_parts(obj: Any, key: str) -> Any:
    return _as_if_spawning(lambda: obj.__reduce_ex__(5))


def _reduce_lock(lock: Any, key: str) -> Any:
    from multiprocessing import synchronize

    loan: object = lender.address(), key
    if isinstance(lock, synchronize.Lock | synchronize.RLock | synchronize.BoundedSemaphore):
        # It only makes tasks take turns. Whatever else is lent carries data, and so differs in every run's keys.
        loan = context.Incidental(loan)
    return borrower.borrow_lock, (type(lock), loan)


def _reduce_arena(arena: Any, key: str) -> Any:
    if sys.platform == "win32":  # There it has a name, by which any process can open it.
        return _reduce_to_parts(arena, key)
    return borrower.borrow_arena, (arena.size, (lender.address(), key))


def _reduce_pipe(pipe: Any, key: str) -> Any:
    return borrower.borrow_pipe, (type(pipe), pipe.readable, pipe.writable, (lender.address(), key))


def reduce_raw_value(value: Any) -> Any:
    """The recipe for a `RawValue` or a `RawArray`, or None if it may not be lent."""
    from multiprocessing.sharedctypes import reduce_ctype  # type: ignore[attr-defined]

    return _as_if_spawning(lambda: reduce_ctype(value)) if lender.lend(value) else None


def _keep_proxy(proxy: Any) -> Any:
    """Keep a manager's proxy alive while a task may need it, and let it pickle as usual.

    A manager drops an object with its last proxy, which may be this one until a worker has loaded its own.
    """
    if notes := context.current.notes:
        notes.leases.add(KeepAlive(f"proxy of {proxy._token.id}", proxy))
    return NotImplemented


def _refuse_process(process: object) -> Any:
    raise PackError(
        "a child process belongs to its parent",
        "Start it on the worker instead: helper = farcall.per_worker(start_helper)",
    )


# By name, so that none of these modules is imported for the sake of another.
_LENDABLE: dict[str, tuple[str, Callable[[Any, str], Any]]] = {
    "connection._ConnectionBase": ("a pipe is open in this process only", _reduce_pipe),
    "heap.Arena": (f"this is shared memory: {_SHARED}", _reduce_arena),
    "queues.Queue": (f"this is a multiprocessing queue: {_SHARED}", _reduce_to_parts),
    "queues.SimpleQueue": (f"this is a multiprocessing queue: {_SHARED}", _reduce_to_parts),
    "sharedctypes.SynchronizedBase": (f"this is shared memory: {_SHARED}", _reduce_to_parts),
    "synchronize.Barrier": (f"this is a multiprocessing barrier: {_SHARED}", _reduce_to_parts),
    "synchronize.Condition": (f"this is a multiprocessing condition: {_SHARED}", _reduce_to_parts),
    "synchronize.Event": (f"this is a multiprocessing event: {_SHARED}", _reduce_to_parts),
    "synchronize.SemLock": (f"this is a multiprocessing lock: {_SHARED}", _reduce_lock),
}
_RULES: dict[str, Rule] = {"managers.BaseProxy": _keep_proxy, "process.BaseProcess": _refuse_process}
