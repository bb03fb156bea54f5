"""Watches EnergyPlus states, which pyenergyplus hands out as bare addresses.

`new_state` is made to return a `SimulatorState`, and every method that takes a state reports to that state's record.
A state that has not run travels as the list of calls that set it up. An address that is no state here never
reaches C.
"""

import ctypes
import functools
import gc
import os
import socket
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from ...errors import FarcallError, PackError, UnpackError
from .. import context

# Attribute of EnergyPlusAPI, method name, arguments after the state, keywords.
SetUpCall = tuple[str, str, tuple[Any, ...], dict[str, Any]]

NEW_STATE_ADVICE = "Make a state inside the task: state = api.state_manager.new_state()"
IMPORT_ADVICE = "Put `import farcall` before `new_state()`, and send the state as it was returned. " + NEW_STATE_ADVICE

# Python's collector cannot see how much memory a state holds, and a state's callbacks usually make a cycle.
_COPIES_BETWEEN_COLLECTIONS = 4


class SetUpLog:
    """The record of one state: the calls that have set it up, and how far in its life it is."""

    def __init__(self) -> None:
        self.calls: list[SetUpCall] = []
        self.has_run = False
        self.deleted = False
        # Callbacks are given the bare address, so after a run has begun that too stands for the state.
        self.address_given_out = False
        # For copies only: what frees the state, and the C callbacks that it needs or was sent with.
        self.free: Any = None
        self.thunks: list[object] = []
        self.came_with_callbacks = False


class SimulatorState(int):
    """A state's address, with its record."""

    record: SetUpLog

    def __copy__(self) -> "SimulatorState":
        return self

    def __deepcopy__(self, memo: object) -> "SimulatorState":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if self.record.deleted:
            raise PackError("this EnergyPlus state was deleted", NEW_STATE_ADVICE)
        if self.record.has_run or _engine_has_read_input(self):
            raise PackError(
                "this EnergyPlus state has run, and a simulation's memory cannot be copied",
                "Call api.state_manager.reset_state(state) and set it up again, or make a new one.",
            )
        context.mark_single_use()
        # The calls come after the state itself, because their callbacks may refer to it.
        return rebuild_state, (engine_version(),), {"calls": list(self.record.calls)}

    def __setstate__(self, saved: dict[str, list[SetUpCall]]) -> None:
        for part, method, args, kwargs in saved["calls"]:
            api = _replaying_api()
            api.functional.initialized = False
            getattr(getattr(api, part), method)(self, *args, **kwargs)
        self.record.came_with_callbacks = bool(self.record.thunks)


_lock = threading.RLock()
_records: weakref.WeakValueDictionary[int, SetUpLog] = weakref.WeakValueDictionary()
# States that the program made live until it deletes them. Copies live while something refers to them.
_kept: dict[int, SetUpLog] = {}
_copies: weakref.WeakSet[SetUpLog] = weakref.WeakSet()
rebuilt_libraries: weakref.WeakSet[Any] = weakref.WeakSet()
_watching = False
# Whether the engine was loaded before the watch began, so that there may be states without a record.
began_late = False


def engine_version() -> str:
    from pyenergyplus.func import Functional

    return str(Functional.ep_version()).partition("-")[0]


def new_api(version: str, plugin: bool = False) -> Any:
    """An API object for something that has travelled. It takes only states that were made in this process."""
    from pyenergyplus.api import EnergyPlusAPI

    watch()
    if version != engine_version():
        raise UnpackError(f"{_here()} has EnergyPlus {engine_version()}, but the sender has {version}")
    try:
        api = EnergyPlusAPI(plugin)
    except OSError as error:
        raise UnpackError(f"{_here()} cannot load the EnergyPlus library: {error}") from error
    rebuilt_libraries.add(api.api)
    return api


def rebuild_state(version: str) -> SimulatorState:
    api = new_api(version)
    if _copies and len(_copies) % _COPIES_BETWEEN_COLLECTIONS == 0:
        gc.collect()
    state: SimulatorState = api.state_manager.new_state()
    _copies.add(_kept.pop(state))
    state.record.free = weakref.finalize(state.record, api.api.stateDelete, int(state))
    state.record.free.atexit = False
    return state


@functools.cache
def _replaying_api() -> Any:
    api = new_api(engine_version())
    # The sender checked each callback's signature. Here, one that is part of a cycle may be only half built.
    api.runtime._check_callback_args = lambda *args: None
    return api


def _engine_has_read_input(state: SimulatorState) -> bool:
    """Return whether the state has run, even if that was started through the C library itself."""
    exchange = _replaying_api().exchange
    ask = getattr(exchange, "get_input_file_path", None)
    return ask is not None and str(ask.__wrapped__(exchange, state)) not in ("", ".")


def _here() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def _record_of(owner: Any, state: Any) -> SetUpLog | None:
    """The state's record, or None if it may be older than the watch. Raises for what is no state."""
    if type(state) is SimulatorState:
        if state.record.deleted:
            raise FarcallError(f"this EnergyPlus state was deleted, perhaps by an earlier task\n{NEW_STATE_ADVICE}")
        return state.record
    is_pointer = isinstance(state, ctypes.c_void_p)
    address = state.value if is_pointer else state
    record = _records.get(address) if isinstance(address, int) else None
    rebuilt = owner.api in rebuilt_libraries
    # Two processes can lay out memory alike, so a number that was sent may equal the address of a state here.
    if record and (record.address_given_out or is_pointer or not rebuilt):
        return record
    # A plugin is handed a state that the engine made.
    if not rebuilt and (began_late or "pyenergyplus.plugin" in sys.modules):
        return None
    raise UnpackError(
        f"{state!r} is not an EnergyPlus state of {_here()}: it was deleted, or sent as a plain number\n"
        + IMPORT_ADVICE
    )


def _new_state(method: Callable[..., int]) -> Callable[..., SimulatorState]:
    def new_state(self: Any) -> SimulatorState:
        address = method(self)
        state = SimulatorState(address)
        state.record = _records[address] = _kept[address] = SetUpLog()
        return state

    return new_state


def _before_run(record: SetUpLog) -> None:
    if record.has_run:
        raise FarcallError(
            "this EnergyPlus state has already run, perhaps in an earlier task on this worker\n"
            f"{NEW_STATE_ADVICE}, or call reset_state(state) and set it up again."
        )
    if record.came_with_callbacks and record.address_given_out and not record.thunks:
        raise FarcallError(
            "this EnergyPlus state lost the callbacks that it was sent with when it was reset, perhaps by an "
            "earlier task on this worker\nRegister the callbacks inside the task, after reset_state(state)."
        )
    record.has_run = record.address_given_out = True
    record.calls = []


def _register(record: SetUpLog, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Register a callback, and have a copied state hold it itself.

    pyenergyplus keeps callbacks in a global list, which would keep every copy and its task alive.
    """
    names = method.__globals__
    kept = names.get("all_callbacks", names.get("error_callbacks", []))
    count = len(kept)
    result = method(*args, **kwargs)
    if record.free:
        record.thunks += kept[count:]
        del kept[count:]
    return result


def _watched(part: str | None, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method that takes a state, so that it reports to that state's record.

    `part` is the attribute of the API on which to replay the call, or None if there is no need to.
    """
    registers = name.startswith("callback_")

    def watched(self: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
        record = _record_of(self, state)
        if record is None:
            return method(self, state, *args, **kwargs)
        if name == "run_energyplus":
            _before_run(record)
        replay = part and not record.has_run and not (name == "initialize" and self.initialized)
        if registers:
            with _lock:
                result = _register(record, method, self, state, *args, **kwargs)
        else:
            result = method(self, state, *args, **kwargs)
        if name == "reset_state":
            record.calls, record.thunks, record.has_run = [], [], False
        elif name == "delete_state":
            _forget(record, getattr(state, "value", state))
        elif part and replay:
            record.calls.append((part, name, args, kwargs))
        return result

    return watched


def _forget(record: SetUpLog, address: int) -> None:
    record.calls, record.thunks, record.deleted = [], [], True
    if record.free:
        record.free.detach()
    for table in (_records, _kept):
        if table.get(address) is record:
            del table[address]


def _engine_is_loaded(path: str) -> bool:
    if not hasattr(os, "RTLD_NOLOAD"):
        return True
    try:
        ctypes.CDLL(path, mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def watch() -> None:
    global _watching, began_late
    from pyenergyplus import api, datatransfer, func, runtime, state

    with _lock:
        if _watching:
            return
        _watching, began_late = True, _engine_is_loaded(api.api_path())
        manager = state.StateManager
        manager.new_state = functools.wraps(manager.new_state)(_new_state(manager.new_state))
        replayed = {
            runtime.Runtime: "runtime",
            datatransfer.DataExchange: "exchange",
            func.Functional: "functional",
        }
        for cls in (
            *replayed,
            manager,
            api.EnergyPlusAPI,
            func.Psychrometrics,
            func.Glycol,
            func.Refrigerant,
        ):
            for name, method in list(vars(cls).items()):
                code = getattr(method, "__code__", None)
                if code and code.co_varnames[1:2] == ("state",) and name != "__init__":
                    # These three change the state only through `initialize`, which is recorded.
                    part = None if name in ("glycol", "refrigerant", "psychrometrics") else replayed.get(cls)
                    setattr(cls, name, functools.wraps(method)(_watched(part, name, method)))
