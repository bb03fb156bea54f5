"""job.py JOURNAL: the run that the kept journals hold. `job.py --make` wrote format-N.zip, which must never change."""

import contextlib
import fractions
import json
import operator
import os
import shutil
import sqlite3
import sys
import tempfile
from pathlib import Path

import farcall
from farcall.journal.schema import FORMAT

OFFSET = 100


def shifted(x):
    return x + OFFSET


def run(journal, texts=("3", "1", "x", "1")):
    with farcall.Executor("local", workers=1, journal=journal, progress=False) as ex:
        numbers, i = ex.array(int, texts), farcall.index(2)
        squares = ex.array(pow, range(6), exp=2)
        ex.array(operator.add, squares[2 * i], squares[2 * i + 1])
        ex.array(max, squares[: i + 2])
        ex.array(operator.neg, numbers)
        ex.submit(fractions.Fraction, ex.submit(sum, squares), 10)
        ex.submit(sorted, {"b", "a"}, reverse=True)
        ex.options(after=squares).submit(json.dumps, {"k": [squares[2], 1.5, None]})
        ex.submit(len, ex.submit(bytes, 3 << 20))
        ex.array(shifted, [1, 2])
        ex.array(print, ["hello"])


def make():
    with tempfile.TemporaryDirectory() as folder:
        journal = os.path.join(folder, "run.farcall")
        run(journal, ("1", "1", "3"))
        run(journal)
        with contextlib.closing(sqlite3.connect(journal)) as database:
            database.executescript(
                "UPDATE runs SET host = 'host', script = 'job.py'; UPDATE batches SET worker = 'host';"
                "UPDATE failures SET worker = 'host'; VACUUM"
            )
        shutil.make_archive(Path(__file__).with_name(f"format-{FORMAT}"), "zip", folder)


if __name__ == "__main__":
    make() if sys.argv[1] == "--make" else run(sys.argv[1])
