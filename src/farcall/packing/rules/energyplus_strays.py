"""Recognises EnergyPlus states that were made before the watch began, and so are plain numbers.

Only a process that loaded the engine before it imported farcall can have any, or pays for this.
"""

import ctypes
import functools
import os
import sys
from types import FrameType

from ...errors import PackError
from .. import context
from . import energyplus_states as states

_REASON = "this number is the address of an EnergyPlus state that was made before farcall was imported"
_WORD = ctypes.sizeof(ctypes.c_void_p)


def watch() -> None:
    states.watch()
    if states.began_late and _refuse_stray not in context.number_checks:
        context.number_checks.append(_refuse_stray)


def _first_word(address: int) -> bytes | None:
    """The word at `address`, or None if that cannot be read."""
    try:
        if sys.platform == "win32":
            return ctypes.string_at(address, _WORD)
        # Given a bad address, the kernel returns an error where a direct read would crash.
        reader, writer = os.pipe()
        try:
            os.write(writer, (ctypes.c_char * _WORD).from_address(address))
            return os.read(reader, _WORD)
        finally:
            os.close(reader)
            os.close(writer)
    except OSError:
        return None


@functools.cache
def _mark_of_a_state() -> bytes:
    """A state is a C++ object, so each begins with the same pointer to its class's virtual table."""
    manager = states.new_api(states.engine_version()).state_manager
    state = manager.new_state()
    mark = ctypes.string_at(state, _WORD)
    manager.delete_state(state)
    return mark


def _refuse_stray(number: int) -> None:
    if 1 << 20 < number < 1 << 56 and number % (2 * _WORD) == 0:
        word = _first_word(number)
        if word is not None and word == _mark_of_a_state():
            raise PackError(_REASON, states.IMPORT_ADVICE)


def refuse_any_in_foreign_payload() -> None:
    """Another library's pickler shows us no numbers, so find what it was given and look through that."""
    from ..hooks import foreign
    from ..parts import pack

    if not states.began_late or foreign.current.kind == "farcall":
        return
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name not in ("dump", "dumps"):
        frame = frame.f_back
    if frame is None:
        return
    try:
        # The argument is `x` in Dask, and `obj` in cloudpickle, dill and multiprocessing.
        foreign.run_as("farcall", pack, frame.f_locals.get("obj", frame.f_locals.get("x")))
    except PackError as error:
        if error.reason == _REASON:
            raise
