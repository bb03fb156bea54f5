"""Keys pandas' frames column by column, because merely reading one fills caches and regroups its blocks."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from . import KeyForm, omitting, with_state, without


def form_for(cls: type) -> KeyForm | None:
    if issubclass(cls, pd.DataFrame | pd.Series):
        return _by_column
    # The `_cache` of a class of the user's may be anything.
    return _without_caches if cls.__module__.partition(".")[0] == "pandas" else None


def _by_column(frame: Any, reduce: Callable[[Any], Any]) -> Any:
    # Each column of a subclass would be made by its own code.
    plain = pd.DataFrame(frame, copy=False) if frame.ndim == 2 else None
    columns = [frame] if plain is None else [column for _, column in plain.items()]
    content = frame.axes, [_values(column) for column in columns]
    return with_state(reduce(frame), lambda state: state | {"_mgr": content} if "_mgr" in state else state)


def _values(column: Any) -> Any:
    if not isinstance(column.dtype, np.dtype):
        return column.array
    values = np.ascontiguousarray(column.to_numpy()).view()
    values.flags.writeable = False
    return values


def _without_caches(obj: Any, reduce: Callable[[Any], Any]) -> Any:
    return with_state(without("_cache")(obj, reduce), _of_backed_array, tuple)


def _of_backed_array(state: tuple[Any, ...]) -> tuple[Any, ...]:
    """An array that is backed by one of NumPy's has its attributes, if it has any, at the end."""
    if not state or type(state[-1]) is not dict:
        return state
    attributes = omitting(state[-1], "_cache")
    return (*state[:-1], attributes) if attributes else state[:-1]
