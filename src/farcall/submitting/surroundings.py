"""This module notices when the client's folder, variables or other surroundings change. It is asked at every call."""

import builtins
import logging
import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from ..packing.inspection.places import version_reader
from ..protocol.batches import encode
from ..protocol.surroundings import Surroundings, WarningFilter
from ..shipping.world import variables
from ..system.variables import counts_in_a_journal
from ..system.working_folder import working_folder, working_folder_reader

# Any change of a level empties every logger's cache, and so drops a mark that was left in this one's.
_levels_cache: dict[object, bool] = logging.getLogger("farcall.levels")._cache  # type: ignore[attr-defined]
# `os.environ` itself decodes each name and value, which would take longer than all the rest of a call.
_raw_environ: dict[Any, Any] = os.environ._data  # type: ignore[attr-defined]


class Observation:
    """An observation is the client's surroundings at one moment, with a cheap test of whether they still hold.

    Those of the process count only for workers `here`, on this machine. Other workers start in a folder of their own,
    which stands for `first_folder`.
    """

    def __init__(self, *, here: bool, passed_on: Sequence[str], first_folder: str | None) -> None:
        self._here, self._read_folder = here, working_folder_reader()
        self._folder, folder = self._read_folder(), working_folder()
        self._read_environ = version_reader([_raw_environ])
        self._environ, self._argv, self._limit = self._read_environ(), list(sys.argv), sys.getrecursionlimit()
        self._filters, self._authkey = list(warnings.filters), _authkey() if here else None
        self._mark = _levels_cache.setdefault("mark", object())  # type: ignore[arg-type]
        self.passed_on = {name: os.environ[name] for name in passed_on if name in os.environ}
        own = variables.set_by_the_script()
        # The variables that count in a journal.
        self.counted = {
            name: os.environ.get(name)
            for name in (*filter(variables.is_set_by_own_code, own), *self.passed_on)
            if counts_in_a_journal(name)
        }
        former = variables.former_values()
        # Those that had other values when one of the user's modules was imported, each with those values.
        self.counted_at_imports: dict[str, list[str | None]] = {}
        for name, value in (pair for values in former for pair in values.items()):
            if value != os.environ.get(name) and counts_in_a_journal(name):
                self.counted_at_imports.setdefault(name, []).append(value)
        loggers = list(logging.root.manager.loggerDict.items())
        levels = {name: logger.level for name, logger in loggers if isinstance(logger, logging.Logger) and logger.level}
        surroundings = Surroundings(
            folder=folder if here or folder != first_folder else None,
            environ=dict(os.environ) if here else None,
            authkey=self._authkey and bytes(self._authkey),
            variables=own,
            argv=list(map(str, self._argv)),
            recursion_limit=self._limit,
            log_levels={"root": logging.root.level, **levels},
            logging_disabled=logging.root.manager.disable,
            warning_filters=[
                WarningFilter(action, _pattern(text), _pattern(module), (cls.__module__, cls.__qualname__), line)
                for action, text, classes, module, line in self._filters
                for cls in (classes if isinstance(classes, tuple) else [classes])
            ],
            former_variables=former,
            first_folder=first_folder,
            has_display=hasattr(builtins, "display"),
        )
        self.encoded = encode(surroundings)
        # Only these bear on a result.
        self.warnings_as_errors = [tuple(each) for each in surroundings.warning_filters if each.action == "error"]
        self.all_counted = self.counted, self.counted_at_imports, self.warnings_as_errors

    def still_holds(self) -> bool:
        if _levels_cache.get("mark") is not self._mark or warnings.filters != self._filters:
            return False
        if self._read_environ() != self._environ or sys.argv != self._argv or sys.getrecursionlimit() != self._limit:
            return False
        return self._read_folder() == self._folder and (not self._here or _authkey() == self._authkey)


def _authkey() -> bytes | None:
    module = sys.modules.get("multiprocessing.process")
    return module.current_process().authkey if module else None


def _pattern(pattern: Any) -> Any:
    return (
        (pattern.pattern, pattern.flags)
        if isinstance(pattern, re.Pattern)
        else pattern
        if type(pattern) is str
        else None
    )
