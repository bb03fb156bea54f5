"""The rule that trims an Arrow slice, which would otherwise be pickled with all of its parent's data.

Chunked arrays, batches and tables pickle as arrays, so it covers those too.
"""

from typing import Any

import pyarrow as pa

from ..registry import Rule

# Arrow may pad each buffer by this much.
_ALIGNMENT = 64
_PLAIN_FORMS = {"string_view": pa.large_string(), "binary_view": pa.large_binary()}


def rule_for(cls: type) -> Rule | None:
    return _reduce_array if issubclass(cls, pa.Array) else None


def installed_rule_for(cls: type) -> None:
    return None


def _reduce_array(array: Any) -> Any:
    try:
        trimmed = _trimmed(array)
    except (pa.ArrowException, NotImplementedError):  # Arrow cannot copy every type. The whole is still right.
        return NotImplemented
    return NotImplemented if trimmed is array else trimmed.__reduce__()


def _trimmed(array: Any) -> Any:
    """An equal array, which is `array` itself if that holds no more than it shows."""
    held = array.get_total_buffer_size() - _ALIGNMENT * len(array.buffers())
    if held <= 0 or (not _has_views(array.type) and held <= array.nbytes):
        return array
    if pa.types.is_dictionary(array.type):
        parts = _trimmed(array.indices), _trimmed(array.dictionary)
        copy = pa.DictionaryArray.from_arrays(*parts, ordered=array.type.ordered)
    elif (plain := _without_views(array.type)) != array.type:
        # A copy of a view would still share the characters.
        copy = pa.concat_arrays([array]).cast(plain).cast(array.type)
    else:
        copy = pa.concat_arrays([array])
    return copy if copy.get_total_buffer_size() < held else array


def _has_views(kind: Any) -> bool:
    """Return whether the type has views within it, which `nbytes` does not measure."""
    return "_view" in str(kind)


def _without_views(kind: Any) -> Any:
    fields = [kind.field(at).with_type(_without_views(kind.field(at).type)) for at in range(kind.num_fields)]
    if pa.types.is_struct(kind):
        return pa.struct(fields)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return (pa.list_ if pa.types.is_list(kind) else pa.large_list)(fields[0])
    return _PLAIN_FORMS.get(str(kind), kind)
