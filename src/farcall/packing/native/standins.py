"""Objects that a rule puts in its reduce tuple, and that never arrive as themselves."""

import os
import platform
from collections.abc import Callable
from typing import Any, NoReturn

from ...errors import PackError

BUILD_IT_THERE = "Create it where it is used: handle = farcall.per_worker(make_handle)"


class CallOnArrival:
    """A part of a recipe that arrives as the result of `function(*args)`."""

    __slots__ = ("args", "function")

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.function, self.args = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.args


class Refusal:
    """A part of a recipe that raises when the pickler reaches it, so that the error's path ends at that part."""

    __slots__ = ("advice", "reason")

    def __init__(self, reason: str, advice: str = BUILD_IT_THERE) -> None:
        self.reason, self.advice = reason, advice

    def __reduce__(self) -> NoReturn:
        raise PackError(self.reason, self.advice)


def same(value: Any) -> Any:
    return value


def this_worker() -> str:
    return f"{platform.node()} (pid {os.getpid()})"
