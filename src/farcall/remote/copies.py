"""Copies a journal from a host to the client, with its large values and its log. The copy is consistent even if it is
live.
"""

import contextlib
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import FarcallError
from ..journal import schema
from ..shipping.packages.cache import cache_folder
from ..system.private import make_private_folder, private_opener
from . import launches
from .channel import SshChannel

_JOURNAL, _LOG, _VALUE = "journal", "log", "value "


def send_copy(journal: str, channel: SshChannel, *, latest: list[float] | None, values: Mapping[str, int]) -> None:
    """On the host, send what the client lacks of a journal.

    The client has a journal whose `latest` run has that id and start, and `values` of those sizes.
    """

    def send(name: str, path: "str | Path") -> bool:
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            channel.say(file=name)
            channel.send_file(file)
            return True
        return False

    if os.path.exists(journal) or not launches.latest_launch(journal):
        with tempfile.TemporaryDirectory(dir=cache_folder(), prefix="fetch-") as folder:
            copy = Path(folder, _JOURNAL)
            with contextlib.closing(sqlite3.connect(copy)) as database:
                with schema.reading(journal) as source:
                    if (
                        latest
                        and not source.execute("SELECT 1 FROM runs WHERE id = ? AND started = ?", latest).fetchone()
                    ):
                        raise FarcallError(_in_the_way(os.path.basename(journal)))
                    source.backup(database)
                # Listed afterwards, since a value is written before the record that names it.
                sizes = _value_sizes(journal)
                sent = {
                    n for n, size in sizes.items() if values.get(n) == size or send(_VALUE + n, _values(journal) / n)
                }
                with schema.as_journal_error(copy, "copy"):
                    _settle(database, sent)
            send(_JOURNAL, copy)
    send(_LOG, launches.log_of(journal))


def _settle(database: sqlite3.Connection, files: set[str]) -> None:
    """Make it one file, which names no checkpoint that was replaced meanwhile."""
    database.execute("PRAGMA journal_mode = DELETE")
    if schema.format_of(database) > 1:
        gone = [row for row in database.execute("SELECT file FROM checkpoints") if row[0] not in files]
        with database:
            database.executemany("DELETE FROM checkpoints WHERE file = ?", gone)


class Arrival:
    """Receives a journal's files on the client. An earlier copy stays as it is until all of the new one is here."""

    def __init__(self, journal: str) -> None:
        self._journal, self._latest = journal, launches.latest_run(journal)
        if launches.latest_launch(journal) or (os.path.lexists(journal) and not self._latest):
            raise FarcallError(_in_the_way(journal))
        self._draft = tempfile.mkdtemp(prefix=".fetch-", dir=os.curdir)
        self._arrived: dict[str, str] = {}

    def held(self) -> dict[str, Any]:
        """Return what the client has already, as the keywords of `send_copy`."""
        return {
            "latest": self._latest and self._latest[:2],
            "values": _value_sizes(self._journal) if self._latest else {},
        }

    def receive(self, name: str, channel: SshChannel) -> None:
        if name == _JOURNAL:
            target = self._journal
        elif name == _LOG:
            target = launches.log_of(self._journal)
        else:
            target = str(_values(self._journal) / os.path.basename(name.removeprefix(_VALUE)))
        self._arrived[target] = os.path.join(self._draft, str(len(self._arrived)))
        with open(self._arrived[target], "wb", opener=private_opener) as file:
            channel.receive_file(file)

    def finish(self) -> list[str]:
        """Move the files into place, and return the names of the journal and the log, as far as they came."""
        if self._arrived.keys() - {self._journal, launches.log_of(self._journal)}:
            make_private_folder(_values(self._journal))
        for target, draft in self._arrived.items():
            if target == self._journal:
                for suffix in "-wal", "-shm", "-journal":
                    Path(target + suffix).unlink(missing_ok=True)
            os.replace(draft, target)
        return [name for name in (self._journal, launches.log_of(self._journal)) if name in self._arrived]

    def close(self) -> None:
        shutil.rmtree(self._draft, ignore_errors=True)


def _in_the_way(name: str) -> str:
    return f"{name} in your working folder is not an earlier copy of this journal. Move it, or fetch in another folder."


def _values(journal: str) -> Path:
    return schema.values_folder(Path(journal).resolve())


def _value_sizes(journal: str) -> dict[str, int]:
    sizes = {}
    for path in _values(journal).glob("*"):
        with contextlib.suppress(FileNotFoundError):
            if path.is_file() and path.name not in ("lock", "stop"):
                sizes[path.name] = path.stat().st_size
    return sizes
