"""Rules for the groups, datasets and attributes of an HDF5 file that is open for reading.

The receiver opens it again.
"""

import operator
from typing import Any

import h5py

from ...errors import PackError
from ..registry import Rule
from ..same_file import ContentStamp, path_of, require_same, stamp

_ADVICE = 'Send the values, dataset[...], or open it on the worker: farcall.per_worker(h5py.File, path, "r")'


def rule_for(cls: type) -> Rule | None:
    if issubclass(cls, h5py.Group | h5py.Dataset | h5py.Datatype):
        return _reduce_object
    return _reduce_attributes if issubclass(cls, h5py.AttributeManager) else None


def _reduce_object(obj: Any) -> Any:
    if not obj.id.valid:
        raise PackError("the HDF5 file is closed", _ADVICE)
    file = obj.file
    if file.mode != "r":
        raise PackError(f"the HDF5 file {file.filename} is open for writing", _ADVICE)
    if file.driver != "sec2" or obj.name is None:
        raise PackError(f"the HDF5 object has no name in an ordinary file (driver {file.driver})", _ADVICE)
    if not isinstance(obj, h5py.File):
        return operator.getitem, (file, obj.name)
    path = path_of(file.id.get_vfd_handle(), file.filename)
    return open_file, (path, stamp(path), file.swmr_mode)


def open_file(path: str, expected: ContentStamp, swmr: bool) -> Any:
    require_same(path, expected)
    return h5py.File(path, "r", swmr=swmr)


def _reduce_attributes(attributes: Any) -> Any:
    owner = attributes._id
    if not owner.valid:
        raise PackError("the HDF5 file is closed", _ADVICE)
    return getattr, (h5py.File(h5py.h5i.get_file_id(owner))[h5py.h5i.get_name(owner)], "attrs")
