"""The function by which payloads rebuild the storage of a tensor. It can be named without importing torch."""

from typing import Any


def typed_storage(source: Any, dtype: Any) -> Any:
    """What torch rebuilds a tensor from. `source` is a block, or an untyped storage."""
    import torch

    if isinstance(source, memoryview):
        source = torch.frombuffer(source, dtype=torch.uint8).untyped_storage()
    return torch.TypedStorage(wrap_storage=source, dtype=dtype, _internal=True)
