"""Says what a dry run has found: a line for each name, and then which tasks would run and why."""

import collections
import itertools
from collections.abc import Sequence

from ..journal.dry_run.forecasting import StageForecast
from ..work.intervals import IndexSet
from . import text

_MOST_INTERVALS, _MOST_REASONS = 10, 60


def as_text(stages: Sequence[StageForecast]) -> str:
    groups: dict[str, list[StageForecast]] = collections.defaultdict(list)
    reasons = []
    for stage in stages:
        group = groups[stage.tally.name]
        group.append(stage)
        name = text.one_line(stage.tally.name, 40) + (f" #{len(group)}" if len(group) > 1 else "")
        reasons += [_reason(name, stage, *each) for each in stage.to_run.items()]
        reasons += [_reason(name, stage, f"unknown: {why}", numbers) for why, numbers in stage.unknown.items()]
    rows = [_row(text.one_line(name, 40), group) for name, group in groups.items()]
    if len(groups) > 1:
        rows.append(_row("all", stages))
    if not reasons:
        reasons = ["No task would run."]
    elif len(reasons) > _MOST_REASONS:
        reasons[_MOST_REASONS:] = [f"{text.counted(len(reasons) - _MOST_REASONS, 'further line')} left out."]
    heading = ["stage", "total", "reused", "would run", "unknown", "took before"]
    return "\n".join([*text.table([heading, *rows]), "", *reasons])


def _row(name: str, stages: Sequence[StageForecast]) -> list[str]:
    counts = (
        sum(stage.tally.reused - stage.replayed for stage in stages),
        sum(numbers.size for stage in stages for numbers in stage.to_run.values()),
        sum(numbers.size for stage in stages for numbers in stage.unknown.values()),
    )
    times = [stage.seconds for stage in stages if stage.to_run or stage.unknown]
    known = [seconds for seconds in times if seconds is not None]
    parts = [text.duration(sum(known))] if known else []
    if None in times:
        parts.append("?")
    return [name, *(f"{count:,}" for count in (sum(counts), *counts)), " + ".join(parts)]


def _reason(name: str, stage: StageForecast, reason: str, numbers: IndexSet) -> str:
    some = itertools.islice(numbers, _MOST_INTERVALS)
    listed = ", ".join(str(start) if stop == start + 1 else f"{start}-{stop - 1}" for start, stop in some)
    if numbers.interval_count > _MOST_INTERVALS:
        listed += f", ... {numbers.size:,} in all"
    tasks = f"{name}#{listed}" if stage.tally.submitted else f"{name}[{listed}]"
    return f"{tasks}: {text.one_line(reason, 400)}"
