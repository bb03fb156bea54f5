"""Keys a NetworkX graph without the views of itself that it caches when they are asked for."""

from . import KeyForm, is_a, without

_VIEWS = "adj succ pred nodes edges in_edges out_edges degree in_degree out_degree __networkx_cache__"


def form_for(cls: type) -> KeyForm | None:
    return without(*_VIEWS.split()) if is_a(cls, "Graph") else None
