"""Rules for small tools of the standard library, such as CSV readers and loggers, that pickle refuses or replaces."""

import gc
import itertools
import random
import types
from typing import Any

from ..native.naming import by_name
from ..randomness.copies import reduce_copy
from ..registry import Rule
from ..state import attributes_of, set_attributes, with_attributes
from . import subclasses

_DIALECT = (
    "delimiter",
    "doublequote",
    "escapechar",
    "lineterminator",
    "quotechar",
    "quoting",
    "skipinitialspace",
    "strict",
)
_DECODING = ("strict", "object_hook", "object_pairs_hook", "parse_float", "parse_int", "parse_constant")


def rule_for(cls: type) -> Rule | None:
    names = (f"{base.__module__}.{base.__name__}" for base in cls.__mro__)
    return next((_RULES[name] for name in names if name in _RULES), None)


def installed_rule_for(cls: type) -> Rule | None:
    return None


def _source_and_dialect(table: Any) -> tuple[Any, dict[str, Any]]:
    """Return what a reader reads from or a writer writes to, which only the garbage collector can see,
    and its dialect.
    """
    dialect = table.dialect
    source = next(part for part in gc.get_referents(table) if part is not dialect and part is not type(table))
    return source, {name: getattr(dialect, name) for name in _DIALECT}


def _reduce_reader(reader: Any) -> Any:
    lines, dialect = _source_and_dialect(reader)
    return make_csv_reader, (lines.lines if type(lines) is _AfterBlanks else lines, dialect, reader.line_num)


class _AfterBlanks:
    """Yields some blank lines and then the real ones, since a reader's `line_num` can be set only by reading."""

    def __init__(self, lines: Any, count: int) -> None:
        self.lines, self._all = lines, itertools.chain(itertools.repeat("", count), lines)

    def __iter__(self) -> "_AfterBlanks":
        return self

    def __next__(self) -> Any:
        return next(self._all)


def make_csv_reader(lines: Any, dialect: dict[str, Any], line_number: int) -> Any:
    import csv

    reader = csv.reader(_AfterBlanks(lines, line_number), **dialect)
    for _ in range(line_number):
        next(reader)
    return reader


def _reduce_writer(writer: Any) -> Any:
    return make_csv_writer, _source_and_dialect(writer)


def make_csv_writer(write: Any, dialect: dict[str, Any]) -> Any:
    import csv

    return csv.writer(types.SimpleNamespace(write=write), **dialect)


def _reduce_scanner(scanner: Any) -> Any:
    return type(scanner), (types.SimpleNamespace(**{name: getattr(scanner, name) for name in _DECODING}),)


def _reduce_logger(logger: Any) -> Any:
    """Copy a logger that `getLogger` did not make. It would otherwise arrive as the worker's logger of that name."""
    if logger is logger.root or logger.manager.loggerDict.get(logger.name) is logger:
        return NotImplemented
    own = {name: value for name, value in attributes_of(logger).items() if name not in ("_cache", "manager")}
    return object.__new__, (type(logger),), {**own, "_cache": {}}, None, None, set_attributes


def _reduce_context_manager(manager: Any) -> Any:
    """Reduce a `contextmanager` that serves as a decorator.

    As a decorator it is never entered, and makes a new generator for each call.
    """
    if not hasattr(manager, "func"):
        return NotImplemented
    own = {name: value for name, value in attributes_of(manager).items() if name != "gen"}
    return type(manager), (manager.func, manager.args, manager.kwds), own, None, None, set_attributes


def _reduce_system_random(source: Any) -> Any:
    return (type(source), ()) if type(source) is random.SystemRandom else NotImplemented


def _reduce_random(generator: Any) -> Any:
    """Send the generator behind the module's functions by name, since it belongs to the process, and copy any other."""
    if generator is vars(random)["_inst"]:
        return by_name("random", "_inst")
    recipe = reduce_copy(generator)
    # The inherited recipe has the state of the sequence, and none of a subclass's attributes.
    attributes = {name: value for name, value in attributes_of(generator).items() if name != "gauss_next"}
    if not attributes or not subclasses.rule_for(type(generator)):
        return recipe
    return with_attributes(generator.__reduce_ex__(5) if recipe is NotImplemented else recipe, attributes)


_RULES: dict[str, Rule] = {
    "_csv.reader": _reduce_reader,
    "_csv.writer": _reduce_writer,
    "_json.Scanner": _reduce_scanner,
    "contextlib._GeneratorContextManagerBase": _reduce_context_manager,
    "logging.Logger": _reduce_logger,
    "random.Random": _reduce_random,
    "random.SystemRandom": _reduce_system_random,
}
