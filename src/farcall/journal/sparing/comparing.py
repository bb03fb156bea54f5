"""This module compares new results with earlier ones, after they are committed and before anybody sees them."""

import functools
import pickle
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from ...keys.without_code import without_code
from ...planning.batches import Accepted
from ...system.threads import Runnable, Threads
from ...work.intervals import IntervalMap
from ...work.nodes import Node, Span, Stage, State, Task
from ...work.tally import Tally
from ..database import Database, storable
from ..files.unwatched import UnwatchedTasks
from ..history import EarlierStages
from ..result_index import Key
from ..tags import Origins, common_origins, neighbours, own_origins
from .equality import Equality, Result
from .findings import Comparison, Findings

# Of the earlier results with the same arguments, so many of the latest are tried.
_MOST_TRIED = 8


class _NewResults(NamedTuple):
    """These are consecutive results of this run: some rows of a stage, or one call of `submit`."""

    tally: Tally
    number: int
    ids: range
    # What they come from. The first is shared with their stage's other rows, and None if it has been given before.
    common: Origins | None
    own: Callable[[], list[Origins]]
    # False if a dependent has gone along in its batch. That one's key may already hold the true id.
    may_be_equal: bool


class _EarlierResults:
    """These are the results that earlier runs have recorded under one name."""

    def __init__(self, database: Database, name: str) -> None:
        self._database = database
        self.records: IntervalMap[None] = IntervalMap()
        query = "SELECT id, count FROM calls WHERE name = ? AND id < ? AND plain NOTNULL ORDER BY id"
        for first, count in database.select(query, name, database.first_new_id):
            if type(count) is int and count > 0:
                self.records.put(first, first + count, None)

    @functools.cached_property
    def by_arguments(self) -> dict[Key, tuple[int, ...]]:
        """This has their ids by their tags without the code, latest first."""
        found: dict[Key, tuple[int, ...]] = {}
        for first, _, _ in self.records:
            if record := self._database.load(first):
                for result, tags in enumerate(zip(*pickle.loads(record.tags), strict=True), record.id):
                    key = without_code(tags)
                    found[key] = (result, *found.get(key, ()))[:_MOST_TRIED]
        return found


class Comparer:
    """The comparer looks at the results of the stages on which something has depended, in a thread of its own.

    It may have to read large files there. `own_modules` gives the modules whose code or settings count in keys, and
    `unproven` are the names of tasks that still run for an earlier run, and may turn out not to have been watched.
    """

    def __init__(
        self,
        database: Database,
        equality: Equality,
        findings: Findings,
        unwatched: UnwatchedTasks,
        thread: Threads,
        *,
        own_modules: Callable[[], Collection[str]],
        unproven: Collection[str],
    ) -> None:
        self._database, self._equality, self._findings, self._unwatched = database, equality, findings, unwatched
        self._thread, self._history, self._own_modules = thread, EarlierStages(database), own_modules
        self._saved_modules = frozenset(name for (name,) in database.select("SELECT name FROM own_modules"))
        forgotten = database.select("SELECT name, until FROM forgotten WHERE typeof(until) = 'integer'")
        self._forgotten = {name: findings.run_after(until) for name, until in forgotten}
        # A task that was not fully watched may have read what any task above it has changed.
        self._names = set[str]().union(*(self._history.upstream or {}).values())
        self._names -= self._history.with_ancestors([*unwatched.names, *unproven])
        self._has_given_common: weakref.WeakSet[Stage] = weakref.WeakSet()
        # These are for the comparer's thread. The first has the horizon of what all rows of a stage need.
        self._common_horizons: dict[int, int] = {}
        self._earlier = functools.cache(functools.partial(_EarlierResults, database))
        self._results_before = functools.lru_cache(256)(self._history.results_before)

    # In the driver's thread

    @property
    def is_in_use(self) -> bool:
        return bool(self._names)

    def add(self, node: Node) -> None:
        self._history.add(node.tally)

    def compares(self, node: Node) -> bool:
        return storable(node.name) in self._names and node.options.reuse and node.options.check_files

    def prepare(self, accepted: Accepted) -> list[list[_NewResults]]:
        """Return those of a batch's results that are to be compared, by record."""
        groups = neighbours(accepted.succeeded) if self.is_in_use else []
        return [
            [self._new(span, accepted.first_id) for span in spans] for spans in groups if self.compares(spans[0].node)
        ]

    def _new(self, span: Span, first_id: int) -> _NewResults:
        node, common = span.node, None
        if isinstance(node, Stage) and node not in self._has_given_common:
            self._has_given_common.add(node)
            common = common_origins(node)
        is_followed = isinstance(node, Task) and any(each.state is State.RUNNING for each in node.dependents)
        ids = range(first_id + span.position, first_id + span.positions.stop)
        return _NewResults(node.tally, node.number(span.start), ids, common, own_origins(span), not is_followed)

    # In other threads

    def start(self, records: Sequence[Sequence[_NewResults]], commit: Callable[[list[Runnable]], object]) -> None:
        """Compare committed results. Then call `commit`, in the order of these calls, with what stores the findings."""
        self._thread.run(
            lambda: commit([functools.partial(self._findings.save, self._compare(new)) for new in records])
        )

    def wait_until_idle(self) -> None:
        self._thread.wait_until_idle()

    def save(self) -> None:
        """Add the modules that have come to count to the next commit. Only the writer's thread may call this."""
        if new := set(map(storable, self._own_modules())) - self._saved_modules:
            self._saved_modules |= new
            for name in new:
                self._database.put("own_modules", name)

    def _compare(self, record: Sequence[_NewResults]) -> list[Comparison]:
        self._equality.note_own_modules(self._saved_modules)
        found: list[Comparison] = []
        for new in record:
            own = _joined(self._comparisons(record[0].ids.start, new))
            self._findings.add(own)  # At once, since the next call may be its dependent.
            found += own
        return _joined(found)

    def _comparisons(self, first: int, new: _NewResults) -> Iterator[Comparison]:
        """Yield one for each result that is not opaque. `first` is the id of their record."""
        name = storable(new.tally.name)
        if new.common:
            self._common_horizons[new.tally.id] = self._horizon_of(new.common)
        common = max(self._common_horizons.get(new.tally.id, 0), self._forgotten.get(name, 0))
        for number, (identity, origins) in enumerate(zip(new.ids, new.own(), strict=True), new.number):
            result = self._equality.load(first, identity)
            if result and not result.is_opaque and all(map(self._unwatched.has_seen_all, result.uses)):
                inherited = max(common, self._horizon_of(origins))
                horizon, shift = self._place(new, number, result, inherited)
                yield Comparison(identity, identity + 1, inherited, max(inherited, horizon), shift)

    def _place(self, new: _NewResults, number: int, result: Result, inherited: int) -> tuple[int, int]:
        """Return the horizon that a result has from the one that it replaces, and its `Comparison.shift`."""
        findings, equality, replaced = self._findings, self._equality, None
        for old in self._candidates(new.tally, number, result):
            replaced = replaced or old
            if new.may_be_equal and findings.lies_under(old.identity, inherited) and equality.are_equal(old, result):
                return findings.horizon_of([old.ids]), findings.id_in_keys(old.identity) - result.identity
        if replaced and equality.have_equal_files(replaced, result):
            return findings.horizon_of([replaced.ids]), 0
        is_an_addition = not replaced and not self._results_before(new.tally).at(number)
        return (0 if is_an_addition and not result.outputs() else self._database.first_new_id), 0

    def _horizon_of(self, origins: Origins) -> int:
        awaited = (self._findings.run_of(ids.stop - 1) for ids in origins.awaited)
        return max([self._findings.horizon_of(origins.arguments), *awaited])

    def _candidates(self, tally: Tally, number: int, new: Result) -> Iterator[Result]:
        """Yield the earlier results of the same call, and then that of any other call which was in its place."""
        earlier, arguments = self._earlier(storable(tally.name)), without_code(new.tags)

        def load(result: int) -> Result | None:
            entry = earlier.records.at(result)
            return self._equality.load(entry[0], result) if entry else None

        shift = self._results_before(tally).at(number)
        in_its_place = load(number + shift[2]) if shift else None
        if in_its_place and without_code(in_its_place.tags) == arguments:
            yield in_its_place
            in_its_place = None
        yield from filter(None, map(load, earlier.by_arguments.get(arguments, ())))
        if in_its_place:
            yield in_its_place


def _joined(comparisons: Iterable[Comparison]) -> list[Comparison]:
    joined: list[Comparison] = []
    for each in comparisons:
        if joined and joined[-1][1:] == (each.start, *each[2:]):
            joined[-1] = joined[-1]._replace(stop=each.stop)
        else:
            joined.append(each)
    return joined
