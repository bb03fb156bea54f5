"""Keys torch's storages by content instead of by address, and renumbers a module's hooks, whose ids are
process-wide.
"""

import ctypes
import re
from collections.abc import Callable
from typing import Any

import torch
import xxhash

from . import KeyForm, with_state

_HOOK_TABLE = re.compile(r"_(backward|forward|load_state_dict|state_dict)_(pre_|post_)?hooks\w*")


def form_for(cls: type) -> KeyForm | None:
    if issubclass(cls, torch.TypedStorage | torch.UntypedStorage):
        return _of_storage
    if issubclass(cls, torch.nn.Module):
        return lambda module, reduce: with_state(reduce(module), _with_hooks_renumbered)
    return None


def _of_storage(storage: Any, _: Callable[[Any], Any]) -> Any:
    untyped = storage._untyped_storage if isinstance(storage, torch.TypedStorage) else storage
    content = b""
    if untyped.device.type != "meta" and untyped.nbytes():
        here = untyped.cpu()
        content = xxhash.xxh3_128_digest((ctypes.c_char * here.nbytes()).from_address(here.data_ptr()))
    return type(storage), (str(getattr(storage, "dtype", "")), str(untyped.device), untyped.nbytes(), content)


def _with_hooks_renumbered(state: dict[str, Any]) -> dict[str, Any]:
    tables = {name: table for name, table in state.items() if _HOOK_TABLE.fullmatch(name) and isinstance(table, dict)}
    numbers = {key: at for at, key in enumerate(dict.fromkeys(key for table in tables.values() for key in table))}
    return state | {name: {numbers[key]: hook for key, hook in table.items()} for name, table in tables.items()}
