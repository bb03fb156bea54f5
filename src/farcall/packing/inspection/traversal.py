"""The walk over an object graph that the questions about objects have in common.

Each question has its own idea of what an object holds: sharing looks at state, the check for changes at all that would
be pickled, and the watcher at anything that may be a path. So the walk only keeps track of what it has met. It goes a
level at a time and does not recurse, so that a caller can hand a whole level to a function that runs in C.
"""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from .nature import ATOMS


def traverse(roots: Iterable[Any], expand: Callable[[Collection[Any]], Iterable[Any]]) -> dict[int, Any]:
    """Return by id the roots and all that they lead to, breadth first, leaving out atoms such as numbers and text.

    `expand` is given the objects of one level that are new, and returns what they hold. Each object is given to it
    once, and is kept alive to the end, so that no temporary object takes the id of another.
    """
    seen: dict[int, Any] = {}
    level = list(roots)
    while not ATOMS.issuperset(map(type, level)):
        new = {id(obj): obj for obj in level if type(obj) not in ATOMS and id(obj) not in seen}
        seen |= new
        level = list(expand(new.values()))
    return seen
