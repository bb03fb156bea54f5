"""XGBoost: a DMatrix travels in its binary format, and a QuantileDMatrix as its cuts and bin numbers."""

import sys
import weakref
from typing import Any, NoReturn

import numpy as np
import xgboost
from xgboost.core import XGBoostError

from ...errors import PackError, UnpackError
from ..context import Incidental
from ..registry import Rule
from . import xgboost_bins
from .model_data import Token, lineage, lineage_of, loaded_by, pickles_itself, saved_by, with_subclasses

_ADVICE = "Build it where it is used: data = farcall.per_worker(make_matrix, X, y)"
_FLOAT_FIELDS = (
    "label",
    "weight",
    "base_margin",
    "label_lower_bound",
    "label_upper_bound",
    "feature_weights",
)

# A matrix's bins never change, so they are read and proved once.
_proved: weakref.WeakKeyDictionary[Any, xgboost_bins.Bins] = weakref.WeakKeyDictionary()
# For copies: the lineage of their `ref`.
_ref_lineage: weakref.WeakKeyDictionary[Any, Token] = weakref.WeakKeyDictionary()


def classes() -> list[type]:
    return [cls for cls in with_subclasses(xgboost.DMatrix) if rule_for(cls)]


def rule_for(cls: type) -> Rule | None:
    if not issubclass(cls, xgboost.DMatrix) or pickles_itself(cls):
        return None
    if issubclass(cls, xgboost.QuantileDMatrix):
        return _reduce_quantile_matrix
    if issubclass(cls, (xgboost.core._ProxyDMatrix, getattr(xgboost, "ExtMemQuantileDMatrix", ()))):
        return _refuse_streamed
    return _reduce_matrix


def _refuse_streamed(matrix: Any) -> NoReturn:
    raise PackError(f"this {type(matrix).__name__} reads its data through an iterator or a cache", _ADVICE)


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _attributes(matrix: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(matrix).items() if name not in ("handle", "_ref")}


def _adopt(cls: Any, built: Any, token: Token) -> Any:
    """Move the handle to an instance of `cls`, whose constructor may take any arguments."""
    matrix = cls.__new__(cls)
    matrix.handle = vars(built).pop("handle")
    lineage[matrix] = token
    return matrix


def _reduce_matrix(matrix: Any) -> tuple[Any, ...]:
    try:
        binary = saved_by(matrix.save_binary)
    except XGBoostError as error:
        raise PackError(f"XGBoost cannot save this DMatrix: {_first_line(error)}", _ADVICE) from None
    if matrix.get_weight().size and not xgboost_bins.cached_cuts_are_current(matrix, lambda: _load(binary)):
        raise PackError(
            "this DMatrix keeps bins from an earlier training with other weights, and a copy would not",
            "Send one that has not been trained on: data.slice(range(data.num_row())), or build it again.",
        )
    return rebuild_matrix, (type(matrix), binary, Incidental(lineage_of(matrix))), _attributes(matrix)


def _load(binary: bytes) -> Any:
    return loaded_by(lambda path: xgboost.DMatrix(path, silent=True), binary)


def rebuild_matrix(cls: type, binary: bytes, token: Token) -> Any:
    try:
        return _adopt(cls, _load(binary), token)
    except XGBoostError as error:
        raise _unreadable("DMatrix", error) from error


def _unreadable(kind: str, error: Exception) -> UnpackError:
    return UnpackError(
        f"XGBoost {xgboost.__version__} cannot rebuild this {kind}: {_first_line(error)}\n"
        "Install the sender's version of XGBoost here."
    )


def _proved_bins(matrix: Any) -> xgboost_bins.Bins:
    bins = _proved.get(matrix)
    if bins is None or (bins["feature_types"], bins["max_bin"]) != (matrix.feature_types, matrix.max_bin):
        try:
            bins = xgboost_bins.read(matrix)
            if not xgboost_bins.same(bins, xgboost_bins.read(xgboost_bins.build(bins, matrix.nthread))):
                raise xgboost_bins.Mismatch("its values fall into other bins")
        except (xgboost_bins.Mismatch, ValueError, IndexError) as error:
            reason = f"a copy of this QuantileDMatrix could train another model: {_first_line(error)}"
            unsorted = isinstance(error, xgboost_bins.Unsorted)
            raise PackError(reason, "Call X.sort_indices() before you build it." if unsorted else _ADVICE) from None
        _proved[matrix] = bins
    return bins


def _reduce_quantile_matrix(matrix: Any) -> tuple[Any, ...]:
    fields = {name: values for name in _FLOAT_FIELDS if (values := matrix.get_float_info(name)).size}
    if (group_starts := matrix.get_uint_info("group_ptr")).size:
        fields["group"] = np.diff(group_starts)
    ref_token = _ref_lineage.get(matrix)
    if (link := vars(matrix).get("_ref")) is not None:
        ref_token = ("",) if (ref := link()) is None else lineage_of(ref)
    arguments = (
        type(matrix),
        _proved_bins(matrix),
        fields,
        matrix.feature_names,
        matrix.nthread,
        Incidental(lineage_of(matrix)),
        Incidental(ref_token),
    )
    return rebuild_quantile_matrix, arguments, _attributes(matrix)


def rebuild_quantile_matrix(
    cls: type,
    bins: xgboost_bins.Bins,
    fields: dict[str, Any],
    feature_names: list[str] | None,
    nthread: int,
    token: Token,
    ref_token: Token | None,
) -> Any:
    try:
        built = xgboost_bins.build(bins, nthread)
        built.set_info(feature_names=feature_names, **fields)
    except (xgboost_bins.Mismatch, XGBoostError) as error:
        raise _unreadable("QuantileDMatrix", error) from error
    matrix = _adopt(cls, built, token)
    if ref_token is not None:
        _ref_lineage[matrix] = ref_token
        xgboost.QuantileDMatrix.ref = _REF
    return matrix


class _Gone:
    """An object that is made only to be dropped, and so to give a dead weak reference."""


def _find_ref(matrix: Any) -> Any:
    """`QuantileDMatrix.ref`, which for a copy is a copy of the original's `ref`, even one sent separately."""
    if "_ref" in vars(matrix) or matrix not in _ref_lineage:
        return vars(matrix).get("_ref")
    token = _ref_lineage[matrix]
    # xgboost.train() insists that `ref` is its very `dtrain`, of which each task here has its own copy.
    caller = sys._getframe(1)
    if caller.f_globals.get("__name__") == "xgboost.training":
        dtrain = caller.f_locals.get("dtrain")
        if isinstance(dtrain, xgboost.DMatrix) and lineage.get(dtrain) == token:
            return weakref.ref(dtrain)
    known = [link() for link in lineage.keyrefs()]
    relatives = [other for other in known if other is not None and lineage.get(other) == token]
    if not relatives:
        return weakref.ref(_Gone())
    return weakref.ref(next((other for other in relatives if lineage[other] is token), relatives[-1]))


_REF = property(_find_ref, lambda matrix, link: setattr(matrix, "_ref", link))
