"""Keys a `Manager`'s locks by their kind, and refuses its other proxies, whose content starts afresh in each run."""

from collections.abc import Callable
from typing import Any

from ..errors import Unstable
from . import KeyForm, is_a


def form_for(cls: type) -> KeyForm | None:
    if cls.__name__ == "AcquirerProxy" and is_a(cls, "BaseProxy"):
        return _of_lock
    return _refuse if is_a(cls, "BaseProxy") else None


def _of_lock(proxy: Any, reduce: Callable[[Any], Any]) -> Any:
    """A lock or a semaphore only makes tasks take turns."""
    return type(proxy), (proxy._token.typeid,)


def _refuse(proxy: Any, reduce: Callable[[Any], Any]) -> Any:
    raise Unstable(
        f"it uses a Manager's {proxy._token.typeid}, which a task may change, and which starts afresh in each run. "
        "Pass a copy of what tasks only read, and return what they would write"
    )
