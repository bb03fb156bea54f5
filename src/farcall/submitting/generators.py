"""Warns when several tasks would draw the same numbers from copies of one of the user's random generators."""

import io
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from ..errors import PackError
from ..packing import context
from ..packing.context import CopiedGenerator
from ..packing.parts import Packed
from ..packing.pickler import Pickler
from ..packing.refusals.paths import describe
from ..packing.refusals.tracer import Tracer

# Stands for a number of tasks that is not known yet.
SEVERAL = 2
_MOST_REMEMBERED = 1024
_MOST_WARNINGS = 20
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class _LastSent(NamedTuple):
    # Tells whether the id still belongs to the same generator.
    identity: Callable[[], object]
    state: int
    warned: bool
    serial: int


class RepeatedDraws:
    """Remembers the state in which each recent generator was last sent. Any thread may use it."""

    def __init__(self) -> None:
        self._sent: dict[int, _LastSent] = {}
        self._warnings_left = _MOST_WARNINGS
        self._lock = threading.Lock()
        # Counts the sendings, for `take_back`.
        self.serial = 0

    def note(self, packed: Packed, tasks: int) -> None:
        """`tasks` tasks each get a copy of what `packed` holds. Call it once for each sending."""
        if not packed.generators or not self._warnings_left:
            return
        # NumPy's generator comes before the bit generator inside it, and they are one source of numbers.
        distinct: dict[int, CopiedGenerator] = {}
        for copied in packed.generators:
            distinct.setdefault(id(copied.identity), copied)
        with self._lock:
            self.serial += 1
            repeated = [copied.generator for copied in distinct.values() if self._is_news(copied, tasks)]
        for path in _paths(repeated, packed) if repeated else ():
            warnings.warn(
                f"several tasks get copies of the random generator at {path} in the same state, so they draw the "
                "same numbers. Pass seeds instead, one for each task, and make the generator in the task.",
                RuntimeWarning,
                stacklevel=_depth_of_caller(),
            )

    def take_back(self, serial: int) -> None:
        """What was noted since then was not sent after all."""
        with self._lock:
            self._sent = {key: last for key, last in self._sent.items() if last.serial <= serial or last.warned}

    def _is_news(self, copied: CopiedGenerator, tasks: int) -> bool:
        identity, state = copied.identity, hash(copied.state())
        last = self._sent.pop(id(identity), None)
        if last is None or last.identity() is not identity:
            last, again = _LastSent(_reference(identity), state, False, 0), False
        else:
            again = last.state == state
        is_news = (again or tasks > 1) and not last.warned and self._warnings_left > 0
        self._warnings_left -= is_news
        self._sent[id(identity)] = _LastSent(last.identity, state, last.warned or is_news, self.serial)
        if len(self._sent) > _MOST_REMEMBERED:
            del self._sent[next(iter(self._sent))]
        return is_news


def _reference(identity: object) -> Callable[[], object]:
    try:
        return weakref.ref(identity)
    except TypeError:  # That of an older torch.
        return lambda: identity


def _paths(generators: list[Any], packed: Packed) -> list[str]:
    """The tracer knows the way to whatever is refused, so this refuses the generators."""
    assert packed.source
    obj, roots = packed.source
    wanted, left_out = set(map(id, generators)), set(map(id, packed.externals))
    pickler = Pickler(io.BytesIO())

    def reduce(part: object) -> Any:
        if id(part) in wanted:
            raise PackError("found")
        return (int, ()) if id(part) in left_out else pickler.reducer_override(part)

    tracer = Tracer(reduce, lambda _: False)
    outer, context.current.notes = context.current.notes, None
    try:
        tracer.trace(obj, stop_at_first=False)
    finally:
        context.current.notes = outer
    chains, names = {id(chain[-1]): chain for chain, _ in tracer.problems}, roots() if roots else ()
    tracer.problems.clear()  # Their tracebacks lead back to the tracer, which would keep `obj` alive.
    # One that a `__reduce__` made for the occasion is not met again.
    return [describe(chains.get(id(generator), [obj]), names) for generator in generators]


def _depth_of_caller() -> int:
    depth, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        depth, frame = depth + 1, frame.f_back
    return depth
