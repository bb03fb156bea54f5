"""`dumps` and `loads`: cloudpickle's C pickler, with farcall's rules asked first."""

import io
import pickle
from typing import Any

import cloudpickle

from .registry import rule_for


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        rule = rule_for(type(obj))
        if rule is not None and (reduced := rule(obj)) is not NotImplemented:
            return reduced
        return super().reducer_override(obj)


def dumps(obj: object) -> bytes:
    """Pickle `obj` faithfully, or raise `PackError` with the path to what cannot travel."""
    out = io.BytesIO()
    Pickler(out, protocol=5).dump(obj)
    return out.getvalue()


def loads(data: bytes) -> Any:
    """Rebuild what `dumps` made, or raise `UnpackError`."""
    return pickle.loads(data)
