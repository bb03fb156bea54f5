"""Keys SciPy's sparse matrices, triangulations and distributions without caches, and k-d trees without pointers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from . import KeyForm, is_a, with_state, without

_CACHES = {
    "_cs_matrix": "_has_sorted_indices _has_canonical_format",
    "Delaunay": "_transform _vertex_to_simplex _vertex_neighbor_vertices",
    "_ProbabilityDistribution": "_moment_raw_cache _moment_central_cache _moment_standardized_cache _support_cache "
    "_method_cache _constant_cache _moment_methods",
}
# The words of a node of a k-d tree, and the two that point to its children, whose positions follow.
_NODE_WORDS, _POINTERS = 9, slice(5, 7)


def form_for(cls: type) -> KeyForm | None:
    if is_a(cls, "cKDTree"):
        return _without_pointers
    return next((without(*names.split()) for base, names in _CACHES.items() if is_a(cls, base)), None)


def _without_pointers(tree: Any, reduce: Callable[[Any], Any]) -> Any:
    def of_state(state: tuple[Any, ...]) -> tuple[Any, ...]:
        if getattr(state[0], "nbytes", None) != tree.size * _NODE_WORDS * 8:
            return state
        nodes = np.frombuffer(state[0], np.int64).reshape(-1, _NODE_WORDS).copy()
        nodes[:, _POINTERS] = 0
        return nodes, *state[1:]

    return with_state(reduce(tree), of_state, tuple)
