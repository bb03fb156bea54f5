"""Marks the copies of a user's generator that go to tasks, so that a worker can say which one a task drew from."""

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

from .. import context
from .libraries import library_of

_FROM_THE_SCRIPT, _FROM_A_TASK = b"s", b"t"


class SentGenerator:
    """A generator of which tasks get copies. It lasts as long as that generator, or while somebody holds it."""

    def __init__(self, token: bytes, name: str) -> None:
        self.token = token
        # What an error calls it.
        self.name = name
        # How many tasks it has been sent to, as far as that is known.
        self.tasks = 0
        # For the driver: who was first to draw from a copy, by the digest of the state in which that arrived.
        self.drawers: dict[bytes, Any] = {}


by_token: weakref.WeakValueDictionary[bytes, SentGenerator] = weakref.WeakValueDictionary()
# By the id of a generator's identity: a weak reference to that, and its origin. An older torch's are held for good.
_by_identity: dict[int, tuple[object, SentGenerator]] = {}

# On a worker, it is told of each copy that has been rebuilt, and of its origin's token.
on_arrival: Callable[[Any, bytes], None] | None = None


def _new_token() -> bytes:
    return (_FROM_A_TASK if on_arrival else _FROM_THE_SCRIPT) + os.urandom(12)


def is_from_a_task(token: bytes) -> bool:
    """Whether a worker has made the mark, for a generator in a task's result."""
    return token.startswith(_FROM_A_TASK)


def origin_of(generator: Any, token: bytes | None = None) -> SentGenerator:
    """With a `token`, the generator is itself a copy, and its own copies have the same origin."""
    library = library_of(generator)
    assert library
    identity = library.identity_of(generator)
    cls = type(generator)
    new = SentGenerator(token or _new_token(), f"of the class {cls.__module__.partition('.')[0]}.{cls.__qualname__}")
    try:
        reference: object = weakref.ref(identity, functools.partial(_by_identity.pop, id(identity)))
    except TypeError:
        reference = identity
    origin = _by_identity.setdefault(id(identity), (reference, new))[1]
    return by_token.setdefault(origin.token, origin)


def reduce_copy(generator: Any) -> Any:
    """The rule for a generator of the user's. It pickles as usual, and with a mark if it is on its way to a task."""
    notes = context.current.notes
    if not notes:
        return NotImplemented
    notes.generators.append(generator)
    if not notes.is_for_task:
        return NotImplemented
    recipe = generator.__reduce_ex__(5)
    if type(recipe) is not tuple:
        return recipe
    rebuild, arguments, state, items, pairs, set_state = (*recipe, None, None, None, None)[:6]
    return rebuild, arguments, (state, set_state, origin_of(generator).token), items, pairs, set_marked_state


def set_marked_state(generator: Any, marked: tuple[Any, Any, bytes]) -> None:
    state, set_state, token = marked
    if set_state:
        set_state(generator, state)
    elif state is not None:
        generator.__setstate__(state)
    if on_arrival:
        on_arrival(generator, token)
