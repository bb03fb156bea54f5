"""Reads a QuantileDMatrix's cuts and bin numbers, and builds a matrix that has exactly those.

The matrix keeps no raw values, and needs none: training and prediction see only the bins.
"""

import ctypes
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
import xgboost
from xgboost.core import _LIB, XGBoostError, _check_call

from .xgboost_cuts import column_with_cuts

# Plain data, because it is stored in payloads. `read` lists the keys.
Bins = dict[str, Any]


class Mismatch(Exception):
    """Raised if a rebuilt matrix is not the same as its original."""


class Unsorted(Mismatch):
    """Raised for a matrix that was built from unsorted indices, whose contents XGBoost cannot give back."""


def read(matrix: Any) -> Bins:
    cut_starts, cuts = matrix.get_quantile_cut()
    cut_starts = cut_starts.astype(np.int64)
    by_row = matrix.get_data()
    # Given a row whose columns are out of order, get_data() reports one column twice.
    if not by_row.has_canonical_format:
        raise Unsorted("it was built from a sparse matrix with unsorted indices")
    table = by_row.tocsc()
    categorical = _categorical(matrix.feature_types, table.shape[1])
    widest = (np.diff(cut_starts) - ~categorical).max(initial=1)
    numbers = np.empty(table.nnz, np.min_scalar_type(widest - 1))
    for column in np.flatnonzero(np.diff(table.indptr)):
        # get_data() gives the lower edge of each value's bin.
        cells = slice(*table.indptr[column : column + 2])
        numbers[cells] = cuts[cut_starts[column] : cut_starts[column + 1]].searchsorted(table.data[cells])
    complete = table.nnz == table.shape[0] * table.shape[1]
    return {
        "shape": table.shape,
        "max_bin": matrix.max_bin,
        "feature_types": matrix.feature_types,
        "categories": _read_categories(matrix),
        "cut_starts": cut_starts,
        "cuts": cuts,
        "column_starts": table.indptr,
        "rows": None if complete else table.indices,
        "numbers": numbers,
    }


def build(bins: Bins, nthread: int) -> Any:
    options = {"max_bin": bins["max_bin"], "nthread": nthread, "enable_categorical": True}
    types = bins["feature_types"]
    ref = xgboost.QuantileDMatrix(_data_with_cuts(bins).tocsr(), feature_types=types, **options)
    table = _lower_edges(bins)
    if bins["categories"]:
        matrix = xgboost.QuantileDMatrix(_NamedColumns(table, bins), ref=ref, **options)
    else:
        matrix = xgboost.QuantileDMatrix(table.tocsr(), feature_types=types, ref=ref, **options)
    cut_starts, cuts = matrix.get_quantile_cut()
    if not (np.array_equal(cut_starts, bins["cut_starts"]) and same(cuts, bins["cuts"])):
        raise Mismatch("its quantile cuts come out differently")
    return matrix


def same(left: Any, right: Any) -> bool:
    """Bit-for-bit equality of bins, or of any part of them."""
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(same(left[key], right[key]) for key in left)
    if isinstance(left, np.ndarray) and isinstance(right, np.ndarray):
        return bool(left.dtype == right.dtype and left.tobytes() == right.tobytes())
    return type(left) is type(right) and bool(left == right)


def cached_cuts_are_current(matrix: Any, load_copy: Callable[[], Any]) -> bool:
    """Return whether a copy of the matrix would train with the same cuts.

    A DMatrix keeps the cuts of its first training, even when its weights change. A copy starts afresh.
    """
    try:
        cut_starts, cuts = matrix.get_quantile_cut()
    except XGBoostError:
        return True
    numeric = ~_categorical(matrix.feature_types, matrix.num_col())
    widest = max(2, int(np.diff(cut_starts)[numeric].max(initial=0)) - 1)
    blank_row = scipy.sparse.csr_matrix((1, matrix.num_col()), dtype=np.float32)
    # The `max_bin` of that training is not recorded, and uneven weights can leave fewer bins than it allows.
    round_numbers = [(widest // step + 1) * step for step in (10, 50, 100)]
    powers = [1 << widest.bit_length(), 2 << widest.bit_length()]
    guesses = [widest, 256, *powers, *round_numbers, *(power - 1 for power in powers), widest + 1, widest + 2]
    for max_bin in dict.fromkeys(guess for guess in guesses if guess >= widest):
        copy = load_copy()
        xgboost.QuantileDMatrix(blank_row, ref=copy, max_bin=max_bin, nthread=matrix.nthread)
        if same(copy.get_quantile_cut()[1], cuts):
            return True
    return False


def _categorical(feature_types: list[str] | None, width: int) -> Any:
    return np.array(feature_types) == "c" if feature_types else np.zeros(width, bool)


def _data_with_cuts(bins: Bins) -> Any:
    categorical = _categorical(bins["feature_types"], bins["shape"][1])
    columns = [
        cuts[-1:] if is_categorical else column_with_cuts(cuts)
        for cuts, is_categorical in zip(np.split(bins["cuts"], bins["cut_starts"][1:-1]), categorical, strict=True)
    ]
    lengths = [len(column) for column in columns]
    rows = np.concatenate([np.arange(length) for length in lengths])
    return scipy.sparse.csc_matrix(
        (np.concatenate(columns), rows, np.cumsum([0, *lengths])), shape=(max(1, *lengths), len(columns))
    )


def _lower_edges(bins: Bins) -> Any:
    height, width = bins["shape"]
    starts, numbers = bins["column_starts"], bins["numbers"]
    # The lowest edge can have overflowed to -inf, which XGBoost does not take as input.
    edges = np.maximum(bins["cuts"], np.finfo(np.float32).min)
    values = np.empty(len(numbers), np.float32)
    for column in np.flatnonzero(np.diff(starts)):
        cells = slice(*starts[column : column + 2])
        values[cells] = edges[bins["cut_starts"][column] :][numbers[cells]]
    rows = np.tile(np.arange(height, dtype=np.int32), width) if bins["rows"] is None else bins["rows"]
    return scipy.sparse.csc_matrix((values, rows, starts), shape=(height, width))


def _read_categories(matrix: Any) -> dict[int, Any]:
    """Each column's category names, as stored. `get_categories` gives them only through pyarrow."""
    if not hasattr(matrix, "get_categories"):
        return {}
    from xgboost._data_utils import from_array_interface  # Only versions that keep categories have it.

    handle, text = ctypes.c_void_p(), ctypes.c_char_p()
    _check_call(_LIB.XGDMatrixGetCategoriesExportToArrow(matrix.handle, None, ctypes.byref(handle), ctypes.byref(text)))
    if not handle.value:
        return {}
    try:
        return {
            column: {part: from_array_interface(names[part]) for part in ("offsets", "values")}
            if "offsets" in names
            else from_array_interface(names)
            for column, names in enumerate(json.loads(text.value or b"[]"))
            if names is not None
        }
    finally:
        _check_call(_LIB.XGBCategoriesFree(handle))


class _NamedColumns(xgboost.DataIter):  # type: ignore[misc]
    """Hands over columns as XGBoost does for a data frame: the only input that carries category names."""

    def __init__(self, table: Any, bins: Bins) -> None:
        super().__init__()
        self._bins = bins
        self._done = False
        self._columns = np.full(table.shape[::-1], np.nan, np.float32)
        for column, values in enumerate(self._columns):
            cells = slice(*table.indptr[column : column + 2])
            values[table.indices[cells]] = table.data[cells]

    def array_interface(self) -> bytes:
        from xgboost._data_utils import array_interface_dict

        columns: list[Any] = [array_interface_dict(values) for values in self._columns]
        for column, names in self._bins["categories"].items():
            if isinstance(names, dict):
                described = {part: array_interface_dict(array) for part, array in names.items()}
            else:
                described = array_interface_dict(names)
            columns[column] = [described, columns[column]]
        return json.dumps(columns).encode()

    def reset(self) -> None:
        self._done = False

    def next(self, input_data: object) -> bool:
        if self._done:
            return False
        self.proxy._ref_data_from_columnar(self)
        self.proxy.set_info(feature_types=self._bins["feature_types"])
        self._done = True
        return True
