"""Collects the results and blobs that one batch needs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import xxhash

from ..planning.intervals import IndexSet
from ..planning.nodes import Rows, Stage, State, Task
from ..storage.blobs import Blob, BlobStore
from ..storage.shelf import unhold
from ..worker import requests
from ..worker.cells import Cell, inline_size
from .work import Input, PackedCall


class Gatherer:
    """Results that are gone, freed or lost, are noted and stand as None: the batch must then wait for them."""

    def __init__(self, store: BlobStore) -> None:
        self._store = store
        self.blobs: dict[str, Blob] = {}
        self.gone_tasks: dict[Task, None] = {}
        self.gone_rows: dict[Stage, IndexSet] = {}
        # Bytes of upstream results so far, roughly.
        self.weight = 0.0
        self._tasks: dict[Task, requests.Input] = {}
        self._rows: dict[tuple[Stage, range], tuple[list[Cell], bool]] = {}

    @property
    def complete(self) -> bool:
        return not (self.gone_tasks or self.gone_rows)

    def require(self, blobs: Iterable[Blob]) -> bool:
        present = True
        for blob in blobs:
            self.blobs[blob.name] = blob
            present &= not blob.lost
        return present

    def require_cells(self, cells: Iterable[Cell]) -> None:
        for cell in cells:
            self.require(self._store.of_cell(cell))

    def call(self, call: PackedCall, earlier: Mapping[Task, int]) -> requests.Call:
        arguments = call.arguments
        if call.blobs or call.function.blobs:
            self.require((*call.blobs, *call.function.blobs))
        if arguments[2]:
            arguments = (
                *arguments[:2],
                [(slots, unhold(held)) for slots, held in arguments[2]],
                arguments[3],
            )
        return call.function.function, arguments, self.inputs(call.inputs, earlier) if call.inputs else ()

    def inputs(self, inputs: Sequence[Input], earlier: Mapping[Task, int] = {}) -> list[requests.Input]:
        gathered: list[requests.Input] = []
        for need, many in inputs:
            if isinstance(need, Rows):
                cells, plain = self.rows(*need)
                gathered.append(
                    (requests.PLAIN if plain else requests.MANY, cells) if many else (requests.ONE, cells[0])
                )
            else:
                gathered.append((requests.EARLIER, earlier[need]) if need in earlier else self._task(need))
        return gathered

    def _task(self, task: Task) -> requests.Input:
        if task not in self._tasks:
            work = task.work
            if task.state is not State.DONE or work.gone or not self.require(work.value_blobs):
                self.gone_tasks[task] = None
            cell = unhold(work.value)
            self._tasks[task] = requests.ONE, cell
            self.weight += inline_size(cell) + len(work.value_blobs) * (1 << 20)
        return self._tasks[task]

    def rows(self, stage: Stage, indices: Sequence[int]) -> tuple[list[Cell], bool]:
        """The cells of these rows, and whether all are their own values."""
        if isinstance(indices, range) and (stage, indices) in self._rows:
            return self._rows[stage, indices]
        results = stage.work.results
        cells: list[Cell] = []
        plain = True
        for rows, chunk in results.pieces(indices):
            found = results.cells(rows.start, rows.stop, chunk, rows.step) if chunk else [None]
            gone: Iterable[int] = () if chunk else rows
            if chunk and chunk.page.blobs:
                pairs = zip(rows, found, strict=True)
                gone = [row for row, cell in pairs if not self.require(self._store.of_cell(cell))]
            for row in gone:
                self.gone_rows.setdefault(stage, IndexSet()).add(row, row + 1)
            plain &= bool(chunk and chunk.page.plain)
            cells += found
        self.weight += len(cells) * stage.work.heaviest
        if isinstance(indices, range):
            self._rows[stage, indices] = cells, plain
        return cells, plain


def result_ids(source: Task | Rows | list[range]) -> Any:
    """What stands for some upstream results in a journal key."""
    if isinstance(source, Task):
        return source.work.result_id
    ids = source.stage.work.results.ids(source.indices) if isinstance(source, Rows) else source
    return xxhash.xxh3_128_digest(repr(ids).encode())
