"""`farcall status` and `farcall report`, which show a journal's latest run and change nothing."""

import shutil
import sys
import time
from pathlib import Path

from ..display import status as forms
from ..display import text
from ..display.report import render
from ..display.summary import Summary
from ..errors import FarcallError
from ..journal import schema
from ..remote.standing import summary_of, with_script
from ..system.terminals import can_redraw
from . import outliving

_SECONDS_BETWEEN_READINGS, _SECONDS_BETWEEN_LOG_ENTRIES = 1.0, 10.0
_LIVE = "running", "queued"
_OTHER_SCREEN, _USUAL_SCREEN, _CLEAR = "\x1b[?1049h", "\x1b[?1049l", "\x1b[H\x1b[J"


def status(journal: str, *, watch: bool, as_json: bool) -> int:
    with schema.as_damage(journal):
        return _status(journal, watch=watch, as_json=as_json)


def _status(journal: str, *, watch: bool, as_json: bool) -> int:
    summary = _read(journal)
    if watch and summary.state in _LIVE:
        on_screen = not as_json and can_redraw(sys.stdout)
        try:
            if on_screen:
                print(_OTHER_SCREEN, end="")
            summary = _watch(journal, as_json, on_screen)
        finally:
            if on_screen:
                print(_USUAL_SCREEN, end="", flush=True)
    print(forms.as_json(summary) if as_json else forms.as_text(summary))
    return int(watch and (summary.state != "finished" or summary.counts()["failed"] > 0))


def _read(journal: str) -> Summary:
    summary = summary_of(journal)
    outliving.add_to_summary(summary, journal)
    return summary


def _watch(journal: str, as_json: bool, on_screen: bool) -> Summary:
    """Show the status again and again, and return the first summary in which the run has ended."""
    due = 0.0
    while True:
        began = time.monotonic()
        summary = _read(journal)
        if summary.state not in _LIVE:
            return summary
        if as_json:
            print(forms.as_json(summary))
        elif on_screen:
            columns, height = shutil.get_terminal_size()
            lines = forms.as_text(summary).expandtabs().split("\n")[:height]
            print(_CLEAR + "\n".join(line[:columns] for line in lines), end="", flush=True)
        elif began >= due:
            due = began + _SECONDS_BETWEEN_LOG_ENTRIES
            print(forms.as_text(summary), end="\n\n")
        # A huge journal is read less often, so that watching takes little from the run.
        time.sleep(max(_SECONDS_BETWEEN_READINGS, 5 * (time.monotonic() - began)))


def report(journal: str, output: str | None) -> int:
    with schema.as_damage(journal):
        page = render(journal, lambda summary: with_script(journal, summary)).encode()
    return write_page(page, output or f"{journal}.html")


def write_page(page: bytes, output: str) -> int:
    """Write a report to a file, or with "-" to standard output. A slip of the hand must not replace a journal."""
    if output == "-":
        sys.stdout.buffer.write(page)
        sys.stdout.flush()
        return 0
    target = Path(output)
    try:
        refuse_to_replace_a_database(target)
        target.write_bytes(page)
    except OSError as error:
        raise FarcallError(f"cannot write {target}: {error.strerror}") from error
    print(f"Wrote {text.harmless(output)} ({text.size(len(page))})", file=sys.stderr)
    return 0


def refuse_to_replace_a_database(path: Path) -> None:
    if path.is_file():
        with open(path, "rb") as file:
            if file.read(16) == b"SQLite format 3\0":
                raise FarcallError(f"{path} is a journal or another database. Name another file after -o.")


def require_running(summary: Summary, otherwise: str) -> None:
    """Raise unless the run is live. The message starts with `otherwise`."""
    if summary.state != "running":
        reason = "its client is dead" if summary.state == "killed" else f"it is {summary.state}"
        raise FarcallError(f"{otherwise}: {reason}")
