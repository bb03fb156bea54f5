"""Finds data whose quantile sketch gives exactly the wanted cuts, since XGBoost has no call that sets them.

For a numeric feature, the cuts are: a bound below the least value, then up to `max_bin - 1` values of the
data, then a bound above the greatest. A column of at most `max_bin + 1` distinct values is sketched without
loss, so it is enough to undo the two bounds. Callers compare the outcome with the wanted cuts.
"""

import sys
from typing import Any

import numpy as np

_MARGIN = np.float32(1e-5)
_LARGEST = np.finfo(np.float32).max
# Where it is rounded twice, the bound above a negative value depends on its magnitude.
_NEGATIVE_MAGNITUDES = [-(2.0**power) for power in range(-18, 10)] if sys.platform == "win32" else []


def _bound_below(values: Any) -> Any:
    return values - np.abs(values) - _MARGIN


def _bound_above(values: Any) -> Any:
    if sys.platform == "win32":  # XGBoost's `fabs` gives a float there, and a double elsewhere, so it rounds twice.
        return values + (np.abs(values) + _MARGIN)
    return values + np.abs(values) + _MARGIN


def _around(*estimates: float) -> Any:
    centres = np.clip(np.array(estimates), -_LARGEST, _LARGEST).astype(np.float32)
    steps = np.arange(-2, 3, dtype=np.int32)
    values = (centres.view(np.int32)[:, None] + steps).view(np.float32).ravel()
    return values[np.isfinite(values)]


def column_with_cuts(cuts: Any) -> Any:
    below, inner, above = cuts[0], cuts[1:-1], cuts[-1]
    least, greatest = (float(below) + float(_MARGIN)) / 2, (float(above) - float(_MARGIN)) / 2
    with np.errstate(all="ignore"):
        if not inner.size:
            # A constant column, or an empty one if no value fits.
            values = _around(least, greatest, 0)
            return values[(_bound_below(values) == below) & (_bound_above(values) == above)][:1]
        values = _around(least, 0, inner[0])
        first = values[(values < inner[0]) & (_bound_below(values) == below)][:1]
        if _bound_above(inner[-1]) == above:
            return np.concatenate([first, inner])
        values = _around(greatest, 0, inner[-1], *_NEGATIVE_MAGNITUDES)
        last = values[(values > inner[-1]) & (_bound_above(values) == above)][:1]
        return np.concatenate([first, inner, last])
