"""This module reads a stage as a table: a row for each task, with its arguments and what became of it.

It reads a window of rows at a time, each in a short transaction. So memory stays flat, and a slow reader does not hold
up a run's commits.
"""

import functools
import itertools
import json
import operator
import os
import re
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import JournalError
from ...system.files import read_file
from ...system.validation import path_text, wrong_type
from ...work.intervals import IndexSet, Interval, IntervalMap
from .. import schema
from ..database import storable
from ..reading import stage_names
from ..records import Record, file_checksum, load_record
from .blocks import RowBlock, blocks_of_values, load_block
from .credentials import hide_in_column, hide_in_text
from .provenance import field_names, provenance_of
from .sketches import Sketcher
from .spreading import LONGEST_TEXT, Field

_WINDOW = 16_384
_MOST_CHARACTERS_SHOWN, _MOST_TASKS_FOLLOWED = 300, 8
_TASK_NAME = re.compile(r"(.+)(?:\[(\d{1,18})\]|#(\d{1,18}))", re.DOTALL)
# The rows of a table that cover any of the numbers from :low up to :high. They do not overlap.
_COVERING = (
    "FROM {table} WHERE {which} AND start < :high AND start + count > :low"
    " AND start >= (SELECT coalesce(max(start), 0) FROM {table} WHERE {which} AND start <= :low) ORDER BY start"
)
_OF_THE_STAGE = "run = :run AND stage = :stage"

# By the path of each journal that this process has open: what commits all that its run knows.
open_runs: dict[Path, Callable[[], None]] = {}


class TableStage(NamedTuple):
    """This is one of the stages whose tasks are the rows of a table."""

    run: int
    id: int
    # As `farcall status` numbers it.
    name: str
    is_submitted: bool
    total: int
    ended: int
    # The state of a task that has neither a result nor an error.
    open_state: str
    # The numbers of the tasks that are rows.
    shown: Sequence[Interval]

    def labels(self, start: int, stop: int) -> list[str]:
        if self.is_submitted:
            return [f"{self.name}#{number}" for number in range(start, stop)]
        return [f"{self.name}[{number}]" for number in range(start, stop)]


class Ending(NamedTuple):
    """This is what became of some rows: their results' columns, and the columns that come after those."""

    state: str
    results: RowBlock
    others: RowBlock


def records(journal: "str | os.PathLike[str]", stage: str, run: int | None = None) -> Iterator[dict[str, Any]]:
    """Yield a flat dict for each task of a name, with its arguments, result, error, time and worker.

    `pandas.DataFrame` takes them as they are. They are of the script's latest start, or of the run with that number.
    Reading needs neither the script nor its modules, and works while the run is going on.
    """
    if not isinstance(stage, str):
        raise wrong_type("stage", 'a name such as "fit"', stage)
    if isinstance(run, bool) or not (run is None or hasattr(run, "__index__")):
        raise wrong_type("run", "the number of a run, or None for the latest", run)
    path = os.path.expanduser(path_text("journal", journal))
    table = StageTable(path, stage, None if run is None else operator.index(run))
    return itertools.chain.from_iterable(block.rows() for block in table.blocks())


class StageTable:
    """This is the table of all stages that have one name, with the tasks that they had when it was opened."""

    def __init__(self, journal: "str | os.PathLike[str]", name: str, run: int | None = None) -> None:
        self._path = Path(journal).resolve()
        if commit := open_runs.get(self._path):
            commit()
        with schema.reading(self._path) as database, schema.as_damage(self._path):
            self._format = schema.format_of(database)
            self.stages = _find(database, self._path, storable(name), run)
            runs = {stage.run for stage in self.stages}
            fields = {cls: names for each in runs for cls, names in field_names(database, each).items()}
            self._sketcher = Sketcher(self._blob, fields)
            query = "SELECT result FROM uses WHERE run = ? AND stage = ? LIMIT 1"
            uses = (database.execute(query, (stage.run, stage.id)).fetchone() for stage in self.stages)
            self._some_result = next(filter(None, uses), None)
        self._record: Record | None = None
        self._cells: list[Any] = []

    def blocks(self, *, only_ended: bool = False) -> Iterator[RowBlock]:
        """Yield the rows in order. With `only_ended`, leave out those that have neither a result nor an error."""
        with schema.as_damage(self._path):
            for stage in self.stages:
                for start, stop in stage.shown:
                    yield from self._blocks_of(stage, start, stop, only_ended=only_ended)

    def _blocks_of(self, stage: TableStage, start: int, stop: int, *, only_ended: bool) -> Iterator[RowBlock]:
        low = self._next_ended(stage, start) if only_ended else start
        while low < stop:
            high = min(stop, low + _WINDOW)
            for block in self._window(stage, low, high):
                if not only_ended or block.columns["state"][0] != stage.open_state:
                    yield block
            low = self._next_ended(stage, high) if only_ended else high

    def _next_ended(self, stage: TableStage, low: int) -> int:
        """Return the first number from `low` on whose task has a result or an error, or else the stage's length."""
        values = {"run": stage.run, "stage": stage.id, "low": low, "high": stage.total}
        with schema.reading(self._path) as database:
            queries = [_COVERING.format(table=table, which=_OF_THE_STAGE) for table in ("uses", "failures")]
            found = [database.execute(f"SELECT start {query} LIMIT 1", values).fetchone() for query in queries]
        return max(low, min([stage.total, *(row[0] for row in found if row)]))

    def _window(self, stage: TableStage, low: int, high: int) -> Iterator[RowBlock]:
        values = {"run": stage.run, "stage": stage.id, "low": low, "high": high}
        with schema.reading(self._path) as database:
            arguments = _arguments(database, values) if self._format > 2 else []
            uses = _covering(database, "uses", "result", values)
            failures = _failures(database, values, has_timings=self._format > 2)
        for start, ending in self._endings(stage, low, high, uses, failures):
            stop = start + ending.results.size
            pieces = [piece for layer in arguments for piece in layer.overlapping(start, stop)]
            edges = {start, stop, *(edge for piece in pieces for edge in piece[:2] if start < edge < stop)}
            for first, last in itertools.pairwise(sorted(edges)):
                columns: dict[str, Sequence[Field]] = {"task": stage.labels(first, last)}
                columns["state"] = [ending.state] * (last - first)
                for layer in arguments:
                    if piece := layer.at(first):
                        columns |= piece[2].part(first - piece[0], last - piece[0]).columns
                for block in ending.results, ending.others:
                    columns |= block.part(first - start, last - start).columns
                yield RowBlock(last - first, columns)

    def _endings(
        self, stage: TableStage, low: int, high: int, uses: list[Any], failures: list[tuple[int, int, RowBlock]]
    ) -> Iterator[tuple[int, Ending]]:
        """Yield what became of all the rows of a window, each part with the number of its first."""
        ends: IntervalMap[int | tuple[int, RowBlock] | None] = IntervalMap()
        ends.put(low, high, None)
        for start, stop, others in failures:
            ends.put(start, stop, (start, others))
        for start, count, result in uses:
            ends.put(max(low, start), min(high, start + count), result - start)
        for start, stop, end in ends:
            if isinstance(end, int):
                while start < stop:
                    for ending in self._results(start + end, stop - start):
                        yield start, ending
                        start += ending.results.size
                continue
            results = _same(stop - start, **dict.fromkeys(self._result_columns))
            if end:
                yield start, Ending("failed", results, end[1].part(start - end[0], stop - end[0]))
            else:
                others = _same(stop - start, error=None, seconds=None, worker=None, run=stage.run)
                yield start, Ending(stage.open_state, results, others)

    @functools.cached_property
    def _result_columns(self) -> list[str]:
        """These are the columns of one result, which rows without any have too, so that all rows look alike."""
        return list(self._results(self._some_result[0], 1)[0].results.columns) if self._some_result else ["result"]

    def _results(self, first: int, most: int) -> list[Ending]:
        """Return the results from the id `first` on, as far as one record and one timing hold them."""
        with schema.reading(self._path) as database:
            if not self._record or not 0 <= first - self._record.id < self._record.count:
                self._record = load_record(database, first)
                if not self._record or self._record.cells is None:
                    raise JournalError(f"a result in {self._path} is damaged; run the job again")
                self._cells = self._sketcher.cells(self._record.cells)
            record = self._record
            count = min(most, record.id + record.count - first)
            others = _origin(database, record.identity_of(first), count, self._format)
        cells = self._cells[first - record.id :][: others.size]
        if not {bytes, tuple}.isdisjoint(map(type, cells)):
            cells = list(map(self._sketcher.value, cells))
        endings, start = [], 0
        for block in blocks_of_values("result", cells):
            shown = {name: hide_in_column(name, values) for name, values in block.columns.items()}
            endings.append(Ending("done", RowBlock(block.size, shown), others.part(start, start + block.size)))
            start += block.size
        if start != others.size or not start:
            raise ValueError("a record has too few results")
        return endings

    def _blob(self, name: str) -> bytearray:
        assert self._record
        path = schema.values_folder(self._path) / os.path.basename(name)
        if file_checksum(path) != self._record.blob_checksums()[name]:
            raise JournalError(f"a large result in {self._path} is damaged or missing; run the job again")
        return read_file(path)


def _same(size: int, **fields: Field) -> RowBlock:
    return RowBlock(size, {name: [field] * size for name, field in fields.items()})


def _find(database: sqlite3.Connection, path: Path, name: str, run: int | None) -> list[TableStage]:
    """Return a run's stages of a name; without a number, those of all the runs of the latest start with tasks."""
    start = "script_start" if schema.format_of(database) > 2 else "NULL"
    runs = database.execute(f"SELECT id, coalesce({start}, id) FROM runs ORDER BY id DESC").fetchall()
    (busy,) = database.execute("SELECT max(run) FROM stages").fetchone()
    latest = dict(runs).get(busy) or (runs and runs[0][1])
    chosen = [number for number, start in runs if (start == latest if run is None else number == run)]
    if not chosen:
        raise JournalError(
            f"{path} holds no run{f' {run}, or it was pruned' if runs else ' yet'}. `farcall runs` lists its runs."
        )
    query = "SELECT id, name, submitted, total, done + failed, cancelled FROM stages WHERE run = ? ORDER BY id"
    stages, is_one_stage = [], False
    for number in reversed(chosen):
        names = stage_names(database, number)
        for key, plain, is_submitted, total, ended, cancelled in database.execute(query, (number,)):
            if name in (plain, names[key]):
                is_one_stage |= name != plain
                open_state = "cancelled" if cancelled and ended + cancelled == total else "pending"
                shown = [(0, total)]
                stages.append(TableStage(number, key, names[key], bool(is_submitted), total, ended, open_state, shown))
    if stages:
        origin = provenance_of(database, last := stages[-1].run)
        if origin and origin.is_interactive:
            stages = [stage for stage in stages if stage.run == last]
        if origin and run is None and not is_one_stage:
            stages = [_without(origin.superseded, stage) if stage.run == last else stage for stage in stages]
        return stages
    query = "SELECT name FROM stages WHERE run = ? GROUP BY name ORDER BY min(id) LIMIT 20"
    known = ", ".join(known for (known,) in database.execute(query, (chosen[0],))) or "none"
    (other,) = database.execute("SELECT max(run) FROM stages WHERE name = ?", (name,)).fetchone()
    hint = f" Run {other} has it." if other else ""
    raise JournalError(f"run {chosen[0]} of {path} has no stage {name!r}.{hint} The stages of run {chosen[0]}: {known}")


def _without(superseded: Sequence[tuple[int, int, int]], stage: TableStage) -> TableStage:
    gone = IndexSet.of((start, stop) for key, start, stop in superseded if key == stage.id)
    return stage._replace(shown=gone.gaps(0, stage.total))


def _covering(
    database: sqlite3.Connection, table: str, columns: str, values: dict[str, int], which: str = _OF_THE_STAGE
) -> list[Any]:
    query = f"SELECT start, count, {columns} {_COVERING.format(table=table, which=which)}"
    return database.execute(query, values).fetchall()


def _loaded(row: tuple[int, int, str], values: dict[str, int]) -> tuple[int, int, RowBlock]:
    """Return the part of a stored block that lies in a window, with the numbers at which it starts and stops."""
    start, count, stored = row
    first, last = max(start, values["low"]), min(start + count, values["high"])
    return first, last, load_block(json.loads(stored), first - start, last - start)


def _arguments(database: sqlite3.Connection, values: dict[str, int]) -> list[IntervalMap[RowBlock]]:
    """Return the arguments in a window, with a map from numbers to blocks for each position."""
    layers: list[IntervalMap[RowBlock]] = []
    following = f"SELECT min(position) FROM arguments WHERE {_OF_THE_STAGE} AND position > :position"
    values = values | {"position": -1}
    while (position := database.execute(following, values).fetchone()[0]) is not None:
        values["position"] = position
        layers.append(IntervalMap())
        for row in _covering(database, "arguments", "block", values, f"{_OF_THE_STAGE} AND position = :position"):
            layers[-1].put(*_loaded(row, values))
    return layers


def _failures(database: sqlite3.Connection, values: dict[str, int], *, has_timings: bool) -> list[Any]:
    """Return the failures in a window: where each starts and stops, and the columns that come after the results."""
    timings: IntervalMap[RowBlock] = IntervalMap()
    if has_timings:
        for row in _covering(database, "timings", "block", values, f"{_OF_THE_STAGE} AND failed"):
            timings.put(*_loaded(row, values))
    failures = []
    columns = f"type, substr(message, 1, {LONGEST_TEXT}), worker"
    for start, count, kind, message, worker in _covering(database, "failures", columns, values):
        start, stop = max(start, values["low"]), min(start + count, values["high"])
        seconds = timed[2].columns["seconds"][start - timed[0]] if (timed := timings.at(start)) else None
        error = hide_in_text(f"{kind}: {message}") if message else kind
        others = _same(stop - start, error=error, seconds=seconds, worker=worker or None, run=values["run"])
        failures.append((start, stop, others))
    return failures


def _origin(database: sqlite3.Connection, first: int, most: int, version: int) -> RowBlock:
    """Return the columns that say where results were computed, from the id `first` on and for at least that one."""
    if version > 2:
        query = "SELECT result, count, run, worker, block FROM timings WHERE result <= ? ORDER BY result DESC LIMIT 1"
        result, count, run, worker, stored = database.execute(query, (first,)).fetchone() or (0, 0, 0, "", "")
        if first < result + count:
            size = min(most, result + count - first)
            seconds = load_block(json.loads(stored), first - result, first - result + size).columns
            return RowBlock(
                size, _same(size, error=None).columns | seconds | _same(size, worker=worker, run=run).columns
            )
    run = None
    if version > 1:
        query = "SELECT id FROM runs WHERE first_id <= ? ORDER BY first_id DESC, id DESC LIMIT 1"
        (run,) = database.execute(query, (first,)).fetchone() or (None,)
    return _same(most, error=None, seconds=None, worker=None, run=run)


def arguments_as_text(database: sqlite3.Connection, run: int, stage: int, number: int) -> str | None:
    """Return a task's arguments, as in "lr=0.1, depth=3", or None if the journal does not have them.

    A future is followed by the arguments of its own task, since its name alone does not say which case is meant.
    """
    allowance = iter(range(_MOST_TASKS_FOLLOWED))
    names = functools.cache(lambda: stage_names(database, run))

    def of_task(stage: int, number: int) -> str | None:
        values = {"run": run, "stage": stage, "low": number, "high": number + 1}
        blocks = [piece[2] for layer in _arguments(database, values) if (piece := layer.at(number))]
        fields = [(name, column[0]) for block in blocks for name, column in block.columns.items()]
        return ", ".join(f"{name}={of_field(stage, field)}" for name, field in fields) if blocks else None

    def of_field(stage: int, field: Field) -> str:
        if type(field) is not str:
            return str(field)
        if (match := _TASK_NAME.fullmatch(field)) and next(allowance, None) is not None:
            query = "SELECT upstream FROM stages WHERE run = ? AND id = ?"
            (upstream,) = database.execute(query, (run, stage)).fetchone() or ("[]",)
            for other in json.loads(upstream):
                if names().get(other) == match[1] and (own := of_task(other, int(match[2] or match[3]))):
                    return f"{field!r} ({own})"
        return repr(field)

    text = of_task(stage, number) if schema.format_of(database) > 2 else None
    if text and len(text) > _MOST_CHARACTERS_SHOWN:
        return text[: _MOST_CHARACTERS_SHOWN - 3] + "..."
    return text
