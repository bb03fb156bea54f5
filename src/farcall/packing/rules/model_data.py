"""What the rules for XGBoost and LightGBM share: saving through a temporary file, and knowing a data set's copies."""

import os
import tempfile
import uuid
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

# A training set and all its copies share a token, by which a validation set that was sent apart knows them.
# It is a tuple so that it also has an identity, which only objects from the same payload share.
Token = tuple[str]
lineage: weakref.WeakKeyDictionary[Any, Token] = weakref.WeakKeyDictionary()


def lineage_of(data: object) -> Token:
    return lineage.setdefault(data, (uuid.uuid4().hex,))


def pickles_itself(cls: type) -> bool:
    return any(
        getattr(cls, name) is not getattr(object, name) for name in ("__reduce__", "__reduce_ex__", "__getstate__")
    )


def with_subclasses(cls: Any) -> list[type]:
    return [cls, *(found for child in cls.__subclasses__() for found in with_subclasses(child))]


def saved_by(save: Callable[[str], object]) -> bytes:
    """Return the bytes that `save` writes. Both libraries write their binary format only to a named file."""
    with tempfile.TemporaryDirectory(prefix="farcall-") as folder:
        path = os.path.join(folder, "data.bin")
        save(path)
        with open(path, "rb") as file:
            return file.read()


def loaded_by(load: Callable[[str], T], binary: bytes) -> T:
    with tempfile.TemporaryDirectory(prefix="farcall-") as folder:
        path = os.path.join(folder, "data.bin")
        with open(path, "wb") as file:
            file.write(binary)
        return load(path)
