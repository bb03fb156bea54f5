"""`farcall runs`, which lists a journal's runs, says where one came from, or prints a source as it was in that run."""

import sys

from ..display import runs as forms
from ..display import text
from ..display.summary import latest_run
from ..errors import JournalError
from ..journal import schema
from ..journal.notebook.provenance import Provenance, provenance_of, stored_text


def runs(journal: str, run: int | None, file: str | None) -> int:
    with schema.as_damage(journal), latest_run(journal) as (summary, database):
        heading, *rows = forms.run_rows(database, summary.state)
        provenance = None if run is None else provenance_of(database, run)
        if run is not None and not (rows := [row for row in rows if row[0] == str(run)]):
            raise JournalError(f"{journal} holds no run {run}")
        source = None if file is None else stored_text(database, _digest_of(file, provenance))
    if source is not None:
        if sys.stdout.isatty():
            source = text.harmless(source.decode(errors="replace").replace("\r\n", "\n")).encode()
        sys.stdout.buffer.write(source)
        return 0
    lines = text.table([row[:7] for row in (heading, *rows)], left=3)
    origins = text.table([row[7:] for row in (heading, *rows)], left=2)
    print("\n".join(f"{line:{len(lines[0])}}  {origin}" for line, origin in zip(lines, origins, strict=True)))
    if provenance:
        print(text.harmless("".join(f"\n{name}: {value}" for name, value in forms.facts(provenance))))
        print(text.harmless("\n  ".join(["Sources:", *provenance.sources])))
    return 0


def _digest_of(file: str, provenance: Provenance | None) -> str:
    """Find a source by its whole name, or by the last parts of its path."""
    sources = provenance.sources if provenance else {}
    ending = "/" + file.replace("\\", "/").removeprefix("./")
    found = [file] if file in sources else [name for name in sources if name.replace("\\", "/").endswith(ending)]
    if len(found) != 1:
        listed = ", ".join((found or list(sources))[:20]) or "none"
        raise JournalError(f"the run has {'several sources' if found else 'no source'} called {file}. It has: {listed}")
    return sources[found[0]]
