"""Formats a run's summary as text and as JSON. The report uses some of the same pieces."""

import dataclasses
import json
import os
import textwrap
import time
from collections.abc import Callable

from . import text
from .repeats import by_name, merged
from .summary import FailureGroup, StageSummary, Summary

_MOST_STAGES, _MOST_RUNNING = 40, 5
_COLUMNS = "total", "done", "reused", "running", "queued", "failed", "cancelled", "pending"
_WORTH_MENTIONING_SILENCE = 10


def as_json(summary: Summary) -> str:
    return json.dumps({**summary.counts(), **vars(summary)}, default=dataclasses.asdict)


def as_text(summary: Summary) -> str:
    counts = summary.counts()
    groups = by_name(summary.stages)
    stages = notable(list(map(merged, groups)), _MOST_STAGES)
    repeats = {group[0].id: f", all {len(group):,} stages" for group in groups if len(group) > 1}
    # To a reader, a task that waits in the engine's queue is not running.
    fields = {name: "executing" if name == "running" and "executing" in counts else name for name in _COLUMNS}
    columns = [name for name in _COLUMNS if counts.get(fields[name]) or name in ("total", "done", "failed", "pending")]
    rows = [
        [
            text.one_line(s.name, 40) + repeats.get(s.id, ""),
            *[f"{getattr(s, fields[name]):,}" for name in columns],
            *usage(s),
        ]
        for s in stages
    ]
    if len(groups) > 1:
        rows.append([f"all {len(summary.stages):,} stages", *[f"{counts[fields[name]]:,}" for name in columns], "", ""])
    measured = [name if any(row[at] for row in rows) else "" for at, name in ((-2, "longest"), (-1, "peak memory"))]
    backend = f" on {text.one_line(summary.backend, 80)}" if summary.backend else ""
    lines = [f"{title(summary, 40)}{backend}: {outcome(summary)}"]
    if summary.state == "running":
        lines.append(f"The client is {client(summary)}.")
    if left := summary.outliving:
        failed = f" ({left.failed:,} failed)" if left.failed else ""
        lines.append(
            f"Without the script: {left.running:,} running, {left.queued:,} queued, and {left.ended:,} waiting to be "
            f"collected{failed}. The next run adopts them, and `farcall cancel` ends them."
        )
    lines += [text.one_line(note, 1000) for note in notes(summary)]
    if summary.stages:
        lines += ["", *text.table([["stage", *columns, *measured], *rows])]
    if len(stages) < len(groups):
        lines.append(f"{text.counted(len(groups) - len(stages), 'stage')} not listed; --json has all.")
    if tasks := running_rows(summary)[:_MOST_RUNNING]:
        lines += ["", *text.table([["running longest", "on", "for"], *tasks], left=2)]
    if aside := set_aside_rows(summary):
        lines += ["", *text.table([["worker set aside", "for", "because"], *aside], left=3)]
    for cause in summary.failures:
        lines += ["", f"{text.counted(cause.count, 'task')} failed with {text.one_line(cause.type, 80)}"]
        lines += [f"  {example(cause)}", textwrap.indent(detail(cause), "    ")]
    if summary.other_failures:
        lines += ["", f"{summary.other_failures:,} more failed for other causes."]
    return text.harmless("\n".join(lines))


def title(summary: Summary, most: int) -> str:
    return text.one_line(os.path.basename(summary.script), most) or "A run"


def notes(summary: Summary) -> list[str]:
    """Return sentences on what a live run waits for or a failed one could not get, and on how its script has ended."""
    sentences = [summary.waiting] if summary.waiting else []
    if end := summary.script_end:
        sentences.append(f"{end[0].upper()}{end[1:].rstrip('.')}. `farcall logs` shows its output.")
    return sentences


def client(summary: Summary) -> str:
    return f"process {summary.pid} on {text.one_line(summary.host, 80)}"


def usage(stage: StageSummary) -> list[str]:
    """Return a stage's longest time and its peak memory, each beside what it asked for."""
    return [
        _used_of_asked(stage.longest, stage.duration, text.duration),
        _used_of_asked(stage.peak_memory, stage.resources.get("memory", 0), text.size),
    ]


def _used_of_asked(used: float, asked: float, shown: Callable[[float], str]) -> str:
    if asked:
        return f"{shown(used) if used else '-'} of {shown(asked)}"
    return shown(used) if used else ""


def running_rows(summary: Summary) -> list[list[str]]:
    return [
        [text.one_line(task.task, 60), text.one_line(task.worker, 80), text.duration(round(task.seconds))]
        for task in summary.running_tasks
    ]


def set_aside_rows(summary: Summary) -> list[list[str]]:
    return [
        [
            text.one_line(w.worker, 80),
            text.duration((w.ended or summary.updated) - w.started),
            text.one_line(w.cause, 200),
        ]
        for w in summary.set_aside
    ]


def outcome(summary: Summary) -> str:
    """Return a phrase that says how the run stands."""
    took = text.duration(summary.updated - summary.started)
    if summary.state == "running":
        silence = time.time() - summary.updated
        note = f", but silent for the last {text.duration(silence)}" if silence > _WORTH_MENTIONING_SILENCE else ""
        return f"running for {took}{note}"
    if summary.state == "queued":
        return "queued"
    if summary.state == "finished":
        return f"finished in {took}"
    return f"{summary.state} after {took}. Run it again to resume."


def example(cause: FailureGroup) -> str:
    """Return a line that names the first task of a group of failures."""
    spread = f"In {cause.stages:,} stages. " if cause.stages > 1 else ""
    worker = f" on {text.one_line(cause.worker, 80)}" if cause.worker else ""
    root = f", because {text.one_line(cause.root, 120)} failed" if cause.root else ""
    task = text.one_line(cause.task, 120) + (f" ({text.one_line(cause.arguments, 300)})" if cause.arguments else "")
    return f"{spread}{'First' if cause.count > 1 else 'Task'}: {task}{worker}{root}"


def detail(cause: FailureGroup) -> str:
    """Return the traceback, or only the message for a task that failed because of another's."""
    if cause.traceback and not cause.root:
        return cause.traceback.rstrip()
    return cause.message.rstrip()


def notable(stages: list[StageSummary], most: int) -> list[StageSummary]:
    """Return at most `most` stages, in their own order. Those that failed, run or are unfinished come before the
    largest.
    """
    ranked = sorted(stages, key=lambda s: (not s.failed, not s.running, not s.pending, -s.total))
    return sorted(ranked[:most], key=lambda s: s.id)
