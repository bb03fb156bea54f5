"""Sends tasks' log records to the client, and applies the client's levels and warning filters.

Records go as lines of JSON on a pipe of their own, and the client's handlers then treat them like the script's.
"""

import builtins
import functools
import inspect
import itertools
import json
import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from types import FrameType
from typing import Any, TextIO

from ...packing.hooks.on_import import when_imported
from ...packing.parts import unpack
from ...protocol.surroundings import WarningFilter

_MOST_TEXT = 50_000
# The client's levels, by logger.
_levels: dict[str, int] = {}


class _ToClient(logging.Handler):
    """The root logger's handler in a child."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self._stream = stream

    def emit(self, record: logging.LogRecord) -> None:
        try:
            fields = {**vars(record), "msg": record.getMessage()[:_MOST_TEXT], "args": None, "exc_info": None}
            if record.exc_info:
                fields["exc_text"] = logging.Formatter().formatException(record.exc_info)[-_MOST_TEXT:]
            self._stream.write(json.dumps([fields, _was_handled(record.name)], default=repr, skipkeys=True) + "\n")
        except Exception:
            self.handleError(record)


def _was_handled(name: str) -> bool:
    """Return whether a module's own handler has had the record. The client, having imported that module, has it too."""
    logger = logging.getLogger(name)
    while logger.parent:
        if not all(isinstance(handler, logging.NullHandler) for handler in logger.handlers):
            return True
        logger = logger.parent
    return False


def forward_records(stream: TextIO) -> None:
    """Send all log records to `stream` from now on."""
    handler, configure = _ToClient(stream), logging.basicConfig
    logging.root.addHandler(handler)

    @functools.wraps(configure)
    def basic_config(**options: Any) -> None:
        """Give a task its own file or level. The real function would do nothing, since the root has a handler."""
        if options.get("filename") or options.get("handlers"):
            logging.root.removeHandler(handler)
            try:
                configure(**options)
            finally:
                logging.root.addHandler(handler)
        elif options.get("level") is not None:
            logging.root.setLevel(options["level"])

    logging.basicConfig = basic_config


def set_levels(levels: Mapping[str, int], disabled: int, before: Iterable[str]) -> None:
    """Set the client's levels, and reset those of the loggers in `before` that no longer have one."""
    for name in {*before, *levels}:
        logging.getLogger(name).setLevel(levels.get(name, logging.NOTSET))
    logging.disable(disabled)
    _levels.clear()
    _levels.update(levels)
    for name in levels.keys() - {"root"}:
        for module in itertools.accumulate(name.split("."), "{}.{}".format):
            if module not in sys.modules:
                when_imported(module, _level_setter(name))


@functools.cache
def _level_setter(name: str) -> Callable[[], None]:
    """Return what sets a level again after an import. A library sets its own then, which on the client came before the
    script's.
    """

    def set_level() -> None:
        if name in _levels:
            logging.getLogger(name).setLevel(_levels[name])

    return set_level


class _ByName(type):
    """A warning category that stands for another, which may not have been imported."""

    def __subclasscheck__(cls, other: type) -> bool:
        return any((base.__module__, base.__qualname__) == (cls.__module__, cls.__name__) for base in other.__mro__)


class _UnlessLoading:
    """The message pattern of an "error" filter, which matches nothing while a payload is loaded.

    The client imported a task's modules before it made warnings errors, so importing them here must not raise.
    Libraries read and pickle the filters, as scikit-learn does for its own workers. They get the real pattern.
    """

    def __init__(self, compiled: re.Pattern[str] | None) -> None:
        self._compiled = compiled or re.compile("")

    def match(self, text: str) -> re.Match[str] | None:
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code is not inspect.unwrap(unpack).__code__:
            frame = frame.f_back
        return None if frame else self._compiled.match(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._compiled, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return re.compile, (self._compiled.pattern, self._compiled.flags)


def set_warning_filters(filters: Iterable[WarningFilter]) -> None:
    """Replace this process's filters with the client's, without importing their categories."""
    rebuilt = []
    for action, message, module, (home, name), line in filters:
        category = getattr(builtins, name) if home == "builtins" else _ByName(name, (Warning,), {"__module__": home})
        text = re.compile(*message) if message else None
        where = re.compile(*module) if isinstance(module, tuple) else module
        rebuilt.append((action, _UnlessLoading(text) if action == "error" else text, category, where, line))
    warnings.resetwarnings()
    warnings.filters[:] = rebuilt  # type: ignore[index]
