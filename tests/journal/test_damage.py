"""Whatever is damaged in a journal, a run gives right answers or a `JournalError`, and so does each command."""

import contextlib
import logging
import random
import shutil
import sqlite3

import pytest

import farcall
from farcall import cli

RIGHT = [[9, 1, 4], [-9, -1, -4], 2 << 20, 14]
COMMANDS = [["status"], ["status", "--json"], ["report", "-o", "-"], ["logs"], ["keep"], ["forget", "pow"], ["prune"]]
VALUES = [None, -1, 0, 7, 1 << 40, (1 << 63) - 1, 2.5, "", "text", "{}", "[1]", '{"../x": 1}', b"", b"\x80\x05junk"]


def study(journal, numbers=(3, 1, 2)):
    def fails(number):
        raise ValueError(number)

    with farcall.Executor("local", workers=1, journal=journal, progress=False) as ex:
        squares = ex.array(pow, numbers, exp=2)
        negated, large = ex.array(int.__neg__, squares), ex.submit(len, ex.submit(bytes, 2 << 20))
        ex.submit(print, "hello")
        ex.submit(abs, ex.submit(fails, bytes(100_000)))
        return [list(squares.results()), list(negated.results()), large.result(), ex.submit(sum, squares).result()]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    journal = tmp_path_factory.mktemp("original") / "run.farcall"
    study(journal, (1, 2, 3, 4))
    assert cli.main(["keep", str(journal)]) == 0
    assert study(journal) == RIGHT
    assert cli.main(["keep", str(journal), "pow"]) == 0
    with contextlib.closing(sqlite3.connect(journal)) as database, database:
        database.execute(
            "INSERT INTO checkpoints (family, tags, series, position, name, run, python, file, checksum)"
            " SELECT family, x'00', 0, 0, name, 1, python, 'gone', '' FROM calls WHERE name = 'fails' LIMIT 1"
        )
    return journal


def damages(original, values_per_column):
    """Statements that each change one cell or delete one row, as a flipped bit may. They cover every column in use."""
    draw = random.Random(0)
    with contextlib.closing(sqlite3.connect(original)) as database:
        for (table,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            cursor = database.execute(f"SELECT * FROM {table}")
            if rows := cursor.fetchall():
                columns = [column[0] for column in cursor.description]
                where = " AND ".join(f"[{column}] IS ?" for column in columns)
                yield f"DELETE FROM {table} WHERE {where}", draw.choice(rows)
                for column in columns:
                    for value in draw.sample(VALUES, values_per_column):
                        yield f"UPDATE {table} SET [{column}] = ? WHERE {where}", (value, *draw.choice(rows))


@contextlib.contextmanager
def damaged_copy(original, folder, statement, values):
    shutil.rmtree(folder, ignore_errors=True)
    journal = shutil.copytree(original.parent, folder) / original.name
    with (
        contextlib.closing(sqlite3.connect(journal)) as database,
        contextlib.suppress(sqlite3.IntegrityError),
        database,
    ):
        database.execute(statement, values)
    try:
        yield journal
    except Exception as error:
        error.add_note(f"after {statement.partition(' WHERE')[0]}, with {values[0]!r}")
        raise


def read_all(journal):
    return [dict(results) for results in farcall.read_journal(journal).values()]


@pytest.mark.slow
def test_commands_work_or_say_that_the_journal_is_damaged(original, tmp_path):
    for damage in damages(original, 1):
        with damaged_copy(original, tmp_path / "copy", *damage) as journal:
            with contextlib.suppress(farcall.JournalError):
                read_all(journal)
            with contextlib.suppress(farcall.JournalError), pytest.raises(ValueError, match="x00"):
                farcall.replay(journal, "fails#0")
            assert {cli.main([name, str(journal), *words]) for name, *words in COMMANDS} <= {0, 2}


@pytest.mark.slow
def test_a_run_is_right_or_says_that_the_journal_is_damaged(original, tmp_path, caplog):
    finished = 0
    for damage in random.Random(0).sample(list(damages(original, 1)), 30):
        with damaged_copy(original, tmp_path / "copy", *damage) as journal, contextlib.suppress(farcall.JournalError):
            caplog.clear()
            assert study(journal) == RIGHT
            assert not [record for record in caplog.records if record.levelno > logging.WARNING]
            finished += 1
    assert finished > 20
