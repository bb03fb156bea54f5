"""Joins the stages of one name, such as the rounds of an optimiser, so that they are shown as one."""

import dataclasses
from collections.abc import Sequence

from .summary import COUNTS, StageSummary


def by_name(stages: Sequence[StageSummary]) -> list[list[StageSummary]]:
    """Return the stages in groups. A summary calls the second of a name "fit #2", and so on."""
    groups: dict[str, list[StageSummary]] = {}
    for stage in stages:
        name, _, number = stage.name.rpartition(" #")
        is_repeat = name in groups and number == str(len(groups[name]) + 1)
        groups.setdefault(name if is_repeat else stage.name, []).append(stage)
    return list(groups.values())


def merged(group: Sequence[StageSummary]) -> StageSummary:
    """Return the first of a group, with the sums of their counts and the most that any has asked for or used."""
    counts = {name: [getattr(stage, name) for stage in group] for name in COUNTS}
    asked = {name for stage in group for name in stage.resources}
    return dataclasses.replace(
        group[0],
        **{name: None if None in values else sum(values) for name, values in counts.items()},  # type: ignore[arg-type]
        upstream=sorted({key for stage in group for key in stage.upstream}),
        resources={name: max(stage.resources.get(name, 0) for stage in group) for name in asked},
        duration=max(stage.duration for stage in group),
        longest=max(stage.longest for stage in group),
        peak_memory=max(stage.peak_memory for stage in group),
    )
