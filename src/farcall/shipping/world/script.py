"""Finds the code of the script: what is running now, and in a notebook the cells that have run.

Some of what a script does leaves no trace that could be compared, such as an assignment in a library. Its bytecode
still shows that, and is there even when its source is not.
"""

import ast
import dis
import functools
import sys
import threading
import types
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...packing.inspection.usage import Usage, usage_of, usage_of_statements
from .owners import SCRIPT_NAMES, is_users_namespace, namespace_of


class ScriptCode(NamedTuple):
    """Holds one running function of the script, its top level or a notebook's cell, with the globals that it has."""

    code: types.CodeType
    namespace: dict[str, Any]
    # The offset up to which it may have run.
    stop: int

    @property
    def is_function(self) -> bool:
        return self.code.co_name != "<module>"

    def usage_so_far(self) -> Usage:
        return usage_of(self.code) if self.is_function else usage_of_statements(self.code, 0, self.stop)


def script_code() -> list[ScriptCode]:
    """Earlier cells first, and then the user's frames from the outermost on. A module's own import is left out."""
    main = namespace_of(sys.modules.get("__main__"))
    found = [ScriptCode(code, main, len(code.co_code)) for code in _earlier_cells()]
    for thread in dict.fromkeys([threading.main_thread().ident or 0, threading.get_ident()]):
        running = []
        frame = sys._current_frames().get(thread)
        while frame:
            if _is_scripts(frame):
                running.append(ScriptCode(frame.f_code, frame.f_globals, _furthest(frame.f_code, frame.f_lasti)))
            # No frame is kept: this one would be part of a cycle, and hold on to its callers' arguments.
            frame = frame.f_back
        found += reversed(running)
    return found


def names_that_the_script_assigns() -> set[str]:
    return {name for part in script_code() for name in usage_of(part.code).assigned}


def _is_scripts(frame: types.FrameType) -> bool:
    is_import = frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") not in SCRIPT_NAMES
    return not is_import and is_users_namespace(frame.f_globals)


@functools.lru_cache(maxsize=1024)
def _furthest(code: types.CodeType, offset: int) -> int:
    """In a loop, the statements below the present one may have run too."""
    ends = [step.offset for step in dis.get_instructions(code) if "BACKWARD" in step.opname and step.argval <= offset]
    return max([offset, *ends])


def _earlier_cells() -> Iterator[types.CodeType]:
    get_shell = namespace_of(sys.modules.get("IPython")).get("get_ipython")
    history = getattr(get_shell and get_shell(), "history_manager", None)
    if not history:
        return
    for cell in list(history.input_hist_parsed):
        if code := _compiled(cell):
            yield code


@functools.lru_cache(maxsize=4096)
def _compiled(cell: str) -> types.CodeType | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            code: types.CodeType = compile(cell, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except (SyntaxError, ValueError):
        return None
    return code
