"""Notices the seeds of `random`, and handles its generators. All use of its private parts is in this file."""

import _random
import functools
import marshal
import os
import random
import sys
import weakref
from collections.abc import Collection
from typing import Any

from ..inspection.ownership import is_installed
from . import twister
from .libraries import RandomLibrary, Seed, add_library, entropy_for_a_generator, is_entropy_wanted

_PROCESS_WIDE: random.Random = vars(random)["_inst"]


class _Python(RandomLibrary):
    """Stands for the module `random`, whose process-wide generator is the `Random` behind its functions."""

    name, generator_types = "random", (random.Random,)

    def start_stream(self, entropy: bytes | None) -> None:
        _PROCESS_WIDE.seed(None if entropy is None else int.from_bytes(entropy))

    def get_state(self) -> Any:
        return _PROCESS_WIDE.getstate()

    def set_state(self, state: Any) -> None:
        _PROCESS_WIDE.setstate(state)

    def snapshot(self) -> bytes:
        return marshal.dumps(self.get_state(), 2)

    def resume(self, snapshot: bytes) -> None:
        self.set_state(marshal.loads(snapshot))

    def position(self) -> object:
        return _random.Random.getstate(_PROCESS_WIDE)

    def is_process_wide(self, generator: Any) -> bool:
        return generator is _PROCESS_WIDE or issubclass(type(generator), random.SystemRandom)

    def seed_anew(self, entropies: Collection[int]) -> None:
        for generator, entropy in list(_made_on_import.items()):
            if entropy in entropies and not self.was_seeded_between(
                self.state_of(random.Random(entropy)), self.state_of(generator)
            ):
                _seed(generator, int.from_bytes(os.urandom(32)))

    def state_of(self, generator: Any) -> Any:
        return _random.Random.getstate(generator), getattr(generator, "gauss_next", None)

    def was_seeded_between(self, before: Any, after: Any) -> bool:
        return twister.was_seeded_between(before[0][: twister.N], after[0][: twister.N])


_library = _Python()


class _Reporting(_random.Random):
    """Stands between `random.Random` and its base, so it hears of every seed, whichever name the caller has used."""

    __slots__ = ()

    def seed(self, n: Any = None, /) -> None:
        super().seed(n)
        _library.seeded(None if n is None else Seed(_library.name, lambda: _start_from(_random.Random(n).getstate())))

    def getstate(self) -> Any:
        state = super().getstate()
        _library.saved(hash(state))
        return state

    def setstate(self, state: Any, /) -> None:
        super().setstate(state)
        _library.restored(hash(state), lambda: _start_from(state))


class Random(random.Random, _Reporting):
    """The class of the generator behind the module's functions. Copies of that are ordinary generators."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return random.Random


def _start_from(state: tuple[int, ...]) -> bytes:
    return twister.as_bytes(state[: twister.N], state[twister.N])


def _earlier_start(state: tuple[int, ...]) -> bytes | None:
    """The start of a generator that was in this state when farcall was imported."""
    block = state[: twister.N]
    if twister.is_unused(block, state[twister.N]):
        return _start_from(state) if twister.is_from_key(block) else None
    seeded = twister.find_seeded_block(block)
    return twister.as_bytes(seeded, twister.N) if seeded else None


_seed = random.Random.seed
# The generators that the user's code has made without a seed during an import, each with the entropy that it was given.
_made_on_import: weakref.WeakKeyDictionary[random.Random, int] = weakref.WeakKeyDictionary()


@functools.wraps(_seed)
def _seed_with_known_entropy(self: random.Random, a: Any = None, version: int = 2) -> None:
    """Let the import of one of the user's modules record, or repeat, what the system gives to a new generator."""
    if a is None and is_entropy_wanted() and type(self) is random.Random:
        caller: Any = sys._getframe(1)
        if not is_installed((caller.f_back if caller.f_globals is vars(random) else caller).f_code.co_filename):
            a = _made_on_import[self] = entropy_for_a_generator(int.from_bytes(os.urandom(16)))
    _seed(self, a, version)


def _watch() -> None:
    random.Random.seed = _seed_with_known_entropy  # type: ignore[method-assign]
    found = _random.Random.getstate(_PROCESS_WIDE)
    _library.seeded(Seed(_library.name, lambda: _earlier_start(found)))
    _PROCESS_WIDE.__class__ = Random
    add_library(_library)


_watch()
