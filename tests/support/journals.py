"""Journals with chosen contents, written without running anything."""

import contextlib
import sqlite3

from farcall.journal.database import Database


def write_journal(path, tallies, *, state="finished", **tables):
    """Each keyword is a table, with rows that lack the `run` column."""
    journal = Database(path, "local")
    journal.set_tallies(tallies)
    for table, rows in tables.items():
        for row in rows:
            journal.add(table, *row)
    journal.commit(state)
    journal.close()
    return path


def edit(path, script):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript(script)


def trace(line, last):
    return f'Traceback (most recent call last):\n  File "job.py", line {line}, in fit\n    work()\n{last}\n'
