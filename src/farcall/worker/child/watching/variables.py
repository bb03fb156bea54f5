"""Notices which environment variables the user's own code reads by name."""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from ....packing.inspection.ownership import is_installed

# These functions of the standard library look up a name that their caller has given them.
_PASSING_ON = frozenset(
    {"get", "getenv", "getenvb", "__contains__", "setdefault", "pop"} | {"expandvars", "expanduser", "home"}
)
_STANDARD = frozenset({"os", "collections", "_collections_abc", "posixpath", "ntpath", "pathlib"})


def notice_variables(on_read: Callable[[str], object]) -> None:
    """Call `on_read` with the name of each variable that is read from now on. To copy them all is to read none."""
    environ: Any = type(os.environ)
    get, iterate = environ.__getitem__, environ.__iter__
    # `dict(os.environ)` lists the names and then asks for each, all within one instruction of its caller.
    copying_at: list[object] = [None]

    @functools.wraps(get)
    def __getitem__(self: Any, name: Any) -> Any:
        frame = _asker(sys._getframe(1))
        if (
            frame
            and _is_the_users(frame)
            and (frame.f_code, frame.f_lasti) != copying_at[0]
            and type(name) in (str, bytes)
        ):
            on_read(os.fsdecode(name))
        return get(self, name)

    @functools.wraps(iterate)
    def __iter__(self: Any) -> Iterator[Any]:
        frame: FrameType | None = sys._getframe(1)
        while frame and _is_standard(frame):
            frame = frame.f_back
        if frame:
            copying_at[0] = frame.f_code, frame.f_lasti
            if _is_the_users(frame):
                # Nobody sees what is read from the copy, so the names that this function spells out count.
                for constant in frame.f_code.co_consts:
                    if type(constant) is str and constant.isidentifier() and constant.isupper():
                        on_read(constant)
        return iterate(self)  # type: ignore[no-any-return]

    environ.__getitem__, environ.__iter__ = __getitem__, __iter__


def _asker(frame: FrameType | None) -> FrameType | None:
    """Return the frame that chose the variable's name, past the standard library's functions that only pass it on."""
    while frame and frame.f_code.co_name in _PASSING_ON and _is_standard(frame):
        frame = frame.f_back
    return frame


def _is_standard(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _STANDARD


def _is_the_users(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    if file.startswith("<frozen") or is_installed(file):
        return False
    return not str(frame.f_globals.get("__name__")).startswith("farcall.")
