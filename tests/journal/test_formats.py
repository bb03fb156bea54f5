"""A journal that an earlier version wrote must open whole, and resume, for good."""

import contextlib
import fractions
import shutil
import sqlite3
import sys
from pathlib import Path

import pytest

import farcall
from farcall.journal import schema

from support.processes import run_python

FORMATS = Path(__file__).with_name("formats")
# Each format's journal is made when it is released.
KEPT = [1, 2, 3] if (FORMATS / "format-3.zip").exists() else [1, 2]
VALUES = {
    "int": {0: 3, 1: 1, 3: 1},
    "pow": {0: 0, 1: 1, 2: 4, 3: 9, 4: 16, 5: 25},
    "add": {0: 1, 1: 13},
    "max": {0: 1, 1: 4},
    "neg": {0: -3, 1: -1, 3: -1},
    "sum": {0: 55},
    "Fraction": {0: fractions.Fraction(11, 2)},
    "sorted": {0: ["b", "a"]},
    "dumps": {0: '{"k": [4, 1.5, null]}'},
    "bytes": {0: bytes(3 << 20)},
    "len": {0: 3 << 20},
    "shifted": {0: 101, 1: 102},
    "print": {0: None},
}


def unpacked(version, folder):
    shutil.unpack_archive(FORMATS / f"format-{version}.zip", folder)
    return folder / "run.farcall"


def values(journal):
    return {name: dict(results) for name, results in farcall.read_journal(journal).items()}


def query(journal, text):
    with contextlib.closing(sqlite3.connect(journal)) as database:
        return database.execute(text).fetchall()


@pytest.mark.parametrize("version", KEPT)
def test_a_kept_journal_opens_whole_and_resumes(tmp_path, version):
    journal = unpacked(version, tmp_path)
    assert values(journal) == VALUES
    run_python(FORMATS / "job.py", journal)
    assert values(journal) == VALUES
    # The key of a script's function holds its bytecode.
    same_python = query(journal, "SELECT python FROM runs")[0] == ("{}.{}".format(*sys.version_info),)
    computed = query(journal, "SELECT name FROM stages WHERE run = 3 AND done > reused")
    assert computed == ([] if same_python else [("shifted",)])


@pytest.mark.parametrize("version", KEPT)
def test_an_upgraded_journal_has_the_tables_of_a_new_one(tmp_path, version):
    journals = tmp_path / "new.farcall", unpacked(version, tmp_path)
    for journal in journals:
        farcall.Executor("local", workers=1, journal=journal).shutdown()
        assert query(journal, "PRAGMA user_version") == [(schema.FORMAT,)]
    new, upgraded = (query(journal, "SELECT sql FROM sqlite_master ORDER BY name") for journal in journals)
    assert new == upgraded


def kept_for_this_python(pattern):
    for library in "cffi", "numba":
        pytest.importorskip(library)
    path = FORMATS / pattern.format("python{}.{}".format(*sys.version_info))
    if not path.exists():
        pytest.skip("nothing is kept for this version of Python")
    return path


def test_calls_with_locks_classes_and_native_handles_resume_with_none_run_again(tmp_path):
    shutil.unpack_archive(kept_for_this_python("handles-{}.zip"), tmp_path)
    done = run_python(FORMATS / "handles.py", tmp_path / "run.farcall")
    assert done.stdout == "[1.0, 0.0, 0.0, 1.0, 6, 7, 4, 3, 5, 2, 18] [[-0.654, 2.0, 2.0, 5.0], [5, 6, 7]]\n"
    assert query(tmp_path / "run.farcall", "SELECT sum(total), sum(reused) FROM stages WHERE run = 2") == [(22, 22)]


def test_a_stored_payload_finds_the_public_names_where_they_were():
    source = "import pickle, sys; print(*pickle.load(open(sys.argv[1], 'rb'))())"
    newer = "Demand " * (sys.version_info >= (3, 14))
    assert run_python("-c", source, kept_for_this_python("names-{}.pickle")).stdout == (
        f"Array Backend Batch BatchLost {newer}Disconnected Executor Host PackError Reply Settings Worker "
        "check dumps index install loads locate read_journal wait\n"
    )
