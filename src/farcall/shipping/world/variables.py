"""Knows which environment variables the script has set, as against those it inherited or a library set for itself.

Only the script's go to a cluster, where the others would be wrong for the machine. Their earlier values are kept too,
since a worker's import of a module must find what the client's import found.
"""

import os
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from ...system.call_hooks import call_after
from ...system.variables import belongs_to_the_job
from .owners import MACHINERY, is_users_namespace, library_of, namespace_of

# Where a machine keeps its programs and libraries.
_PATHS = re.compile(r"(.*LIBRARY_|PYTHON)?PATH|(PYTHON)?HOME|LD_PRELOAD")
_PLUMBING = ("os", "_collections_abc", "collections.abc")
_SET_FOR_THEMSELVES = (MACHINERY - {"pytest", "_pytest", "IPython"}) | {"importlib", "_frozen_importlib", "dask"}

# The working folder when farcall was imported, unless that is gone.
try:
    FIRST_FOLDER: str | None = os.getcwd()
except FileNotFoundError:
    FIRST_FOLDER = None

# By name: True if the user's own code set it, and False if a function that this code called did, as `load_dotenv` does.
_set: dict[str, bool] = {}
# For each mark: the variables that the script has set between it and the next, with their values at the mark.
_former: list[dict[str, str | None]] = []


def set_by_the_script() -> dict[str, str | None]:
    """The variables that go with tasks, with None for one that the script has removed."""
    names = [name for name, is_own in list(_set.items()) if is_own or name in os.environ]
    return {name: os.environ.get(name) for name in names if _goes_with_tasks(name)}


def mark() -> int:
    """A number for the variables as they are now. It is the same until the script sets one."""
    if not _former or _former[-1]:
        _former.append({})
    return len(_former) - 1


def former_values() -> list[dict[str, str | None]]:
    """A variable's value at a mark is in the first dict from there on that has it, or else is the present one."""
    return [dict(values) for values in _former if values]


def _goes_with_tasks(name: str) -> bool:
    return not belongs_to_the_job(name) and not _PATHS.fullmatch(name)


def is_set_by_own_code(name: str) -> bool:
    return _set.get(name, False)


def start(own_modules: list[str]) -> None:
    """Begin to watch. `own_modules` are the user's that have been imported so far."""
    for name in "putenv", "unsetenv":
        call_after(os, name, _on_change)
    _note_earlier_variables(own_modules)


def _on_change(name: Any, *_: Any) -> None:
    frame = sys._getframe(2)
    if frame.f_globals.get("__name__") == "os":  # Otherwise `os.environ` does not change.
        _note(os.fsdecode(name), frame)


def _note(name: str, frame: types.FrameType | None) -> None:
    is_direct = True
    while frame and not is_users_namespace(frame.f_globals):
        module = str(frame.f_globals.get("__name__"))
        if library_of(module) in _SET_FOR_THEMSELVES:
            return
        is_direct = is_direct and module in _PLUMBING
        frame = frame.f_back
    if frame:
        _set[name] = is_direct or _set.get(name, False)
        if _former and _goes_with_tasks(name):
            _former[-1].setdefault(name, os.environ.get(name))  # That changes only after this.


def _note_earlier_variables(own_modules: list[str]) -> None:
    """Those that were set before farcall was imported are the script's if its code names them."""
    inherited = _inherited()
    if inherited == dict(os.environ):
        return
    from ...packing.inspection.usage import usage_of
    from .script import script_code

    code = [part.code for part in script_code()]
    for module in own_modules:
        try:
            code.append(namespace_of(sys.modules[module])["__loader__"].get_code(module))
        except (AttributeError, OSError, SyntaxError, ImportError):
            continue
    code = [each for each in code if each and not {"environ", "load_dotenv"}.isdisjoint(usage_of(each).names)]
    if inherited is None:
        _set.update({name: True for each in code for name in usage_of(each).assigned if name in os.environ})
    elif code:
        words = set(_texts_in(tuple(code)))
        _set.update({name: name in words for name, _ in inherited.items() ^ os.environ.items()})


def _texts_in(constant: object) -> Iterator[str]:
    if type(constant) is str:
        yield constant
    elif isinstance(constant, types.CodeType):
        yield from _texts_in(constant.co_consts)
    elif isinstance(constant, tuple):
        for part in constant:
            yield from _texts_in(part)


def _inherited() -> dict[str, str] | None:
    """The variables that this process started with, where the system keeps them."""
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = [os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0") if entry]
    except OSError:
        return None
    return {name: value for name, _, value in entries}
