"""Handles the generators behind `random` and `numpy.random` in code that Numba has compiled.

They are Numba's own, and only compiled code can seed them, which nothing shows. So they take the seed of NumPy or of
`random`. All use of their private parts is in this file.
"""

import functools
import marshal
import os
import threading
from typing import Any

from numba import _helperlib

from .libraries import RandomLibrary, Seed, add_library, libraries


class _Numba(RandomLibrary):
    """Stands for Numba, which has two process-wide generators in each thread, and no class for users' own."""

    name, generator_types = "numba", ()
    _position: object = None

    @property
    def seed(self) -> Seed | None:
        others = (libraries[name].seed for name in ("numpy.random", "random") if name in libraries)
        return _seed_from(next((seed for seed in others if seed and seed.digest), None))

    def start_stream(self, entropy: bytes | None) -> None:
        for number, pointer in enumerate(_pointers()):
            _helperlib.rnd_seed(pointer, (entropy or os.urandom(32)) + number.to_bytes(4))

    def get_state(self) -> Any:
        return list(map(_helperlib.rnd_get_state, _pointers()))

    def set_state(self, state: Any) -> None:
        for pointer, each in zip(_pointers(), state, strict=True):
            _helperlib.rnd_set_state(pointer, each)

    def snapshot(self) -> bytes:
        return marshal.dumps(self.get_state(), 2)

    def resume(self, snapshot: bytes) -> None:
        self.set_state(marshal.loads(snapshot))

    def position(self) -> object:
        """Only the thread that runs tasks has the generators that count, so any other gives the last answer."""
        if threading.current_thread() is threading.main_thread():
            self._position = self.get_state()
        return self._position

    def is_process_wide(self, generator: Any) -> bool:
        return False

    def state_of(self, generator: Any) -> Any:
        raise TypeError("Numba has no generator objects")

    def was_seeded_between(self, before: Any, after: Any) -> bool:
        raise TypeError("Numba has no generator objects")


def _pointers() -> tuple[int, int]:
    return _helperlib.rnd_get_np_state_ptr(), _helperlib.rnd_get_py_state_ptr()


@functools.lru_cache(maxsize=8)
def _seed_from(other: Seed | None) -> Seed | None:
    return Seed("numba", lambda: other.digest) if other else None


add_library(_Numba())
