"""Runs the initializer so that what it leaves in the script's globals is there for the functions loaded later."""

from collections.abc import Callable
from typing import Any

from ...packing import cloudpickle_internals as internals
from ...packing.inspection.sharing import is_changeable

LoadInitializer = Callable[[], tuple[Callable[..., object], tuple[Any, ...]]]


def run_initializer(load: LoadInitializer) -> Callable[[], None]:
    """Returns what ends that effect."""
    spaces: list[dict[str, Any]] = []
    left: dict[object, dict[str, Any]] = {}

    def adjust(space: dict[str, Any], arriving: dict[str, Any]) -> None:
        if loading:
            spaces.append(space)
        arriving.update(left.get(space.get("__name__"), ()))

    loading, undo = True, internals.before_filling_functions(adjust)
    try:
        function, args = load()
        loading = False
        before = [(space, dict(space)) for space in {id(space): space for space in spaces}.values()]
        function(*args)
    except BaseException:
        undo()
        raise
    for space, old in before:
        kept = {k: v for k, v in space.items() if k[:2] != "__" and (old.get(k, old) is not v or is_changeable(v))}
        left.setdefault(space.get("__name__"), {}).update(kept)
    return undo
