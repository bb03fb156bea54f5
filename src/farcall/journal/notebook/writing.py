"""This module writes the notebook of a run: its calls' arguments, and where and for how long each ran."""

import collections
import contextlib
import functools
import itertools
import json
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ...errors import JournalError
from ...planning.batches import Accepted
from ...protocol.batches import Outcome
from ...system.threads import Threads
from ...work.expressions import Affine, Index
from ...work.nodes import Link, Node, Span, Stage, Task
from ...work.tally import Tally
from .. import schema
from ..database import Database, storable
from .arguments import ArrayArguments, CallArguments, CallDescriber, ColumnPiece, Parameters
from .blocks import RowBlock, blocks_of_rows, name_of_rows, stored_column
from .credentials import hide_in_column, secrets_of_the_environment
from .provenance import ProvenanceWriter
from .spreading import Field, Fields, TaskName
from .table import arguments_as_text

# Shared arguments hold for any number of rows, since a `map` may grow. They come after the columns.
_ALL_ROWS = _LAST_POSITION = 1 << 62
_MOST_ROWS_JOINED = 4096
_SECONDS_FOR_A_COMMIT = 5

# A call's stage, its number, its description, and the arguments and keywords that are atoms.
_NotedCall = tuple[int, int, CallArguments, tuple[Any, ...], dict[str, Any]]


class LabNotebook:
    """The notebook collects what the driver hands it, and `save` adds that to the next commit.

    Arguments are stored by run, stage and number from the moment of submission, whatever becomes of their tasks.
    """

    def __init__(self, database: Database, writer: Threads, provenance: ProvenanceWriter) -> None:
        self._database, self._writer, self._provenance = database, writer, provenance
        self.describe_call, self.describe_array = CallDescriber().describe, ArrayArguments
        self._pid, self._secrets = os.getpid(), secrets_of_the_environment()
        self._calls: collections.deque[_NotedCall] = collections.deque()
        self._writes: collections.deque[Callable[[], None]] = collections.deque()
        # By id, the stages' names as `farcall status` numbers them; and how often each name has come.
        self._names: dict[int, str] = {}
        self._repeats: collections.Counter[str] = collections.Counter()

    # In the driver's thread

    def add(self, node: Node) -> None:
        """Take the arguments of a task or a stage that has just got its number."""
        tally, arguments, node.arguments = node.tally, node.arguments, None
        if tally.id not in self._names:
            self._add_name(tally)
        if arguments is not None and isinstance(node, Stage):
            shared, pieces = arguments
            self._writes.append(functools.partial(self._write_shared, tally.id, shared))
            self.add_pieces(node, pieces)
        elif arguments is not None and node.call:
            self._calls.append((tally.id, node.serial, arguments, node.call.args, node.call.kwargs))

    def add_pieces(self, stage: Stage, pieces: list[ColumnPiece]) -> None:
        self._writes.append(functools.partial(self._write_pieces, stage.tally.id, pieces))

    def _add_name(self, tally: Tally) -> None:
        name = storable(tally.name)
        self._repeats[name] += 1
        self._names[tally.id] = name if self._repeats[name] == 1 else f"{name} #{self._repeats[name]}"
        tally.arguments_of = functools.partial(self._arguments_of, tally.id)

    # In the writer's thread

    def save(self, state: str) -> None:
        calls = [self._calls.popleft() for _ in range(len(self._calls))]
        calls.sort(key=operator.itemgetter(0))
        for stage, own in itertools.groupby(calls, operator.itemgetter(0)):
            in_order = list(own)
            self._write_blocks(stage, 0, in_order[0][1], _blocks_of_calls(in_order))
        for _ in range(len(self._writes)):
            self._writes.popleft()()
        self._provenance.save(is_last=state != "running")

    def _write_shared(self, stage: int, fields: Fields) -> None:
        self._put(stage, _LAST_POSITION, 0, _ALL_ROWS, self._stored(*blocks_of_rows([fields])))

    def _write_pieces(self, stage: int, pieces: list[ColumnPiece]) -> None:
        for position, group in itertools.groupby(pieces, operator.attrgetter("position")):
            own = list(group)
            _, start, name, content = own[0]
            if isinstance(content, RowBlock):
                blocks = [piece.content for piece in own if isinstance(piece.content, RowBlock)]
                self._write_blocks(stage, position, start, _joined(blocks))
            else:
                self._put(stage, position, 0, _ALL_ROWS, {name: self._stored_formula(content)})

    def _write_blocks(self, stage: int, position: int, start: int, blocks: Iterable[RowBlock]) -> None:
        for block in blocks:
            self._put(stage, position, start, block.size, self._stored(block))
            start += block.size

    def _put(self, stage: int, position: int, start: int, count: int, columns: dict[str, list[Any]]) -> None:
        self._database.put("arguments", self._database.run, stage, position, start, count, json.dumps(columns))

    def _stored(self, block: RowBlock) -> dict[str, list[Any]]:
        stored = {}
        for name, values in block.columns.items():
            values = hide_in_column(name, values, self._secrets)
            if TaskName in set(map(type, values)):
                values = list(map(self._named, values))
            stored[name] = stored_column(values)
        return stored

    def _stored_formula(self, column: Index | Link | str) -> list[Any]:
        if isinstance(column, Index):
            return ["index", column.as_data()]
        if isinstance(column, str):
            return ["names", column, _ALL_ROWS, Affine(_ALL_ROWS, 1, 0).as_data()]
        upstream = column.upstream
        ends = [] if column.stop is None else [column.stop.as_data(), column.step]
        return ["names", self._names[upstream.tally.id], upstream.size, column.start.as_data(), *ends]

    def _named(self, field: Field) -> Field:
        if type(field) is not TaskName:
            return field
        need, many = field.input
        stage = self._names[need.node.tally.id]
        if isinstance(need, Task):
            return f"{stage}#{need.serial}"
        return name_of_rows(stage, need.indices) if many else f"{stage}[{need.indices[0]}]"

    def write_timings(self, accepted: Accepted) -> None:
        for spans, has_failed in (accepted.succeeded, False), (accepted.failed, True):
            for first, count in _stretches(spans):
                node = first.node
                place = self._database.run, node.tally.id, node.number(first.start), count
                seconds = timed(accepted.outcome, first.position, count, is_submitted=isinstance(node, Task))
                result, worker = accepted.first_id + first.position, storable(accepted.worker)
                self._database.put("timings", result, *place, has_failed, worker, seconds)

    # In a user's thread

    def _arguments_of(self, stage: int, number: int) -> str:
        """Return a task's arguments as text for its error, or nothing if the journal cannot be read any more."""

        def read() -> str | None:
            with schema.reading(self._database.path) as database, schema.as_damage(self._database.path):
                return arguments_as_text(database, self._database.run, stage, number)

        if os.getpid() == self._pid:
            with contextlib.suppress(JournalError):
                if (found := read()) is None:  # A task that is given up does not wait for its commit.
                    self._writer.wait_until_idle(_SECONDS_FOR_A_COMMIT)
                return found or read() or ""
        return ""


def _blocks_of_calls(calls: Sequence[_NotedCall]) -> Iterator[RowBlock]:
    # Calls with one `Parameters` have the same positions and keywords.
    for parameters, group in itertools.groupby(calls, lambda call: type(call[2]) is Parameters and call[2]):
        alike: list[Any] = list(group)
        if not parameters:
            yield from blocks_of_rows([call[2] for call in alike])
            continue
        args, keywords = [call[3] for call in alike], [call[4] for call in alike]
        fields = parameters.fields(dict(enumerate(args[0])), keywords[0])
        columns: dict[str, Sequence[Field]] = {name: [field] * len(alike) for name, field in fields.items()}
        values = [[own[at] for own in args] for at in range(len(args[0]))]
        values += [[own[name] for own in keywords] for name in keywords[0]]
        columns.update(zip(map(parameters.name, (*range(len(args[0])), *keywords[0])), values, strict=True))
        yield RowBlock(len(alike), columns)


def _joined(blocks: Iterable[RowBlock]) -> Iterator[RowBlock]:
    """Join neighbours that have the same columns. A generator's mutable values come one at a time."""
    for names, group in itertools.groupby(blocks, lambda block: tuple(block.columns)):
        size, columns = 0, {name: list[Field]() for name in names}
        for block in group:
            size += block.size
            for name in names:
                columns[name] += block.columns[name]
            if size >= _MOST_ROWS_JOINED:
                yield RowBlock(size, dict(columns))
                size, columns = 0, {name: [] for name in names}
        if size:
            yield RowBlock(size, dict(columns))


def _stretches(spans: Sequence[Span]) -> list[tuple[Span, int]]:
    """Return the first span and the length of each stretch of tasks that follow each other, in stage and batch."""
    stretches: list[tuple[Span, int]] = []
    expected = None
    for span in spans:
        node, start, stop, position = span
        if (node.tally, node.serial + start, position) == expected:
            stretches[-1] = stretches[-1][0], stretches[-1][1] + stop - start
        else:
            stretches.append((span, stop - start))
        expected = node.tally, node.serial + stop, position + stop - start
    return stretches


def timed(outcome: Outcome, position: int, count: int, *, is_submitted: bool) -> str:
    """Return the block that says how long some tasks of a batch took. The rows of an array share their batch's time."""
    if is_submitted and len(outcome.durations) >= position + count:
        return json.dumps({"seconds": stored_column(outcome.durations[position : position + count])})
    # Of an array's rows, `durations` has only the time by which the last has made its batch overrun.
    overrun = 0 if is_submitted else sum(outcome.durations)
    mean = max(0.0, outcome.seconds - overrun) / outcome.ended
    last = mean + overrun if position + count == outcome.ended else mean
    return json.dumps({"seconds": ["until", count - 1, mean, last]})
