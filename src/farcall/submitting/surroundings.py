"""Notices, cheaply enough to ask at every call, when the client's folder, variables, levels or filters have changed."""

import logging
import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from ..protocol.batches import encode
from ..protocol.surroundings import Surroundings, WarningFilter

# Any change of a level empties every logger's cache, and so drops a mark that was left in this one's.
_levels_cache: dict[object, bool] = logging.getLogger("farcall.levels")._cache  # type: ignore[attr-defined]
# `os.environ` itself decodes each name and value, which would take longer than all the rest of a call.
_raw_environ: dict[Any, Any] = os.environ._data  # type: ignore[attr-defined]


class Observation:
    """The surroundings at one moment. Those of the process count only for workers `here`, on this machine."""

    def __init__(self, *, here: bool, passed_on: Sequence[str]) -> None:
        self._here, self._watches_environ = here, here or bool(passed_on)
        self._folder, self._environ = _folder() if here else None, dict(_raw_environ)
        self._filters, self._authkey = list(warnings.filters), _authkey() if here else None
        self._mark = _levels_cache.setdefault("mark", object())  # type: ignore[arg-type]
        self.passed_on = {name: os.environ[name] for name in passed_on if name in os.environ}
        loggers = list(logging.root.manager.loggerDict.items())
        levels = {name: logger.level for name, logger in loggers if isinstance(logger, logging.Logger) and logger.level}
        surroundings = Surroundings(
            folder=self._folder,
            environ=dict(os.environ) if here else None,
            authkey=self._authkey,
            log_levels={"root": logging.root.level, **levels},
            logging_disabled=logging.root.manager.disable,
            warning_filters=[
                WarningFilter(action, _pattern(text), _pattern(module), (cls.__module__, cls.__qualname__), line)
                for action, text, classes, module, line in self._filters
                for cls in (classes if isinstance(classes, tuple) else [classes])
            ],
        )
        self.encoded = encode(surroundings)

    def still_holds(self) -> bool:
        if _levels_cache.get("mark") is not self._mark or warnings.filters != self._filters:
            return False
        if self._watches_environ and _raw_environ != self._environ:
            return False
        return not self._here or (_folder() == self._folder and _authkey() == self._authkey)


def _folder() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def _authkey() -> bytes | None:
    module = sys.modules.get("multiprocessing.process")
    return bytes(module.current_process().authkey) if module else None


def _pattern(pattern: Any) -> Any:
    return (
        (pattern.pattern, pattern.flags)
        if isinstance(pattern, re.Pattern)
        else pattern
        if type(pattern) is str
        else None
    )
