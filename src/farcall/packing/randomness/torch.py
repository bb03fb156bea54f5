"""Notices the seeds of torch, and handles its generators. All use of their private parts is in this file."""

import _random
import ctypes
import functools
import struct
import sys
from typing import Any

import torch

from . import twister
from .libraries import RandomLibrary, Seed, add_library

# A seed that torch has chosen itself has 64 random bits.
_LARGEST_USUAL_SEED = 1 << 32
# The words of the twister, in the state of a generator of the CPU. They follow its seed and three counters.
_WORDS, _WORDS_AT = struct.Struct(f"={twister.N}Q"), 24


class _Torch(RandomLibrary):
    """Stands for torch. A state holds the seed that it came from, so that seed tells one saved state from another."""

    name, generator_types = "torch", (torch.Generator,)

    @property
    def seed(self) -> Seed | None:
        value = torch.initial_seed()
        self.restored(value, functools.partial(_start_of, value))
        self._remember(value, self._seed)
        return self._seed

    def will_be_seeded(self, value: int, *, at_random: bool) -> None:
        value %= 1 << 64
        self._remember(value, None if at_random else Seed(self.name, functools.partial(_start_of, value)))
        self.seeded(self._seed)
        if not at_random:
            self._tell_of_a_seed()

    def poll(self) -> Any:
        return torch.default_generator.initial_seed

    def start_stream(self, entropy: bytes | None) -> None:
        if entropy is None:
            torch.seed()
            return
        torch.manual_seed(int.from_bytes(entropy[:8]))
        # The CPU's generator uses only 32 bits of a seed, so among 100,000 tasks two would probably share a stream.
        state = bytearray(_as_bytes(torch.default_generator))
        _WORDS.pack_into(state, _WORDS_AT, *_random.Random(int.from_bytes(entropy)).getstate()[: twister.N])
        torch.default_generator.set_state(torch.frombuffer(state, dtype=torch.uint8))

    def get_state(self) -> Any:
        on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        return torch.get_rng_state(), on_gpus

    def set_state(self, state: Any) -> None:
        torch.set_rng_state(state[0])
        torch.cuda.set_rng_state_all(state[1])

    def snapshot(self) -> bytes:
        """Only that of the CPU, since a worker has other devices."""
        return _as_bytes(torch.default_generator)

    def resume(self, snapshot: bytes) -> None:
        torch.default_generator.set_state(torch.frombuffer(bytearray(snapshot), dtype=torch.uint8))

    def position(self) -> object:
        """Where an accelerator is in use, every task is taken to draw."""
        if torch.cuda.is_initialized() or torch.backends.mps.is_available():
            return object()
        return _as_bytes(torch.default_generator)

    def is_process_wide(self, generator: Any) -> bool:
        return any(generator is default for default in (torch.default_generator, *torch.cuda.default_generators))

    def state_of(self, generator: Any) -> Any:
        return generator.initial_seed(), _as_bytes(generator)

    def was_seeded_between(self, before: Any, after: Any) -> bool:
        return bool(before[0] != after[0])


_library = _Torch()


def _as_bytes(generator: Any) -> bytes:
    state = generator.get_state()
    return ctypes.string_at(state.data_ptr(), state.numel())


def _start_of(value: int) -> bytes:
    return value.to_bytes(8)


def _watch() -> None:
    """Whichever name `torch.manual_seed` is called by, it calls `torch.cuda.manual_seed_all`, with or without a GPU."""
    seed_gpus = torch.cuda.manual_seed_all

    @functools.wraps(seed_gpus, assigned=("__name__", "__qualname__", "__doc__"))
    def manual_seed_all(seed: int) -> None:
        seed_gpus(seed)
        _library.will_be_seeded(int(seed), at_random=sys._getframe(1).f_code is torch.random.seed.__code__)

    manual_seed_all.__module__ = "torch.cuda"
    torch.cuda.manual_seed_all = manual_seed_all
    was_called = torch.cuda._lazy_seed_tracker.manual_seed_all_cb is not None
    value = torch.initial_seed()
    _library.will_be_seeded(value, at_random=value >= _LARGEST_USUAL_SEED and not was_called)
    add_library(_library)


_watch()
