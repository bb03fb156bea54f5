"""Notices the seeds of `numpy.random`, and handles its generators. All use of its private parts is in this file."""

import copy
import ctypes
import functools
import gc
import marshal
import pickle
from collections.abc import Collection
from typing import Any

import numpy as np

from . import twister
from .libraries import RandomLibrary, Seed, add_library, entropy_for_a_generator

# Not `np.random`, which is not set until its import has ended.
from numpy.random import bit_generator, mtrand  # isort: skip
from numpy.random import MT19937 as _MT19937, BitGenerator, Generator, RandomState, SeedSequence  # isort: skip

_PROCESS_WIDE: Any = mtrand._rand
_STATE: Any = vars(_MT19937)["state"]
_fresh_entropy: Any = vars(bit_generator)["randbits"]
# In bytes: a block and the position in it.
_SIZE_OF_STATE = 4 * twister.N + 4


class _NumPy(RandomLibrary):
    """Stands for `numpy.random`, whose process-wide generator is the `RandomState` behind its functions."""

    name, generator_types = "numpy.random", (Generator, RandomState, BitGenerator, SeedSequence)

    def __init__(self) -> None:
        super().__init__()
        self.bits: Any = None

    @property
    def seed(self) -> Seed | None:
        """A bit generator that the script has put in place counts as a seed."""
        if (bits := _PROCESS_WIDE._bit_generator) is not self.bits:
            self.bits, state = bits, pickle.dumps(_plain(bits.state))
            self._seed = Seed(self.name, lambda: state)
        return self._seed

    def poll(self) -> Any:
        return mtrand.get_bit_generator

    def start_stream(self, entropy: bytes | None) -> None:
        mtrand.seed(None if entropy is None else np.frombuffer(entropy, "<u4"))

    def get_state(self) -> Any:
        return _PROCESS_WIDE.get_state(legacy=False)

    def set_state(self, state: Any) -> None:
        _PROCESS_WIDE.set_state(state)

    def snapshot(self) -> bytes:
        return marshal.dumps((type(_PROCESS_WIDE._bit_generator).__name__, _listed(self.get_state())), 2)

    def resume(self, snapshot: bytes) -> None:
        kind, state = marshal.loads(snapshot)
        if kind != type(_PROCESS_WIDE._bit_generator).__name__:
            mtrand.set_bit_generator(MT19937() if kind == "MT19937" else getattr(np.random, kind)())
        self.set_state(state)

    def position(self) -> object:
        bits = _PROCESS_WIDE._bit_generator
        if isinstance(bits, MT19937):  # Its `state` takes a hundred times as long.
            return ctypes.string_at(bits.ctypes.state_address, _SIZE_OF_STATE)
        return _plain(bits.state)

    def is_process_wide(self, generator: Any) -> bool:
        return _bits_of(generator) is _PROCESS_WIDE._bit_generator

    def seed_anew(self, entropies: Collection[int]) -> None:
        """A bit generator refers to its `SeedSequence`, and spawned children have their parent's entropy."""
        objects: list[Any] = gc.get_objects()
        sequences: dict[int, Any] = {
            id(each): each
            for each in objects
            if type(each) is SeedSequence and type(each.entropy) is int and each.entropy in entropies
        }
        for each in sequences.values():
            each.__init__(_fresh_entropy(128), spawn_key=each.spawn_key, pool_size=each.pool_size)
        for each in objects:
            if issubclass(type(each), BitGenerator) and id(each._seed_seq) in sequences:
                each.state = type(each)(each._seed_seq).state

    def seed_of(self, generator: Any) -> object:
        sequence = getattr(_bits_of(generator), "_seed_seq", None)
        return repr(sequence) if type(sequence) is SeedSequence else None

    def identity_of(self, generator: Any) -> object:
        """Unlike a generator, its lock can be held weakly, and so can the pool of a `SeedSequence`."""
        return generator.pool if isinstance(generator, SeedSequence) else _bits_of(generator).lock

    def holder_of_state(self, generator: Any) -> Any:
        """A `RandomState` may have a normal value in hand."""
        return generator if isinstance(generator, RandomState) else _bits_of(generator)

    def state_of(self, generator: Any) -> Any:
        """To spawn children counts as a draw, since copies spawn the same ones."""
        if isinstance(generator, SeedSequence):
            return {"pool": _plain(generator.pool)}, generator.n_children_spawned
        bits = _bits_of(generator)
        state = generator.get_state(legacy=False) if isinstance(generator, RandomState) else bits.state
        return _plain(state), getattr(bits._seed_seq, "n_children_spawned", 0)

    def was_seeded_between(self, before: Any, after: Any) -> bool:
        old, new = before[0].get("state", {}), after[0].get("state", {})
        if after[0].get("bit_generator") == "MT19937":
            return twister.was_seeded_between(
                *(np.frombuffer(state["key"], np.uint32).tolist() for state in (old, new))
            )
        # No draw changes the increment of a PCG or the key of a Philox.
        return any(old.get(name) != new.get(name) for name in ("inc", "key"))


_library = _NumPy()


class MT19937(_MT19937):  # type: ignore[misc]
    """The bit generator behind the functions of `numpy.random`. It hears of every seed, whichever name the caller used.

    It has its base's name because that is part of a state. Copies of it are ordinary ones.
    """

    def _legacy_seeding(self, seed: Any) -> None:
        super()._legacy_seeding(seed)
        if self is _PROCESS_WIDE._bit_generator:
            _library.bits = self
            _library.seeded(
                None if seed is None else Seed(_library.name, functools.partial(_start_of, copy.copy(seed)))
            )

    @property
    def state(self) -> Any:
        state = _STATE.__get__(self)
        if self is _library.bits:
            _library.saved(hash(_start_from(state)))
        return state

    @state.setter
    def state(self, state: Any) -> None:
        _STATE.__set__(self, state)
        if self is _library.bits:
            start = _start_from(_STATE.__get__(self))
            _library.restored(hash(start), lambda: start)

    def __reduce__(self) -> Any:
        ordinary = _MT19937(self._seed_seq)
        if self._seed_seq is None:
            ordinary._legacy_seeding(0)
        ordinary.state = self.state
        return ordinary.__reduce__()


def _bits_of(generator: Any) -> Any:
    return getattr(generator, "_bit_generator", generator)


def _plain(state: Any) -> Any:
    """A state with bytes in place of its arrays."""
    if isinstance(state, dict):
        return {name: _plain(part) for name, part in state.items()}
    return state.tobytes() if isinstance(state, np.ndarray) else state


def _listed(state: Any) -> Any:
    """A state with lists in place of its arrays."""
    if isinstance(state, dict):
        return {name: _listed(part) for name, part in state.items()}
    return state.tolist() if isinstance(state, np.ndarray | np.generic) else state


def _start_from(state: Any) -> bytes:
    return twister.as_bytes(state["state"]["key"].tolist(), state["state"]["pos"])


def _start_of(seed: Any) -> bytes:
    return _start_from(RandomState(seed).get_state(legacy=False))


def _earlier_start(state: Any) -> bytes:
    """The start of a generator that had been seeded, and was in this state, when farcall was imported."""
    seeded = twister.find_seeded_block(state["state"]["key"].tolist())
    return twister.as_bytes(seeded, twister.N) if seeded else _start_from(state)


def _watch() -> None:
    found = _PROCESS_WIDE._bit_generator
    if type(found) is _MT19937:
        state, bits = _library.get_state(), MT19937(found._seed_seq)
        if found._seed_seq is None:  # `numpy.random.seed` drops it.
            bits._legacy_seeding(0)
            _library.seeded(Seed(_library.name, lambda: _earlier_start(state)))
        mtrand.set_bit_generator(bits)
        _library.set_state(state)
        _library.bits = bits
    vars(bit_generator)["randbits"] = lambda bits: entropy_for_a_generator(_fresh_entropy(bits))
    add_library(_library)


_watch()
