"""Draws what each worker did when, as SVG. Batches are summed into a grid of fixed size, however many there are."""

import itertools
import math
import re
import sqlite3
from collections import defaultdict
from collections.abc import Iterator

from .. import text
from .markup import COLOURS, line

_MOST_LANES, _COLUMNS = 32, 440
_LABELS, _COLUMN_WIDTH, _LANE_HEIGHT, _RIGHT = 170, 2, 22, 10
_SHADES = 4
_TICKS = 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400


def worker_names(database: sqlite3.Connection, run: int) -> list[str]:
    """Return the run's workers in natural order, with "node2" before "node10"."""
    names = database.execute("SELECT DISTINCT worker FROM batches WHERE run = ? AND worker != ''", (run,))
    return sorted((name for (name,) in names), key=lambda name: re.sub(r"\d+", lambda found: found[0].zfill(12), name))


def timeline(database: sqlite3.Connection, run: int, workers: list[str], colours: dict[int, int]) -> str:
    start, stop = database.execute(
        "SELECT min(started), max(started + seconds) FROM batches"
        " WHERE run = ? AND worker != '' AND started > 0 AND seconds >= 0",
        (run,),
    ).fetchone()
    if start is None:
        return ""
    span = max(stop - start, 1e-3)
    per_lane = math.ceil(len(workers) / _MOST_LANES)
    lanes = [workers[first : first + per_lane] for first in range(0, len(workers), per_lane)]
    database.create_function("lane", 1, {name: n // per_lane for n, name in enumerate(workers)}.get)
    database.create_function("colour", 1, colours.get)
    load, setbacks = _grid(database, run, start, span)
    bottom = len(lanes) * _LANE_HEIGHT
    parts = []
    for lane, names in enumerate(lanes):
        name = names[0] if len(names[0]) <= 24 else f"{names[0][:11]}…{names[0][-12:]}"
        label = line(name) if per_lane == 1 else f"{line(name, 16)} +{len(names) - 1:,}"
        # Many marks would hide the work.
        height = 20 if len(setbacks[lane]) <= 20 else 5
        marks = "".join(f"M{column * _COLUMN_WIDTH} 0v{height}" for column in sorted(setbacks[lane]))
        parts.append(
            f'<g transform="translate({_LABELS} {lane * _LANE_HEIGHT})">'
            f'<text x="-10" y="14" text-anchor="end"><title>{line(names[0])}</title>{label}</text>'
            f'<rect class="track" y="1" width="{_COLUMNS * _COLUMN_WIDTH}" height="18"/>{_lane(load[lane])}'
            f'<path class="setback" d="{marks}"/></g>'
        )
    for seconds in _ticks(span):
        x = _LABELS + seconds / span * _COLUMNS * _COLUMN_WIDTH
        label = re.sub(r" 0 \w+$", "", text.duration(seconds))
        parts.append(
            f'<path class="edge" d="M{x:.0f} {bottom}v4"/>'
            f'<text x="{x:.0f}" y="{bottom + 17}" text-anchor="middle">{label}</text>'
        )
    box = f"0 0 {_LABELS + _COLUMNS * _COLUMN_WIDTH + _RIGHT} {bottom + 22}"
    return f'<svg class="timeline" role="img" aria-label="Timeline" viewBox="{box}">{"".join(parts)}</svg>'


def _grid(
    database: sqlite3.Connection, run: int, start: float, span: float
) -> tuple[dict[int, list[list[float]]], dict[int, set[int]]]:
    """Return, by lane, the mean number of batches of each colour in each column; and the columns where any was cut
    short.
    """
    # Changes from one column to the next, so that a long batch costs no more than a short one.
    steps: dict[int, list[list[float]]] = defaultdict(lambda: [[0.0] * (_COLUMNS + 2) for _ in range(COLOURS)])
    setbacks: dict[int, set[int]] = defaultdict(set)
    for lane, colour, first, last, count, starts, stops, cut_short in database.execute(
        "SELECT lane(worker), coalesce(colour(stage), 0), CAST(a AS INTEGER), CAST(b AS INTEGER),"
        " count(*), total(a), total(b), max(outcome != 'done') FROM ("
        "  SELECT *, (started - :start) * :scale AS a, (started + seconds - :start) * :scale AS b"
        "  FROM batches WHERE run = :run AND worker != '' AND started > 0 AND seconds >= 0"
        ") GROUP BY 1, 2, 3, 4",
        {"run": run, "start": start, "scale": _COLUMNS / span},
    ):
        row = steps[lane][colour]
        for column, positions, sign in (first, starts, 1), (last, stops, -1):
            late = positions - column * count
            row[column] += sign * (count - late)
            row[column + 1] += sign * late
        if cut_short:
            setbacks[lane].add(last)
    load = {lane: [list(itertools.accumulate(row))[:_COLUMNS] for row in rows] for lane, rows in steps.items()}
    return defaultdict(list, load), setbacks


def _lane(load: list[list[float]]) -> str:
    """Draw one lane. A column has the colour of the stage that ran most in it, paler if the worker was partly idle."""
    columns = list(zip(*load, strict=True))
    full = max([1.0, *map(sum, columns)])
    looks = [(c.index(max(c)), math.ceil(_SHADES * sum(c) / full - 1e-6)) for c in columns]
    paths: dict[tuple[int, int], str] = defaultdict(str)
    x = 0
    for look, alike in itertools.groupby(looks):
        width = len(list(alike)) * _COLUMN_WIDTH
        if look[1] > 0:
            paths[look] += f"M{x} 10h{width}"
        x += width
    return "".join(
        f'<path class="busy c{colour}" opacity="{0.2 + 0.8 * shade / _SHADES:.1f}" d="{course}"/>'
        for (colour, shade), course in paths.items()
    )


def _ticks(span: float) -> Iterator[float]:
    """Return round times at which to label the axis, about eight at most."""
    least = span / 8
    if least < 0.5:
        step = 10.0 ** math.ceil(math.log10(least))
        step = next(part for part in (step / 5, step / 2, step) if part >= least)
    else:
        step = next((tick for tick in _TICKS if tick >= least), 86400 * math.ceil(least / 86400))
    return (step * n for n in range(math.ceil(0.98 * span / step)))
