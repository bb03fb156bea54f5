"""Finds the file that knows how a type views memory. Each is loaded only once its library is."""

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from .. import registry

if TYPE_CHECKING:
    from .blocks import PlaceInBlock
    from .extents import Extent

_FILES = {
    "builtins.memoryview": "memoryviews",
    "numpy.ndarray": "numpy",
    "pandas.core.generic.NDFrame": "pandas",
    "pandas.core.base.IndexOpsMixin": "pandas",
    "torch.Tensor": "torch",
    "torch.storage.UntypedStorage": "torch",
}


class Sharing(Protocol):
    """What the parts of a payload were found to have in common."""

    def place_of(self, view: Any) -> "PlaceInBlock | None":
        """Where a view is in its block, or None if it overlaps no other."""

    def must_be_copied(self, obj: object) -> bool:
        """Whether another object has one of its private parts too."""


class ViewKind(Protocol):
    """What each of those files defines: the module itself is the implementation of this protocol."""

    def covers(self, cls: type) -> bool:
        """Whether instances are pickled in the way that this file knows."""

    def views_in(self, obj: Any) -> Sequence[Any]:
        """The object and whichever of its parts its own pickle would copy."""

    def private_parts(self, obj: Any) -> Sequence[Any]:
        """The arrays within that must share with no other."""

    def extent_of(self, view: Any) -> "Extent | None":
        """Return where the view's items are, or None if it has none in this process's memory."""

    def reduce(self, obj: Any, sharing: Sharing | None) -> Any:
        """A recipe, or NotImplemented for the usual one. There is no `sharing` until some has been found."""


_kinds: dict[type, ViewKind | None] = registry.new_cache()


def kind_of(cls: type) -> ViewKind | None:
    if cls not in _kinds:
        _kinds[cls] = _find(cls)
    return _kinds[cls]


def _find(cls: type) -> ViewKind | None:
    for base in cls.__mro__:
        if name := _FILES.get(f"{base.__module__}.{base.__qualname__}"):
            kind: ViewKind = importlib.import_module(f".{name}", __package__)
            return kind if kind.covers(cls) else None
    return None
