"""Plots each result of a stage against each argument that varies, and lists the rows with the extreme results."""

import os
import time
from collections.abc import Sequence

from ...errors import JournalError
from ...journal.notebook.arguments import OWN_COLUMNS
from ...journal.notebook.spreading import Field, Fields
from ...journal.notebook.table import StageTable
from .. import text
from ..summary import StageSummary
from .axes import Axis, axis_for, digits_for, number_as_text, numeric_axis
from .markup import line, table
from .sampling import TableSample, is_number, is_off_scale, is_result

_MOST_TRIED, _MOST_STAGES, _MOST_ARGUMENTS, _MOST_PLOTS = 20, 6, 8, 48
_SECONDS_FOR_A_STAGE = 30
# A plot's size, and the frame within it. Failures have a strip of their own below that.
_WIDTH, _HEIGHT = 340, 236
_LEFT, _TOP, _RIGHT, _BOTTOM, _STRIP = 58, 22, 330, 182, 14
_CHARACTER_WIDTH = 6.5


def stage_results(
    journal: "str | os.PathLike[str]", run: int, stages: Sequence[StageSummary], colours: dict[int, int]
) -> str:
    """Return the plots and tables of the largest stages that have numbers for results and an argument that varies."""
    parts: dict[int, str] = {}
    room = _MOST_PLOTS
    for stage in sorted(stages, key=lambda stage: -stage.done)[:_MOST_TRIED]:
        if not stage.done or len(parts) == _MOST_STAGES or room <= 0:
            break
        heading = f'<h3><i class="dot c{colours[stage.id]}"></i>{line(stage.name, 60)}'
        try:
            blocks = StageTable(journal, stage.name, run).blocks(only_ended=True)
            sample = TableSample(blocks, time.monotonic() + _SECONDS_FOR_A_STAGE)
        except JournalError as error:
            parts[stage.id] = f"{heading}</h3><p>{line(str(error), 300)}</p>"
            continue
        points, failures = sample.points(), sample.failed.rows
        if not sample.extremes or not (varying := _varying_arguments([*points, *failures])):
            continue
        axes = {name: axis_for([row.get(name) for row in (*points, *failures)]) for name in varying}
        plotted = [(name, axis) for name, axis in axes.items() if axis][:_MOST_ARGUMENTS]
        shown = ""
        for result, extremes in sample.extremes.items():
            plots = [_plot(name, axis, result, points, failures) for name, axis in plotted[:room]]
            room -= len(plots)
            shown += f'<div class="plots c{colours[stage.id]}">{"".join(plots)}</div>'
            shown += _extremes(result, extremes.lowest, extremes.highest, varying[:_MOST_ARGUMENTS])
        parts[stage.id] = f"{heading}<small>{_extent(sample)}</small></h3>{shown}"
    return "".join(parts[key] for key in sorted(parts))


def _varying_arguments(rows: Sequence[Fields]) -> list[str]:
    names = dict.fromkeys(name for row in rows for name in row if name not in OWN_COLUMNS and not is_result(name))
    first = {name: str(rows[0].get(name)) for name in names}
    return [name for name in names if any(str(row.get(name)) != first[name] for row in rows)]


def _extent(sample: TableSample) -> str:
    extent = text.counted(sample.done.seen, "result")
    if sample.failed.seen:
        extent += f' and <span class="bad">{text.counted(sample.failed.seen, "failure")}</span>'
    if sample.off_scale.seen:
        extent += f', with <span class="bad">{sample.off_scale.seen:,} NaN or out of range</span>'
    if not sample.is_complete:
        extent = f"The first {extent}; the rest took too long to read"
    if any(len(kept.rows) < kept.seen for kept in (sample.done, sample.failed)):
        extent += ". The plots have a random sample, and the extremes"
    return f"{extent}."


def _plot(argument: str, across: Axis, result: str, points: Sequence[Fields], failures: Sequence[Fields]) -> str:
    def x(share: float) -> int:
        return round(_LEFT + share * (_RIGHT - _LEFT))

    def y(share: float) -> int:
        return round(_BOTTOM - share * (_BOTTOM - _TOP))

    up = numeric_axis([row[result] for row in points if is_number(row.get(result))])
    places = [(across.place(row.get(argument)), up.place(row.get(result))) for row in points]
    dots = sorted({(x(right), y(high)) for right, high in places if right is not None and high is not None})
    diverged = [row for row in points if is_off_scale(row.get(result))]
    failed = sorted(
        {x(share) for row in (*failures, *diverged) if (share := across.place(row.get(argument))) is not None}
    )
    base = _BOTTOM + _STRIP if failed else _BOTTOM
    room = max(4, int((_RIGHT - _LEFT) / max(1, len(across.ticks)) / _CHARACTER_WIDTH))
    grid = "".join(f"M{_LEFT} {y(share)}H{_RIGHT}" for share, _ in up.ticks)
    grid += "".join(f"M{x(share)} {_TOP}V{base + 4}" for share, _ in across.ticks)
    labels = [_text(_LEFT - 6, y(share) + 4, "end", line(label)) for share, label in up.ticks]
    labels += [_text(x(share), base + 17, "middle", line(label, room)) for share, label in across.ticks]
    if failed:
        label = "no value" if diverged else "failed"
        labels.append(_text(_LEFT - 6, base - 2, "end", f'<tspan class="bad">{label}</tspan>'))
    return (
        f'<svg class="plot" role="img" aria-label="{line(result)} by {line(argument)}"'
        f' viewBox="0 0 {_WIDTH} {_HEIGHT}">'
        f'<path class="grid" d="{grid}M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}"/>{"".join(labels)}'
        f'<text class="name" x="{_LEFT}" y="13">{_title(result, up)}</text>'
        f'<text class="name" x="{x(0.5)}" y="{base + 35}" text-anchor="middle">{_title(argument, across)}</text>'
        f'<path class="{"dots" if len(dots) < 300 else "dots many"}" d="{"".join(f"M{a} {b}h0" for a, b in dots)}"/>'
        f'<path class="failed" d="{"".join(f"M{a} {_BOTTOM + 3}v{_STRIP - 4}" for a in failed)}"/></svg>'
    )


def _text(x: int, y: int, anchor: str, markup: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{markup}</text>'


def _title(column: str, axis: Axis) -> str:
    return line(column, 30) + (" (log)" if axis.is_logarithmic else "")


def _extremes(result: str, lowest: list[Fields], highest: list[Fields], arguments: Sequence[str]) -> str:
    """Return one table that ascends from the lowest results to the highest. Which are the best, only the user knows."""
    listed = {row["task"] for row in lowest}
    higher = [row for row in reversed(highest) if row["task"] not in listed]
    rows = [*lowest, *higher]
    marks = {0: "lowest", len(rows) - 1: "highest"}
    digits = digits_for({row[result] for row in rows}, 6)
    cells = [
        [
            marks.get(position, ""),
            line(row["task"], 60),
            _shown(row[result], digits),
            *[_shown(row.get(name, ""), 6) for name in arguments],
        ]
        for position, row in enumerate(rows)
    ]
    if len(higher) == len(highest):
        cells.insert(len(lowest), ["", "⋮", *[""] * (1 + len(arguments))])
    return table(["", "Task", *[line(name, 40) for name in (result, *arguments)]], cells, "extremes")


def _shown(field: Field, digits: int) -> str:
    return number_as_text(field, digits) if type(field) is float and is_number(field) else line(str(field), 40)
