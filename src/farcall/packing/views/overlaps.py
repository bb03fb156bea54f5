"""Finds the views among some objects whose memory overlaps, and gives each its place in a block."""

import array
import itertools
import mmap
import sys
from collections.abc import Callable, Container, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from .kinds import kind_of

if TYPE_CHECKING:
    from .blocks import PlaceInBlock, SharedBlock
    from .extents import Extent

# Gives the ids of all that the payload holds. That takes time, so it is called only when it matters.
HeldIds = Callable[[], Container[int]]


class Overlaps:
    """The blocks of one payload, as a `Sharing`. `private` has the holders of each private part, by the part's id."""

    def __init__(self, blocks: Sequence["SharedBlock"], private: dict[int, list[Any]]) -> None:
        self._blocks = {extent: block for block in blocks for extent in block.places}
        self._private = private
        self._copied = {id(holder) for holders in private.values() if len(holders) > 1 for holder in holders}

    def place_of(self, view: Any) -> "PlaceInBlock | None":
        """Return where a view is in its block, or None if it overlaps no other.

        It goes by address, because a recipe may make its views anew each time that it is asked.
        """
        from .blocks import PlaceInBlock

        extent = None if id(view) in self._private else _extent_of(view)
        if extent is None or extent not in self._blocks:
            return None
        return PlaceInBlock(self._blocks[extent], self._blocks[extent].places[extent])

    def must_be_copied(self, obj: object) -> bool:
        return id(obj) in self._copied

    def describe(self, objects: Iterable[Any]) -> list[tuple[Any, ...]]:
        """Which of these objects share what, in terms that are the same in every process."""
        numbers: dict[SharedBlock, int] = {}
        description = []
        for position, view in enumerate(_views_in(objects)):
            if place := self.place_of(view):
                description.append((position, numbers.setdefault(place.block, len(numbers)), *place.extent))
        return description


def find_overlaps(objects: Sequence[Any], held: HeldIds) -> Overlaps | None:
    """Look among the arrays, tensors and memoryviews of `objects`. Return None if none can change another."""
    if _are_plainly_apart(objects):
        return None
    views: dict[int, Any] = {}
    private: dict[int, list[Any]] = {}
    for obj in {id(obj): obj for obj in _of_a_kind(objects)}.values():
        if kind := kind_of(type(obj)):
            for view in kind.views_in(obj):
                views[id(view)] = view
            for part in kind.private_parts(obj):
                private.setdefault(id(part), []).append(obj)
    blocks = _blocks([view for key, view in views.items() if key not in private], held)
    return Overlaps(blocks, private) if blocks or any(len(holders) > 1 for holders in private.values()) else None


def _are_plainly_apart(objects: Sequence[Any]) -> bool:
    """A quick answer for the usual payloads: arrays that own their memory, or separate rows of such arrays."""
    ndarray = _class("numpy", "ndarray")
    if any(type(obj) is not ndarray for obj in objects):
        return False
    bases = [view.base for view in objects if view.base is not None]
    if not bases:
        return True
    if not all(type(base) is ndarray and base.base is None for base in bases):
        return False
    if not all(view.flags.forc for view in objects):
        return len(objects) == 1
    spans = sorted([(view.ctypes.data, view.nbytes) for view in objects])
    return all(start + size <= following for (start, size), (following, _) in itertools.pairwise(spans))


def _blocks(views: Sequence[Any], held: HeldIds) -> list["SharedBlock"]:
    owners = {id(owner): owner for owner in map(_owner_of, views)}
    whole = [owner for owner in owners.values() if _can_be_a_block(owner)]
    if whole:
        ids = held()
        whole = [owner for owner in whole if id(owner) in ids]
    if not whole and (len(views) < 2 or (len(owners) == len(views) and all(map(_owns_its_memory, owners.values())))):
        return []
    from .blocks import SharedBlock, address_of  # Slow to import
    from .extents import Extent, overlapping

    members: dict[Extent, list[Any]] = {}
    for view in views:
        if extent := _extent_of(view):
            members.setdefault(extent, []).append(view)
    owner_at = {Extent(address_of(owner), (memoryview(owner).nbytes,), (1,), 1, True): owner for owner in whole}
    extents = [*owner_at, *(extent for extent, alike in members.items() for _ in alike)]
    blocks = []
    for group in overlapping(extents):
        owner = next((owner_at[extent] for extent in group if extent in owner_at), None)
        blocks.append(SharedBlock({extent: members[extent] for extent in group if extent in members}, owner))
    return blocks


def _of_a_kind(objects: Sequence[Any]) -> list[Any]:
    """Return the objects that view memory. It asks about each class once, as there may be a great many objects."""
    classes = set(filter(kind_of, set(map(type, objects))))
    return [obj for obj in objects if type(obj) in classes] if classes else []


def _views_in(objects: Iterable[Any]) -> list[Any]:
    views = {id(view): view for obj in objects if (kind := kind_of(type(obj))) for view in kind.views_in(obj)}
    return list(views.values())


def _extent_of(view: Any) -> "Extent | None":
    kind = kind_of(type(view))
    return kind.extent_of(view) if kind else None


def _owner_of(view: Any) -> Any:
    """The object at the end of the chain of what it views."""
    ndarray = _class("numpy", "ndarray")
    while True:
        if isinstance(view, ndarray) and view.base is not None:
            view = view.base
        elif type(view) is memoryview:
            view = view.obj
        else:
            return view


def _owns_its_memory(owner: Any) -> bool:
    """Return whether only its own views can overlap it. A tensor, say, may have its memory from elsewhere."""
    if type(owner) in (bytes, bytearray, mmap.mmap):
        return True
    return isinstance(owner, _class("numpy", "ndarray")) and owner.flags.owndata


def _can_be_a_block(owner: Any) -> bool:
    """Whether it is a buffer that has its own way of travelling, so that its views must be rebuilt on it."""
    if type(owner) in (bytearray, array.array):
        return len(owner) > 0
    return isinstance(owner, _class("ctypes", "Array")) and bool(owner._b_needsfree_)


def _class(module: str, name: str) -> Any:
    """Return a class for `isinstance`, or an empty tuple if its module is not imported, and so has no instances."""
    return getattr(sys.modules.get(module), name, ())
