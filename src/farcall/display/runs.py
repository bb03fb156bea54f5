"""Says where a journal's runs came from, for `farcall runs` and the report."""

import datetime
import os
import shlex
import sqlite3

from ..journal.notebook.provenance import Provenance, provenance_by_run
from . import text
from .summary import DONE_IN_THE_END, state_column

_SHORT_COMMIT = 10


def run_rows(database: sqlite3.Connection, latest_state: str) -> list[list[str]]:
    """Return a heading, and a row for each run. Only the latest can be live, and its lock tells its state."""
    provenance = provenance_by_run(database)
    recorded = database.execute(
        f"SELECT runs.id, started, {state_column(database)}, script,"
        f" total(total), total({DONE_IN_THE_END}), total(reused), total(failed)"
        " FROM runs LEFT JOIN stages ON run = runs.id GROUP BY runs.id ORDER BY runs.id"
    ).fetchall()
    rows = {
        run: [str(run), _local_time(found.started), "pruned", "", "", "", "", *_origin(found, "")]
        for run, found in provenance.items()
    }
    for run, started, state, script, *counts in recorded:
        if run == recorded[-1][0]:
            state = latest_state
        elif state == "running":
            state = "killed"
        figures = [f"{count:,.0f}" for count in counts]
        origin = _origin(provenance.get(run), script)
        rows[run] = [str(run), _local_time(started), text.one_line(state, 20), *figures, *origin]
    heading = ["run", "started", "state", "total", "done", "reused", "failed", "commit", "command"]
    return [heading, *(rows[run] for run in sorted(rows))]


def _origin(provenance: Provenance | None, script: str) -> list[str]:
    """Return a short commit and command. A run of an earlier format has only its script's name."""
    if not provenance:
        return ["", text.one_line(script, 200)]
    commit = provenance.commit[:_SHORT_COMMIT] + ("+changes" if provenance.is_changed else "")
    words = [*map(os.path.basename, provenance.command[:1]), *provenance.command[1:]]
    match words:
        # The keeper of a launched script has added these.
        case [_, "-u", "-m", "farcall", "run", journal, *rest] if journal.startswith("--journal=") and "--" in rest:
            rest.remove("--")
            words = ["farcall", "run", *rest]
    return [text.one_line(commit, 20), text.one_line(shlex.join(words), 200)]


def _local_time(seconds: float) -> str:
    return f"{datetime.datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M}"


def facts(provenance: Provenance) -> list[tuple[str, str]]:
    """Return what is known of a run, apart from its sources, as headings with their text."""
    changes = "with changes that were not committed" if provenance.is_changed else "unchanged"
    return [
        ("Command", shlex.join(provenance.command)),
        ("Folder", provenance.folder),
        ("Git commit", f"{provenance.commit}, {changes}" if provenance.commit else "none"),
        ("Packages", ", ".join(f"{name} {version}" for name, version in sorted(provenance.packages.items())) or "none"),
    ]
