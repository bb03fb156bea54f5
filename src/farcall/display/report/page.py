"""Puts the report together, section by section. A section with nothing to show is left out."""

import dataclasses
import datetime
import importlib.resources
import os
import sqlite3
from collections.abc import Callable

from ...journal.notebook.provenance import provenance_of
from .. import runs, status, text
from ..repeats import by_name, merged
from ..summary import StageSummary, Summary, latest_run
from . import measures
from .graph import stage_graph
from .markup import COLOURS, block, line, table
from .measures import Setback, StageTimes
from .results import stage_results
from .timeline import timeline, worker_names

_MOST_IN_GRAPH, _MOST_IN_TABLE = 40, 100
_HISTOGRAM_BARS = 36
_MOST_RUNS = 20
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_IN_FLIGHT = {"executing": "running", "queued": "queued"}
_OUTCOMES = {
    "done": "The task raised an exception",
    "lost": "The worker or the connection was lost",
    "crash": "The process crashed",
    "killed": "The process was killed",
    "timeout": "The task ran past its timeout",
}


def render(journal: "str | os.PathLike[str]", amend: Callable[[Summary], Summary] = lambda summary: summary) -> str:
    """Return the page for a journal's latest run. `amend` adds to its summary what the journal does not know."""
    with latest_run(journal) as (recorded, database):
        summary = amend(recorded)
        groups = by_name(summary.stages)
        firsts = {stage.id: group[0].id for group in groups for stage in group}
        colours = {stage.id: position % COLOURS for position, group in enumerate(groups) for stage in group}
        stages = [
            dataclasses.replace(stage, upstream=sorted({firsts.get(key, key) for key in stage.upstream}))
            for stage in map(merged, groups)
        ]
        work = measures.work_by_stage(database, summary.run, firsts)
        workers = worker_names(database, summary.run)
        title = line(status.title(summary, 120))
        above = [
            _header(summary, title),
            _tiles(summary, list(work.values()), len(workers)),
            _graph(stages, colours),
        ]
        below = [
            _section("Running", _text_table(["Task", "Worker", "For"], status.running_rows(summary)), "Oldest first."),
            _section(
                "Timeline",
                timeline(database, summary.run, workers, colours),
                "Colours are stages. Pale is partly idle, and red marks a crash, a timeout or a lost worker.",
            ),
            _durations(stages, work, colours),
            _failures(summary),
            _retries(measures.setbacks(database, summary.run, firsts), stages),
            _section(
                "Workers",
                _text_table(["Worker", "Set aside for", "Because"], status.set_aside_rows(summary)),
                "Tasks failed on these that succeeded elsewhere.",
            ),
            _output(database, summary.run),
            _runs(database, summary),
        ]
    # This takes long for a large run, so it reads by itself, in short transactions.
    results = stage_results(journal, summary.run, stages, colours)
    body = [*above, _section("Results", results, "Each result against each argument that varies."), *below]
    style = importlib.resources.files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{title} · farcall</title><style>{style}</style></head>\n<body><main>\n"
        + "\n".join(body)
        + "\n</main></body></html>\n"
    )


def _section(title: str, content: str, note: str = "") -> str:
    heading = f"<h2>{title}<small>{note}</small></h2>"
    return f'<section id="{title.lower()}">{heading}<div class="wide">{content}</div></section>' if content else ""


def _text_table(headings: list[str], rows: list[list[str]]) -> str:
    return table(headings, [[line(cell, 200) for cell in row] for row in rows], "")


def _header(summary: Summary, title: str) -> str:
    counts = summary.counts()
    mood = "good" if summary.state in ("finished", "running", "queued") and not counts["failed"] else "warn"
    started = datetime.datetime.fromtimestamp(summary.started).astimezone()
    facts = [
        f"Started {started:%Y-%m-%d %H:%M %Z}",
        f"{line(summary.backend)} back end",
        f"Python {line(summary.python)}",
        line(status.client(summary), 120),
        f"run {summary.run} of this journal",
    ]
    waiting = "".join(f"<p>{line(note, 1000)}</p>" for note in status.notes(summary))
    return (
        f'<header><h1>{title}<span class="state {mood}">{line(status.outcome(summary))}</span></h1>'
        f"<p>{' · '.join(facts)}</p>{waiting}</header>"
    )


def _tiles(summary: Summary, work: list[StageTimes], workers: int) -> str:
    counts = summary.counts()
    tiles = [
        (f"{counts['done']:,}", f"of {text.counted(counts['total'], 'task')} done"),
        *[(f"{counts[name]:,}", name) for name in ("reused", "pending", "cancelled") if counts[name]],
        *[(f"{counts[name]:,}", label) for name, label in _IN_FLIGHT.items() if counts.get(name)],
        (f'<span class="{"bad" if counts["failed"] else ""}">{counts["failed"]:,}</span>', "failed"),
        (f"{sum(w.retried for w in work):,}", "retried"),
        (text.duration(sum(w.seconds for w in work)), f"of work on {text.counted(workers, 'worker')}"),
        (text.size(sum(w.sent for w in work)), "sent"),
        (text.size(sum(w.returned for w in work)), "returned"),
    ]
    return f'<div class="tiles">{"".join(f"<div><b>{value}</b> {label}</div>" for value, label in tiles)}</div>'


def _left_out(shown: list[StageSummary], stages: list[StageSummary]) -> str:
    if len(shown) == len(stages):
        return ""
    return f"{len(shown)} of {len(stages):,} stages: the failed, the unfinished and the largest."


def _graph(stages: list[StageSummary], colours: dict[int, int]) -> str:
    shown = status.notable(stages, _MOST_IN_GRAPH)
    return _section("Stages", stage_graph(shown, colours) if shown else "No tasks.", _left_out(shown, stages))


def _durations(stages: list[StageSummary], work: dict[int, StageTimes], colours: dict[int, int]) -> str:
    shown = status.notable(stages, _MOST_IN_TABLE)
    used = [position for stage in shown for position in work[stage.id].bins] or [0]
    rows = []
    for stage in shown:
        w = work[stage.id]
        rows.append(
            [
                f'<i class="dot c{colours[stage.id]}"></i>{line(stage.name, 60)}',
                f"{stage.done:,}",
                f'<span class="bad">{stage.failed:,}</span>' if stage.failed else "0",
                f"{w.retried:,}",
                _histogram(w, min(used), max(used), colours[stage.id]),
                *[text.duration(w.quantile(share)) if w.bins else "" for share in (0.5, 0.95)],
                *status.usage(stage),
                text.duration(w.seconds),
                text.size(w.sent),
                text.size(w.returned),
            ]
        )
    headings = [
        "Stage",
        "Done",
        "Failed",
        "Retried",
        "Time per task",
        "Median",
        "95%",
        "Longest",
        "Peak memory",
        "Total",
        "Sent",
        "Returned",
    ]
    note = f"On one log scale. The tasks of a batch count with their mean. {_left_out(shown, stages)}"
    return _section("Durations", table(headings, rows, "figures"), note)


def _histogram(work: StageTimes, lowest: int, highest: int, colour: int) -> str:
    bars = [0] * min(_HISTOGRAM_BARS, highest - lowest + 1)
    for position, (count, _) in work.bins.items():
        bars[(position - lowest) * len(bars) // (highest - lowest + 1)] += count
    course = "".join(
        f"M{n} 20h.85v-{max(1.5, 20 * count / max(bars)):.1f}h-.85z" for n, count in enumerate(bars) if count
    )
    return (
        f'<svg class="histogram" viewBox="0 0 {max(len(bars), 12)} 20" preserveAspectRatio="none">'
        f'<path class="ink c{colour}" d="{course}"/></svg>'
    )


def _failures(summary: Summary) -> str:
    causes = [
        f"<details{' open' if position == 0 else ''}><summary>"
        f'<span class="count">{cause.count:,}</span><b>{line(cause.type, 80)}</b> {line(cause.message, 140)}'
        f"</summary><p>{line(status.example(cause), 600)}</p>"
        f"<pre>{block(status.detail(cause))}</pre></details>"
        for position, cause in enumerate(summary.failures)
    ]
    if summary.other_failures:
        causes.append(f"<p>{summary.other_failures:,} more failed for other causes.</p>")
    return _section("Failures", "".join(causes), "Grouped by type and by the line that raised.")


def _retries(setbacks: list[Setback], stages: list[StageSummary]) -> str:
    names = {stage.id: stage.name for stage in stages}
    rows = [
        [
            line(names.get(s.stage, ""), 60),
            line(_OUTCOMES.get(s.outcome, s.outcome)),
            line(s.worker, 60) if s.workers <= 1 else f"{s.workers:,} workers",
            f"{s.batches:,}",
            f"{s.retried:,}",
        ]
        for s in setbacks
    ]
    return _section("Retries", table(["Stage", "What happened", "Where", "Times", "Tasks run again"], rows, ""))


def _output(database: sqlite3.Connection, run: int) -> str:
    lines = "\n".join(
        (f'<span class="{"bad" if stream == "stderr" else "task"}">[{line(task, 60)}]</span> ' if task else "")
        + block(printed)
        for task, stream, printed in measures.output(database, run)
    )
    return _section("Output", lines and f"<pre>{lines}</pre>", "What tasks printed. A red name marks stderr.")


def _runs(database: sqlite3.Connection, summary: Summary) -> str:
    """Return where this run came from, and the runs before it, whose results it may have reused."""
    provenance = provenance_of(database, summary.run)
    facts = runs.facts(provenance) if provenance else []
    listed = "".join(f"<dt>{name}</dt><dd>{line(value, 10_000)}</dd>" for name, value in facts)
    heading, *rows = runs.run_rows(database, summary.state)
    history = _text_table(list(map(str.capitalize, heading)), rows[-_MOST_RUNS:]) if len(rows) > 1 else ""
    note = f"The last {_MOST_RUNS} of {len(rows):,} runs." if len(rows) > _MOST_RUNS else ""
    return _section("Provenance", (f"<dl>{listed}</dl>" if listed else "") + history, note)
