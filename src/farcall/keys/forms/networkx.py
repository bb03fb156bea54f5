"""A graph keeps each view of itself that was asked for."""

from . import Form, is_a, without

_VIEWS = "adj succ pred nodes edges in_edges out_edges degree in_degree out_degree __networkx_cache__"


def form_for(cls: type) -> Form | None:
    return without(*_VIEWS.split()) if is_a(cls, "Graph") else None
