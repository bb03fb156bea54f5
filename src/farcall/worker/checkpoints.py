"""`farcall.checkpoint` and `farcall.restore`. Payloads name this module, so it stays here."""

from typing import Any, Protocol


class StateKeeper(Protocol):
    def offer(self, state: object) -> None: ...

    def restore(self, default: Any) -> Any: ...


# Set while a batch runs in this process.
keeper: StateKeeper | None = None


def checkpoint(state: object) -> None:
    """Say that the task could go on from `state`. It is saved now if that is worth it. Outside a task, do nothing."""
    if keeper:
        keeper.offer(state)


def restore(default: Any = None) -> Any:
    """A copy of the state that an earlier attempt of this task saved last, or else `default`."""
    return keeper.restore(default) if keeper else default
