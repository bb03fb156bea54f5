"""Tasks that the journal needs and the user has not asked for. They are neither shown nor recorded."""

import dataclasses
from collections.abc import Sequence

from ..blobs.shelf import Shelf
from ..blobs.store import Blob
from ..planning.nodes import Stage, Task
from ..planning.pacing import Pace
from ..protocol.requests import Call, ColumnPart
from ..protocol.streams import Stream
from ..work.nodes import CallNode, CallWork, Node, PackedCall
from ..work.tally import Tally
from .gathering import Gatherer, Read


@dataclasses.dataclass(eq=False)
class Errand:
    """One call with all its inputs. No two are equal, so each has a batch to itself."""

    call: PackedCall
    read: Read[Call]
    columns: Sequence[tuple[int, Sequence[Read[ColumnPart]]]]
    blobs: Sequence[Blob]
    # Its random stream, if it has one.
    streams: Sequence[Stream]


def frozen_call(node: Node, row: int, shelf: Shelf) -> Errand | None:
    """Return a call of the node as an errand, or None if its inputs are gone."""
    if not node.work.call:
        return None
    gatherer = Gatherer(shelf)
    read = gatherer.call(node.work.call)
    placed = node.work.columns if isinstance(node, Stage) else ()
    columns = [(position, gatherer.column(column, [(row, row + 1)])) for position, column in placed]
    streams = node.work.streams.of_rows([row]) if node.work.streams else []
    return Errand(node.work.call, read, columns, list(gatherer.blobs), streams) if gatherer.complete else None


def new_errand(node: Node, row: int, errand: Errand, after: Sequence[CallNode] = ()) -> CallNode:
    """Return a task that runs where those of `node` do. What it prints goes under the name of that row."""
    work = CallWork(errand.call, node.work.name)
    work.tally, work.serial = Tally(node.work.tally.id, node.work.name, total=1), node.work.number(row)
    policy = node.policy._replace(errand=errand, reuse=False, return_exceptions=False)
    return Task(after, policy, Pace(), work)
