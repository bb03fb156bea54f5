"""Finds the way to each random generator that goes to several tasks, for the error if several draw from it."""

import io
import threading
from collections.abc import Collection
from typing import Any

from ..errors import PackError
from ..packing import context
from ..packing.parts import Packed
from ..packing.pickler import Pickler
from ..packing.randomness.copies import SentGenerator, origin_of
from ..packing.refusals.paths import describe
from ..packing.refusals.tracer import Tracer

# For `tasks`, where their number is not known.
SEVERAL = 2
# A search is as slow as pickling in Python. Later generators are named only by their class.
_MOST_SEARCHES = 20


class RepeatedDraws:
    """Counts the tasks that get a copy of each generator. Any thread may use it."""

    def __init__(self) -> None:
        # Those that went to several tasks, which may run after the script has dropped the generator itself.
        self._repeated: set[SentGenerator] = set()
        self._searches_left = _MOST_SEARCHES
        self._lock = threading.Lock()

    def note(self, packed: Packed, tasks: int) -> None:
        """`tasks` tasks each get a copy of what `packed` holds. Call it once for each sending."""
        # NumPy's generator comes before the bit generator inside it, and they have one origin.
        generators: dict[SentGenerator, Any] = {}
        for generator in packed.generators:
            generators.setdefault(origin_of(generator), generator)
        with self._lock:
            for origin in generators:
                origin.tasks += tasks
            news = {origin: generator for origin, generator in generators.items() if self._is_news(origin)}
            self._repeated.update(news)
            if not news or not self._searches_left:
                return
            self._searches_left -= 1
        for origin, path in zip(news, _paths(news.values(), packed), strict=True):
            origin.name = f"at {path}"

    def _is_news(self, origin: SentGenerator) -> bool:
        return origin.tasks > 1 and origin not in self._repeated


def _paths(generators: Collection[Any], packed: Packed) -> list[str]:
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
