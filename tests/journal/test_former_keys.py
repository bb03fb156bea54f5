"""What earlier releases recorded is found by the keys that it had then. Only Python 3.11 has stored journals."""

import ast
import contextlib
import shutil
import sqlite3
from pathlib import Path

import pytest

import farcall

from support import commands
from support.processes import run_python

pytestmark = pytest.mark.slow

FORMATS = Path(__file__).with_name("formats")


@pytest.fixture
def recorded(tmp_path):
    shutil.unpack_archive(FORMATS / "former-python3.11.zip", tmp_path)
    return without_method(ast.literal_eval((tmp_path / "printed.txt").read_text()))


def without_method(results):
    """A `per_worker` object's method, as an argument, was then that of a copy. Those calls run again once."""
    return {name: values for name, values in results.items() if name != "method"}


def run(folder, twins=4):
    done = run_python(FORMATS / "former.py", twins, cwd=folder)
    warnings = [line for line in done.stderr.splitlines(keepends=True) if not line.startswith("noise has changed")]
    return without_method(ast.literal_eval(done.stdout)), "".join(warnings)


def test_every_call_is_found_again(tmp_path, recorded):
    assert run(tmp_path) == (recorded, "")


def test_the_data_that_a_former_key_covers_keeps_its_results_true(tmp_path, recorded):
    (tmp_path / "factor.txt").write_text("8")
    edited, warnings = run(tmp_path, twins=6)
    assert [value for value, _ in edited["data"]] == [8, 0, 8]
    assert "scale has changed" in warnings and warnings.count("\n") == 1
    assert edited["twins"][:7] == recorded["twins"] and len(set(edited["twins"])) == 9
    assert edited | {"data": 0, "twins": 0} == recorded | {"data": 0, "twins": 0}
    # Results of both formats, side by side in one array.
    assert run(tmp_path, twins=6) == (edited, "")


@pytest.fixture
def study(tmp_path):
    """What the second release printed. The study and its journal are in `tmp_path`."""
    shutil.unpack_archive(FORMATS / "second-python3.11.zip", tmp_path)
    shutil.copy(FORMATS / "second.py", tmp_path)
    return ast.literal_eval((tmp_path / "printed.txt").read_text())


def run_study(folder):
    done = run_python("second.py", cwd=folder)
    return ast.literal_eval(done.stdout), done.stderr


def test_a_study_of_format_2_reruns_nothing_and_goes_on_from_its_checkpoints(tmp_path, study):
    finished = study | {"checkpoints": ["saved by 0", "saved by 1", "saved by 2"]}
    assert run_study(tmp_path) == (finished, "")
    assert run_study(tmp_path) == (finished, "")
    assert not query(tmp_path, "SELECT * FROM checkpoints")
    assert query(tmp_path, "SELECT sum(total - reused) FROM stages WHERE run > 4") == [(0,)]


def test_edits_still_count_for_results_of_format_2(tmp_path, study):
    (tmp_path / "inputs" / "b.txt").write_text("30")
    (tmp_path / "lab" / "post.py").write_text("def reduce(row):\n    return row[0] + 100, ''\n")
    edited, warnings = run_study(tmp_path)
    assert [value for value, _ in edited["inputs"]] == [7, 210]
    assert [value for value, _ in edited["dependents"][:4]] == [100, 102, 104, 106]
    assert "the function reduce in lab/post.py differs" in warnings
    assert edited["twins"] == study["twins"]


def test_the_results_and_failed_calls_of_format_2_are_read_as_they_are(tmp_path, study):
    before = (tmp_path / "run.farcall").read_bytes()
    assert list(farcall.read_journal(tmp_path / "run.farcall")["reduce"].values()) == study["dependents"][:4]
    done = run_python("-c", "import farcall; farcall.replay('run.farcall', 'goes_on#0')", cwd=tmp_path, check=False)
    assert "RuntimeError: 0 was cut short" in done.stderr
    assert (tmp_path / "run.farcall").read_bytes() == before


def test_payloads_of_the_second_release_still_work(tmp_path, study):
    source = "import glob, pickle; print([pickle.load(open(name, 'rb'))() for name in sorted(glob.glob('*.pickle'))])"
    assert ast.literal_eval(run_python("-c", source, cwd=tmp_path).stdout) == [
        [1, 1],
        "0." + "3" * 30,
        3005,
        (42, 0, 2),
    ]


def query(folder, text):
    with contextlib.closing(sqlite3.connect(folder / "run.farcall")) as database:
        return database.execute(text).fetchall()


def test_results_of_format_2_can_be_kept_across_an_edit_once_they_are_recorded_anew(tmp_path, study):
    assert "earlier version" in commands.farcall("keep", tmp_path / "run.farcall").stdout
    finished = study | {"checkpoints": ["saved by 0", "saved by 1", "saved by 2"]}
    assert run_study(tmp_path) == (finished, "")
    simulation = tmp_path / "lab" / "sim.py"
    simulation.write_text(simulation.read_text() + "\nVERBOSE = False\n")
    commands.farcall("keep", tmp_path / "run.farcall")
    assert run_study(tmp_path) == (finished, "")
    assert run_study(tmp_path) == (finished, "")


@pytest.mark.parametrize("is_kept", [False, True])
def test_results_of_format_2_hold_under_the_first_seed_that_they_meet_and_no_other(tmp_path, study, is_kept):
    def twins(seed):
        source = f"import random, runpy; random.seed({seed}); runpy.run_path('second.py', run_name='__main__')"
        return ast.literal_eval(run_python("-c", source, cwd=tmp_path).stdout)["twins"]

    if is_kept:
        commands.farcall("keep", tmp_path / "run.farcall")
    assert twins(1) == study["twins"]
    assert twins(1) == study["twins"]
    assert set(twins(2)).isdisjoint(study["twins"])
