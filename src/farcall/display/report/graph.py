"""Draws the stage graph as SVG. Each stage stands to the right of those that it needs."""

from collections import Counter

from ..summary import StageSummary
from .markup import line

_WIDTH, _HEIGHT, _GAP_X, _GAP_Y = 168, 56, 48, 16
_MOST_EDGES_INTO_A_STAGE = 12


def stage_graph(stages: list[StageSummary], colours: dict[int, int]) -> str:
    shown = {stage.id for stage in stages}
    needs = {s.id: [key for key in s.upstream if key in shown and key != s.id] for s in stages}
    cells = _layout(needs)
    places = {key: (x * (_WIDTH + _GAP_X) + 1, y * (_HEIGHT + _GAP_Y) + 1) for key, (x, y) in cells.items()}
    width = max(x for x, _ in places.values()) + _WIDTH + 1
    height = max(y for _, y in places.values()) + _HEIGHT + _GAP_Y
    edges = [_edge(places[key], places[s.id]) for s in stages for key in needs[s.id][-_MOST_EDGES_INTO_A_STAGE:]]
    return (
        f'<svg class="graph" role="img" aria-label="Stage graph" viewBox="0 0 {width} {height}"'
        f' style="max-width:{width}px;min-width:{width * 2 // 3}px">'
        '<marker id="tip" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="6" markerHeight="6" orient="auto">'
        '<path d="M0 0L8 4L0 8z"/></marker>'
        f"{''.join(edges)}{''.join(_node(s, *places[s.id], colours[s.id]) for s in stages)}</svg>"
    )


def _layout(needs: dict[int, list[int]]) -> dict[int, tuple[int, int]]:
    """Return each stage's column and row. Calls of `submit` share a stage by name, so there can be cycles."""
    cells: dict[int, tuple[int, int]] = {}
    if not any(needs.values()):
        return {key: (position % 5, position // 5) for position, key in enumerate(needs)}
    next_row: Counter[int] = Counter()
    left = dict(needs)
    while left:
        key = next((key for key in left if all(other in cells for other in left[key])), next(iter(left)))
        placed = [cells[other] for other in left.pop(key) if other in cells]
        column = max((x + 1 for x, _ in placed), default=0)
        row = max(next_row[column], min((y for x, y in placed if x == column - 1), default=0))
        cells[key], next_row[column] = (column, row), row + 1
    return cells


def _edge(source: tuple[int, int], target: tuple[int, int]) -> str:
    x1, y1, x2, y2 = source[0] + _WIDTH, source[1] + _HEIGHT // 2, target[0], target[1] + _HEIGHT // 2
    bend = _GAP_X // 2
    if x2 - x1 == _GAP_X:
        course = f"C{x1 + bend} {y1} {x2 - bend} {y2} {x2} {y2}"
    else:
        # Along the gap between two rows, so as not to pass behind other stages.
        lane = y1 + (_HEIGHT + _GAP_Y) // 2
        course = (
            f"C{x1 + bend} {y1} {x1 + bend // 2} {lane} {x1 + _GAP_X} {lane}H{x2 - _GAP_X}"
            f"C{x2 - bend // 2} {lane} {x2 - bend} {y2} {x2} {y2}"
        )
    return f'<path class="edge" d="M{x1} {y1}{course}" marker-end="url(#tip)"/>'


def _node(stage: StageSummary, x: int, y: int, colour: int) -> str:
    span = _WIDTH - 24
    done, failed = (span * count / max(stage.total, 1) for count in (stage.done, stage.failed))
    failed = max(failed, 3) if stage.failed else 0
    note = f'<tspan class="bad"> · {stage.failed:,} failed</tspan>' if 0 < stage.failed <= stage.total < 10**5 else ""
    return (
        f'<g class="c{colour}" transform="translate({x} {y})"><title>{line(stage.name)}</title>'
        f'<rect class="node" width="{_WIDTH}" height="{_HEIGHT}" rx="8"/>'
        f'<circle class="ink" cx="16" cy="16" r="4"/>'
        f'<text class="name" x="26" y="20">{line(stage.name, 18)}</text>'
        f'<text x="12" y="36">{stage.done:,}/{stage.total:,}{note}</text>'
        f'<rect class="track" x="12" y="43" width="{span}" height="4"/>'
        f'<rect class="ink" x="12" y="43" width="{done:.1f}" height="4"/>'
        f'<rect class="bad" x="{12 + min(done, span - failed):.1f}" y="43" width="{failed:.1f}" height="4"/>'
        "</g>"
    )
