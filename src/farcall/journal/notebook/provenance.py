"""This module notes how a run was started and with which code, and reads that back."""

import collections
import contextlib
import dataclasses
import json
import os
import sqlite3
import subprocess
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import xxhash

from ...packing.inspection.ownership import is_installed
from ...shipping.collecting import Collector
from ...shipping.packages.surveying import versions_of
from ...shipping.sources import Source
from ...system.threads import Threads
from .. import schema
from ..database import Database
from ..dropping import ids_of
from .credentials import hide_in_command, hide_in_text, secrets_of_the_environment

_SECONDS_FOR_GIT = 10


@dataclasses.dataclass
class Provenance:
    """This says where a run's results came from. The journal holds its fields as a JSON object."""

    started: float
    command: list[str]
    folder: str
    # That of the git repository which holds the script, if any; and whether its files differed from that.
    commit: str = ""
    is_changed: bool = False
    # The client's versions, by distribution.
    packages: dict[str, str] = dataclasses.field(default_factory=dict)
    # By file or notebook's cell: the digest under which the table `texts` has its source.
    sources: dict[str, str] = dataclasses.field(default_factory=dict)
    # The digest of a JSON object with the names of classes' fields, for `sketches.py`.
    field_names: str = ""
    # Whether it ran at a prompt or in a notebook, where a later executor usually repeats an earlier one.
    is_interactive: bool = False
    # The tasks whose cell has been run again since, each as a stage and its numbers from one up to another.
    superseded: list[tuple[int, int, int]] = dataclasses.field(default_factory=list)

    def texts(self) -> list[str]:
        """Return the digests of all that it has in the table `texts`."""
        return [self.field_names, *self.sources.values()]


class ProvenanceWriter:
    """This gathers a run's provenance in a thread of its own, since git and packages' metadata can be slow to answer.

    It looks again whenever the script has imported more, or the tasks need more. `collector` knows what they need.
    """

    def __init__(self, database: Database, threads: Threads, collector: Callable[[], Collector]) -> None:
        self._database, self._threads, self._collector = database, threads, collector
        secrets = secrets_of_the_environment()
        command = [hide_in_text(word, secrets) for word in hide_in_command(sys.orig_argv)]
        self._provenance = Provenance(time.time(), command, database.root, is_interactive=hasattr(sys, "ps1"))
        with contextlib.suppress(OSError):
            self._provenance.folder = os.getcwd()
        self._seen: object = None
        self._noting = threading.Lock()
        self._modules: set[str] = set()
        self._digests: set[str] = set()
        # The statements for the next commit, each with its values.
        self._changes: collections.deque[tuple[Any, ...]] = collections.deque()
        script = getattr(sys.modules["__main__"], "__file__", None)
        self._script = Path(script).absolute() if script and not is_installed(script) else None
        with contextlib.suppress(OSError):
            if self._script and self._script.is_file():  # At once, before its author edits it for the next run.
                self._add_source(str(self._script), self._script.read_bytes())
        self._note()
        threads.run(self._ask_git)

    def save(self, *, is_last: bool) -> None:
        """Add what is known by now to the next commit. Call it in the writer's thread."""
        collector, cells = self._collector(), _cells_of_the_notebook()
        sources, named = collector.sources[:], collector.named_modules()
        if (seen := (len(sys.modules), collector.tree, len(sources), len(named), len(cells))) != self._seen:
            self._seen = seen
            self._threads.run(lambda: self._look(sources, named, cells))
        if is_last:
            self._threads.wait_until_idle()
        for _ in range(len(self._changes)):
            self._database.change(*self._changes.popleft())

    def supersede(self, tasks: Iterable[tuple[int, int, int]]) -> None:
        """Have tables leave out these tasks from the next commit on. Any thread may call this."""
        self._provenance.superseded += tasks
        self._note()

    def _ask_git(self) -> None:
        folder = self._script.parent if self._script else Path(self._database.root)
        if not any(os.path.exists(above / ".git") for above in (folder, *folder.parents)):
            return

        def git(*words: str) -> list[bytes]:
            command = ["git", "--no-optional-locks", "-C", str(folder), *words]
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS_FOR_GIT)
            return done.stdout.splitlines() if done.returncode == 0 else []

        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            if commit := git("rev-parse", "--verify", "HEAD"):
                is_new = self._script and not git("--literal-pathspecs", "ls-files", "--", self._script.name)
                self._provenance.is_changed = bool(is_new or git("status", "--porcelain", "--untracked-files=no"))
                self._provenance.commit = commit[0].decode()
                self._note()

    def _look(self, sources: list[Source], named: list[str], cells: list[str]) -> None:
        for source in sources:
            self._add_source(source.path, source.text)
        for number, cell in enumerate(cells):
            if cell:
                self._add_source(f"In[{number}]", cell.encode(errors="replace"))
        modules = {name.partition(".")[0] for name in (*sys.modules.copy(), *named)} - self._modules
        self._modules |= modules
        with contextlib.suppress(OSError):
            self._provenance.packages |= versions_of(modules)
        self._provenance.field_names = self._add_text(json.dumps(dict(_classes_with_fields())).encode())
        self._note()

    def _add_source(self, name: str, text: bytes) -> None:
        digest = self._add_text(text)
        while self._provenance.sources.setdefault(name, digest) != digest:
            name += " (reloaded)"

    def _add_text(self, text: bytes) -> str:
        if (digest := xxhash.xxh3_128_hexdigest(text)) not in self._digests:
            self._digests.add(digest)
            self._changes.append(("INSERT OR IGNORE INTO texts VALUES (?, ?)", digest, zlib.compress(text, 1)))
        return digest

    def _note(self) -> None:
        with self._noting:
            facts = json.dumps(vars(self._provenance))
            self._changes.append(("REPLACE INTO provenance VALUES (?, ?)", self._database.run, facts))


def _cells_of_the_notebook() -> list[str]:
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    history = getattr(get_shell and get_shell(), "history_manager", None)
    return list(history.input_hist_raw) if history else []


def _classes_with_fields() -> Iterable[tuple[str, list[str]]]:
    """Yield the named tuples and the dataclasses with slots, whose pickles hold values without their names."""
    classes: list[Any] = [*tuple.__subclasses__(), *object.__subclasses__()]
    for cls in classes:
        members = type.__dict__["__dict__"].__get__(cls)
        fields = members.get("_fields") if issubclass(cls, tuple) else None
        if "__dataclass_fields__" in members and "__getstate__" in members:
            fields = [field.name for field in dataclasses.fields(cls)]
        if isinstance(fields, tuple | list) and str(cls.__module__).partition(".")[0] not in sys.stdlib_module_names:
            yield f"{cls.__module__}.{cls.__qualname__}", list(map(str, fields))


def field_names(database: sqlite3.Connection, run: int) -> dict[str, list[str]]:
    """Return the names of the fields of the classes that a run had loaded."""
    found = provenance_of(database, run)
    return dict(json.loads(stored_text(database, found.field_names))) if found and found.field_names else {}


def provenance_of(database: sqlite3.Connection, run: int) -> Provenance | None:
    query = "SELECT facts FROM provenance WHERE run = ?"
    row = schema.format_of(database) > 2 and database.execute(query, (run,)).fetchone()
    return Provenance(**json.loads(row[0])) if row else None


def provenance_by_run(database: sqlite3.Connection) -> dict[int, Provenance]:
    """Return the provenance of all runs that have one, also of those that `prune` has dropped for all but that."""
    if schema.format_of(database) < 3:
        return {}
    rows = database.execute("SELECT run, facts FROM provenance ORDER BY run")
    return {run: Provenance(**json.loads(facts)) for run, facts in rows}


def stored_text(database: sqlite3.Connection, digest: str) -> bytes:
    (stored,) = database.execute("SELECT content FROM texts WHERE digest = ?", (digest,)).fetchone()
    try:
        return zlib.decompress(stored)
    except zlib.error as error:
        raise ValueError(error) from error


def drop_unused_provenance(database: sqlite3.Connection) -> None:
    """Drop the timings of results that are gone, and all about the dropped runs that computed none of those left."""
    kept = "SELECT id FROM runs"
    needed = ids_of(database.execute("SELECT coalesce(origin, id), count FROM calls WHERE cells NOTNULL"))
    timings = database.execute(f"SELECT result, count FROM timings WHERE run NOT IN ({kept})").fetchall()
    unused = [(first,) for first, count in timings if not needed.meets(first, first + count)]
    database.executemany("DELETE FROM timings WHERE result = ?", unused)
    database.execute(f"DELETE FROM provenance WHERE run NOT IN ({kept} UNION SELECT run FROM timings)")
    left = provenance_by_run(database).values()
    texts = {digest for each in left for digest in each.texts()}
    digests = database.execute("SELECT digest FROM texts").fetchall()
    database.executemany("DELETE FROM texts WHERE digest = ?", [row for row in digests if row[0] not in texts])
