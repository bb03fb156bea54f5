"""Keeps an executor or a process pool in its own process. A task that can reach one gets a stand-in for it.

Many objects hold a pool that their tasks never use, so only a use of it is refused.
"""

from typing import Any, NoReturn

from ..errors import PackError
from . import context

_START = "Start it on the worker instead: helper = farcall.per_worker(start_helper)"
# Why each cannot be used elsewhere, and what to do. By name, so that no module is imported for the sake of asking.
_POOLS = {
    "concurrent.futures._base.Executor": ("an executor's workers belong to this process", _START),
    "farcall.api.executor.Submitter": (
        "a farcall executor works only in the process that made it, so a task cannot submit to it",
        "Keep it out of what the task uses, and submit each step from the script: ex.submit(second, ex.submit(first))",
    ),
    "multiprocessing.pool.Pool": ("a pool's workers belong to this process", _START),
}


class AbsentPool:
    """Stands in for a pool, or for one of its methods. It can be held and sent on, and any use of it raises."""

    def __init__(self, reason: str, advice: str) -> None:
        self._refusal = reason, advice

    def _refuse(self, *args: object, **keywords: object) -> NoReturn:
        raise PackError(*self._refusal)

    __call__ = __enter__ = __exit__ = _refuse

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Libraries probe objects for these, with no intent to use them.
            raise AttributeError(name)
        self._refuse()

    def __reduce__(self) -> tuple[Any, ...]:
        return AbsentPool, self._refusal


def refusal_of(cls: type) -> tuple[str, str] | None:
    """The reason and the advice, if `cls` is a kind of pool."""
    names = (f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__)
    return next((_POOLS[name] for name in names if name in _POOLS), None)


def reduce_pool(pool: object) -> Any:
    """The rule for pools. Outside a task's payload, as in `dumps`, it refuses at once, for there is no later use."""
    refusal = refusal_of(type(pool))
    assert refusal
    if context.current.notes is None:
        raise PackError(*refusal)
    return AbsentPool, refusal
