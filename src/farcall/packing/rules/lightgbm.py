"""LightGBM: a constructed Dataset travels in its binary format, with the fields that it leaves out."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import lightgbm
from lightgbm.basic import LightGBMError

from ...errors import PackError, UnpackError
from ..context import Incidental
from ..registry import Rule
from .model_data import Token, lineage, lineage_of, loaded_by, pickles_itself, saved_by, with_subclasses

_ADVICE = "Send it before it is constructed, or build it where it is used: farcall.per_worker(make_dataset, X, y)"
_UNSAVED_FIELDS = ("init_score", "position")

_logger_lock = threading.RLock()
_stock_set_reference = lightgbm.Dataset.set_reference


def classes() -> list[type]:
    return [cls for cls in with_subclasses(lightgbm.Dataset) if rule_for(cls)]


def rule_for(cls: type) -> Rule | None:
    return _reduce_dataset if issubclass(cls, lightgbm.Dataset) and not pickles_itself(cls) else None


class _OtherThreadsLogger:
    """Stands in for LightGBM's logger: it drops this thread's messages, and passes on those of other threads."""

    def __init__(self, logger: Any) -> None:
        self._logger, self._thread = logger, threading.get_ident()

    def __getattr__(self, name: str) -> Any:
        return (lambda message: None) if threading.get_ident() == self._thread else getattr(self._logger, name)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Drops LightGBM's messages about our temporary file. Setting `verbosity` would outlast the call."""
    # The C library's log hook is per thread. Without it, messages go straight to standard output.
    lightgbm.basic._LIB.LGBM_RegisterLogCallback(lightgbm.basic._LIB.callback)
    with _logger_lock:
        logger = lightgbm.basic._LOGGER
        lightgbm.basic._LOGGER = _OtherThreadsLogger(logger)
        try:
            yield
        finally:
            lightgbm.basic._LOGGER = logger


def _load(binary: bytes, params: dict[str, Any]) -> Any:
    return loaded_by(lambda path: lightgbm.Dataset(path, params=params).construct(), binary)


def _reduce_dataset(dataset: Any) -> Any:
    if dataset._handle is None:
        return NotImplemented
    # The loader checks these against the file. The others say how to parse text, or name files of the sender.
    params = {name: value for name, value in dataset.get_params().items() if name in _checked_params()}
    try:
        with _quiet():
            binary = saved_by(dataset.save_binary)
            _load(binary, params)
    except LightGBMError as error:
        raise PackError(f"LightGBM cannot save and reload this Dataset: {error}", _ADVICE) from None
    fields = {name: values for name in _UNSAVED_FIELDS if (values := dataset.get_field(name)) is not None}
    attributes = {name: value for name, value in vars(dataset).items() if name != "_handle"}
    return (
        rebuild_dataset,
        (type(dataset), binary, params, fields, Incidental(lineage_of(dataset))),
        attributes,
    )


def _checked_params() -> Any:
    return lightgbm.basic._ConfigAliases.get(
        "bin_construct_sample_cnt",
        "linear_tree",
        "max_bin",
        "max_bin_by_feature",
        "min_data_in_bin",
        "use_missing",
        "zero_as_missing",
    )


def rebuild_dataset(cls: Any, binary: bytes, params: dict[str, Any], fields: dict[str, Any], token: Token) -> Any:
    try:
        with _quiet():
            loaded = _load(binary, params)
            for name, values in fields.items():
                loaded.set_field(name, values)
    except LightGBMError as error:
        raise UnpackError(
            f"LightGBM {lightgbm.__version__} cannot rebuild this Dataset: {error}\n"
            "Install the sender's version of LightGBM here."
        ) from error
    dataset = cls.__new__(cls)
    dataset._handle, loaded._handle = loaded._handle, None
    lineage[dataset] = token
    lightgbm.Dataset.set_reference = _set_reference
    return dataset


@functools.wraps(_stock_set_reference)
def _set_reference(self: Any, reference: Any) -> Any:
    """A validation set that was sent apart has its own copy of the training set: swap in the given one."""
    ours, theirs = self.get_ref_chain(), reference.get_ref_chain()
    if not ours & theirs:
        relatives = {lineage[link]: link for link in theirs if link in lineage}
        for link in ours:
            if link.reference is not None and lineage.get(link.reference) in relatives:
                link.reference = relatives[lineage[link.reference]]
    return _stock_set_reference(self, reference)
