"""Keys scikit-learn's objects without their query counts and addresses, and a search's fits without names and times."""

from collections.abc import Callable
from typing import Any

from . import KeyForm, is_a, omitting, with_state, without

_TREE_STATE, _QUERY_COUNTS = 13, slice(7, 11)


def form_for(cls: type) -> KeyForm | None:
    if is_a(cls, "_VectorizerMixin"):
        return without("_stop_words_id")
    if is_a(cls, "BinaryTree64", "BinaryTree32", "BinaryTree"):
        return lambda tree, reduce: with_state(reduce(tree), _without_counts, tuple)
    if is_a(cls, "_FuncWrapper"):
        return lambda wrapper, reduce: with_state(reduce(wrapper), _without_harmless_filters)
    return _of_callback_context if is_a(cls, "CallbackContext") else None


def _without_counts(state: tuple[Any, ...]) -> tuple[Any, ...]:
    return state[: _QUERY_COUNTS.start] + state[_QUERY_COUNTS.stop :] if len(state) == _TREE_STATE else state


def _without_harmless_filters(state: dict[str, Any]) -> dict[str, Any]:
    """Imports add warning filters. They bear on a result only as far as the last that turns a warning into an error."""
    filters = list(state.get("warning_filters", ()))
    while filters and filters[-1][0] != "error":
        filters.pop()
    return state | {"warning_filters": filters}


def _of_callback_context(context: Any, reduce: Callable[[Any], Any]) -> Any:
    return without("root_uuid", "init_time")(context, reduce) if context._callbacks else (type(context), ())


def keywords_that_count(function: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """A fit's place in its search is only printed, or shown to callbacks. So a grid can grow and keep its results."""
    is_fit = (function.__module__, function.__name__) == ("sklearn.model_selection._validation", "_fit_and_score")
    if not is_fit or getattr(keywords.get("callback_ctx"), "_callbacks", None):
        return keywords
    return omitting(keywords, "caller", "split_progress", "candidate_progress")
