"""This module describes a batch so that its results can be recorded by a process that has none of its nodes."""

import itertools
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ...backends.common.pool.earlier import EarlierOrder
from ...planning.batches import BatchRecord
from ...protocol.batches import encode
from ...work.intervals import intervals_of
from ...work.nodes import Need, Span, Stage, Task
from ..files.places import working_folder_of
from ..files.vantage import Kinship
from ..result_index import Tags
from ..sparing.findings import Findings
from ..tags import neighbours, tags_of


class Numbered(NamedTuple):
    """These are some tasks as their run has numbered them: by their stage's name and id, from `start` up to `stop`."""

    name: str
    stage: int
    start: int
    stop: int


class CallGroup(NamedTuple):
    """These are neighbouring calls of a batch, which can share a record. The first is at `position`."""

    position: int
    numbers: Numbered
    is_submitted: bool
    # Their key and place, as in the table `calls`.
    family: bytes
    series: int
    start: int
    extent: int
    tags: Tags
    # The tasks that they depend on directly.
    needs: Sequence[Numbered]

    @property
    def positions(self) -> range:
        return range(self.position, self.position + self.numbers.stop - self.numbers.start)

    def number(self, position: int) -> int:
        return self.numbers.start + position - self.position

    def label(self, position: int) -> str:
        name, number = self.numbers.name, self.number(position)
        return f"{name}#{number}" if self.is_submitted else f"{name}[{number}]"

    def key(self, position: int) -> tuple[Any, ...]:
        return tuple(column[position - self.position] for column in self.tags)


class RunFacts(NamedTuple):
    """This is what all manifests of a run have in common."""

    run: int
    # The run's first result id. No run of another journal has the same.
    first_id: int
    python: str
    kinship: Kinship


class Manifest(NamedTuple):
    """A manifest lists the calls of a batch. Only the farcall that wrote it ever reads it."""

    of_run: RunFacts
    # The id of the result at position 0.
    first_id: int
    calls: Sequence[CallGroup]
    check_files: bool
    # As in `WorkerEnvironment`, but the surroundings always have the working folder.
    surroundings: bytes
    env: Mapping[str, str]
    # By position: the names of the checkpoints that tasks go on from.
    checkpoints: Mapping[int, str]

    def at(self, position: int) -> CallGroup:
        return next((calls for calls in self.calls if position in calls.positions), self.calls[-1])

    @property
    def size(self) -> int:
        return self.calls[-1].positions.stop


def manifest_of(order: EarlierOrder) -> Manifest | None:
    manifest: Manifest | None = pickle.loads(order.label.manifest) if order.label and order.label.manifest else None
    return manifest


def describe(
    batch: BatchRecord,
    of_run: RunFacts,
    first_id: int,
    place: Callable[[Span], tuple[int, int, int]],
    findings: Findings,
) -> Callable[[], bytes]:
    """Return a function that encodes a batch's manifest. That may read the disk, and is safe in any thread."""
    environment, check_files, checkpoints = batch.options.environment, batch.options.check_files, batch.checkpoints
    assert environment
    groups = []
    for spans in neighbours(batch.open):
        first, node = spans[0], spans[0].node
        number, count = node.number(first.start), spans[-1].positions.stop - first.position
        numbers = Numbered(node.name, node.tally.id, number, number + count)
        needs = list(dict.fromkeys(itertools.chain.from_iterable(map(_needs_of, spans))))
        calls = CallGroup(
            first.position, numbers, isinstance(node, Task), node.family, *place(first), tags=(), needs=needs
        )
        groups.append((calls, tags_of(spans, findings)))
    surroundings = pickle.loads(environment.surroundings)._replace(folder=working_folder_of(environment))

    def encoded() -> bytes:
        calls = [calls._replace(tags=read_tags()) for calls, read_tags in groups]
        return encode(
            Manifest(of_run, first_id, calls, check_files, encode(surroundings), environment.env, checkpoints)
        )

    return encoded


def _needs_of(span: Span) -> Iterator[Numbered]:
    node = span.node
    needs: Sequence[Need] = node.needs if isinstance(node, Task) else ()
    if isinstance(node, Stage):
        for link in node.links:
            yield Numbered(link.upstream.name, link.upstream.tally.id, *link.hull(span.start, span.stop))
        own = map(node.row_barriers.get, range(span.start, span.stop)) if node.row_barriers else []
        needs = [need for barrier in (node.barrier, *own) if barrier for need in barrier.needs]
    for need in needs:
        for start, stop in intervals_of(need.indices):
            yield Numbered(need.node.name, need.node.tally.id, need.node.number(start), need.node.number(stop))
