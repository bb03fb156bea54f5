"""This module finds what the tasks of an earlier run have printed that its script did not live to record."""

import collections
import json
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ...protocol.batches import Printed
from ...protocol.pipes import LOG
from ..database import storable
from .manifests import Manifest

Select = Callable[..., Iterable[Any]]


class Line(NamedTuple):
    """This is a piece of a task's output, as a row of the table `output` has it."""

    stage: int
    task: str
    stream: str
    text: str


class UnrecordedOutput:
    """This tells the pieces of output that a run has recorded from the others. A job keeps both."""

    def __init__(self, select: Select) -> None:
        self._select = select
        # By run: how often it has recorded each piece that has not been met again, as a hash of its task and text.
        self._recorded: dict[int, collections.Counter[int]] = {}
        # By batch: the number of its last piece that was met.
        self._met: dict[int, int] = {}

    def among(self, manifest: Manifest, output: Sequence[Printed]) -> list[Line]:
        """Return the pieces of a batch's output that are not recorded, and have not been returned before."""
        lines = []
        for printed in output:
            if printed.number <= self._met.get(manifest.first_id, 0):
                continue
            self._met[manifest.first_id], line = printed.number, _line(manifest, printed)
            recorded = self._of_run(manifest.of_run.run)
            if recorded[piece := hash((line.task, line.text))]:
                recorded[piece] -= 1
            elif line.text:
                lines.append(line)
        return lines

    def _of_run(self, run: int) -> collections.Counter[int]:
        if run not in self._recorded:
            rows = self._select("SELECT task, text FROM output WHERE run = ?", run)
            self._recorded[run] = collections.Counter(hash(tuple(row)) for row in rows)
        return self._recorded[run]


def _line(manifest: Manifest, printed: Printed) -> Line:
    calls, stream, text = manifest.at(printed.row or 0), printed.stream, printed.text
    label = calls.label(printed.row or 0)
    if printed.row is None and manifest.size > 1:
        label += f" and {manifest.size - 1} more"
    if stream == LOG:
        stream, text = "stderr", "".join(map(_formatted, text.splitlines()))
    return Line(calls.numbers.stage, storable(label), stream, text.encode(errors="replace").decode())


def _formatted(record: str) -> str:
    """Return a log record as plain text, since the script's handlers have died with it."""
    try:
        return logging.Formatter().format(logging.makeLogRecord(json.loads(record)[0])) + "\n"
    except ValueError:  # A flood is cut anywhere.
        return ""
