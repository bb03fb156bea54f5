"""Runs the initializer so that what it leaves in the script's globals is there for the functions loaded later.

Each function of the script arrives with its own copy of the globals that it uses, so they would not share them
otherwise.
"""

from collections.abc import Callable
from typing import Any

from ...packing import cloudpickle_internals as internals
from ...packing.inspection.sharing import is_changeable

LoadInitializer = Callable[[], tuple[Callable[..., object], tuple[Any, ...]]]


def run_initializer(load: LoadInitializer) -> Callable[[], None]:
    """Load and call the initializer, and return a function that ends its effect on later functions."""
    # The globals of the functions that come with the initializer; and by module, what it has left in them.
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
        kept = left.setdefault(space.get("__name__"), {})
        for name, value in space.items():
            is_new = name not in old or old[name] is not value
            if not name.startswith("__") and (is_new or is_changeable(value)):
                kept[name] = value
    return undo
