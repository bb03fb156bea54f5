"""Keeps what a failed task was given, before its inputs are freed."""

import pickle

from ..blobs.shelf import Shelf
from ..journal.base import Journal
from ..planning.nodes import Stage
from ..protocol.requests import FailedCall
from ..work.flights import MOST_FAILED_CALLS
from ..work.nodes import KeptCall, Node, WorkSpan
from .gathering import Gatherer


def keep_failed_calls(span: WorkSpan, shelf: Shelf, journal: Journal) -> None:
    work = span.node.work
    if span.node.policy.errand:
        return
    for row in range(span.start, min(span.stop, span.start + MOST_FAILED_CALLS - len(work.failed_calls or ()))):
        if kept := _gather(span.node, row, shelf):
            work.failed_calls = work.failed_calls or {}
            work.failed_calls[row] = kept
            journal.record_failed_call(work, row, kept)


def _gather(node: Node, row: int, shelf: Shelf) -> KeptCall | None:
    if not node.work.call:
        return None
    gatherer, setting = Gatherer(shelf), node.work.call.function.setting
    call, bundles = gatherer.call(node.work.call), list(setting.bundles)
    placed = node.work.columns if isinstance(node, Stage) else ()
    columns = [(position, gatherer.column(column, [(row, row + 1)])) for position, column in placed]
    gatherer.require((*bundles, *setting.blobs))
    if not gatherer.complete:
        return None
    for blob in gatherer.blobs:
        blob.is_for_replay = True
    stream = node.work.streams.of_rows([row])[0] if node.work.streams else None

    def read() -> FailedCall:
        parts = [(position, [part() for part in column]) for position, column in columns]
        names, folder = [bundle.name for bundle in bundles], pickle.loads(setting.surroundings).folder
        return FailedCall(names, setting.preparation.initializer, folder, stream, parts, call())

    return KeptCall(read, list(gatherer.blobs))
