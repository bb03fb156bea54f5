"""Keys a batch of joblib's by its calls alone. It also names the back end for nested calls, which changes no result."""

from collections.abc import Callable
from typing import Any

from . import KeyForm, is_a

JoblibCall = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


def form_for(cls: type) -> KeyForm | None:
    return (lambda batch, _: (cls, tuple(calls_in(batch)))) if is_a(cls, "BatchedCalls") else None


def calls_in(batch: Any) -> list[JoblibCall]:
    return [_essential(*call) for call in batch.items]


def _essential(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> JoblibCall:
    if is_a(type(function), "_FuncWrapper") and hasattr(function, "__name__"):
        from .sklearn import keywords_that_count

        keywords = keywords_that_count(function, keywords)
    return function, tuple(args), keywords
