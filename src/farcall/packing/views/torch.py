"""The `ViewKind` of torch's tensors, whose own pickle would give each a copy of its whole storage."""

from collections.abc import Sequence
from typing import Any

import torch

from ..native.standins import CallOnArrival
from ..registry import has_users_rule
from .extents import Extent
from .kinds import Sharing
from .storages import typed_storage

# The arguments of these start with the storage, the offset, the shape and the strides.
_REBUILD_FROM_STORAGE = ("_rebuild_tensor_v2", "_rebuild_tensor_v3")
# This one adds a subclass and attributes. Its first and third arguments are another recipe.
_REBUILD_WITH_TYPE = "_rebuild_from_type_v2"


def covers(cls: Any) -> bool:
    """A `Parameter` has its own recipe, which holds a plain tensor."""
    return (cls is torch.UntypedStorage or cls.__reduce_ex__ is torch.Tensor.__reduce_ex__) and not has_users_rule(cls)


def views_in(tensor: Any) -> Sequence[Any]:
    return (tensor,) if isinstance(tensor, torch.Tensor) else ()


def private_parts(tensor: Any) -> Sequence[Any]:
    return ()


def extent_of(tensor: Any) -> Extent | None:
    if not _has_storage(tensor.__reduce_ex__(5)) or not _is_in_main_memory(tensor) or not tensor.numel():
        return None
    size = tensor.element_size()
    return Extent(tensor.data_ptr(), tuple(tensor.shape), tuple(step * size for step in tensor.stride()), size, True)


def reduce(tensor: Any, sharing: Sharing | None) -> Any:
    if type(tensor) is torch.UntypedStorage:  # torch can load only a typed one.
        return getattr, (typed_storage(tensor, torch.uint8), "_untyped_storage")
    recipe = tensor.__reduce_ex__(5)
    if not _has_storage(recipe):
        return recipe
    storage, size = tensor.untyped_storage(), tensor.element_size()
    if sharing and (place := sharing.place_of(tensor)):
        source, offset = place.block, place.extent.address // size
        strides = tuple(stride // size for stride in place.extent.strides)
    elif _is_in_main_memory(tensor) and storage.nbytes() > tensor.numel() * size:
        items = torch.empty(0, dtype=tensor.dtype, device="cpu")
        items = items.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride()).clone()
        source, offset, strides = items.untyped_storage(), 0, items.stride()
    else:
        # All tensors on one storage give the same object for it, so on a GPU too the pickle holds it once.
        source, offset, strides = storage, tensor.storage_offset(), tensor.stride()
    return _with_storage(recipe, CallOnArrival(typed_storage, source, tensor.dtype), offset, strides)


def _is_in_main_memory(tensor: Any) -> bool:
    return bool(tensor.device.type == "cpu")


def _has_storage(recipe: Any) -> bool:
    rebuild, args = recipe[:2]
    return (args[0] if rebuild.__name__ == _REBUILD_WITH_TYPE else rebuild).__name__ in _REBUILD_FROM_STORAGE


def _with_storage(recipe: Any, storage: object, offset: int, strides: tuple[int, ...]) -> Any:
    rebuild, args = recipe[:2]
    if rebuild.__name__ == _REBUILD_WITH_TYPE:
        _, inner_args = _with_storage((args[0], args[2]), storage, offset, strides)
        return rebuild, (*args[:2], inner_args, *args[3:])
    return rebuild, (storage, offset, args[2], strides, *args[4:])
