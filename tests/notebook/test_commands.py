"""`farcall export` and `runs`, the question of `prune`, and what `status`, `logs` and the report make of arguments."""

import csv
import datetime
import importlib.metadata
import json
import math
import os
import random
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from farcall import Executor, records
from farcall.cli import main
from farcall.display import table_files
from farcall.display.report import render
from farcall.display.report.axes import axis_for
from farcall.display.report.sampling import TableSample
from farcall.journal.notebook.blocks import RowBlock

from support import commands
from support.journals import edit
from support.processes import PEAK_BYTES, run_python, run_script, write_script
from support.terminals import Terminal

pytestmark = pytest.mark.slow

TEXTS = ["=1+1", "-x", 'a,"b"\nc', "é<script>"]
DAY = datetime.date(2026, 3, 2)


@pytest.fixture
def farcall(capsys):
    def call(*words):
        return main(list(map(str, words))), *capsys.readouterr()

    return call


@pytest.fixture(scope="module")
def journal(tmp_path_factory):
    def fit(lr, label, day=None, path=None):
        print("fitting")
        if lr < 0:
            raise ValueError("diverged")
        return {"loss": lr * 2} if lr < 3 else {"loss": math.inf, "late": True}

    path = tmp_path_factory.mktemp("study") / "run.farcall"
    with Executor("local", workers=1, journal=path, progress=False) as ex:
        for lr, label in zip([-1, 0.5, 2, 3], TEXTS, strict=True):
            ex.array(fit, [lr], [label], day=DAY, path=Path("=a"))
    return path


NAMES = ["task", "state", "lr", "label", "day", "path", "result.loss", "result.late"]
NAMES += ["error", "seconds", "worker", "run"]


def test_csv_keeps_text_from_being_a_formula(journal, farcall, tmp_path):
    assert "Wrote 4 rows" in farcall("export", journal, "fit", "-o", tmp_path / "t.CSV")[2]
    with open(tmp_path / "t.CSV", encoding="utf-8-sig", newline="") as file:
        heading, *rows = csv.reader(file)
    assert heading == NAMES
    assert [row[2:9] for row in rows] == [
        ["-1", "'=1+1", "2026-03-02", "'=a", "", "", "ValueError: diverged"],
        ["0.5", "'-x", "2026-03-02", "'=a", "1.0", "", ""],
        ["2", TEXTS[2], "2026-03-02", "'=a", "4", "", ""],
        ["3", TEXTS[3], "2026-03-02", "'=a", "inf", "True", ""],
    ]


def test_json_lines_are_strict_json(journal, farcall, tmp_path):
    farcall("export", journal, "fit", "-o", tmp_path / "t.jsonl", "--run", 1)
    rows = [json.loads(line, parse_constant=pytest.fail) for line in (tmp_path / "t.jsonl").read_text().splitlines()]
    assert [list(row) for row in rows] == [NAMES] * 4
    expected = zip(TEXTS, ["2026-03-02"] * 4, [None, 1, 4, None], strict=True)
    assert [(row["label"], row["day"], row["result.loss"]) for row in rows] == list(expected)


def test_parquet_keeps_types(journal, farcall, tmp_path):
    import pyarrow.parquet

    farcall("export", journal, "fit", "-o", tmp_path / "t.parquet")
    table = pyarrow.parquet.read_table(tmp_path / "t.parquet").to_pydict()
    assert list(table) == NAMES
    assert (table["lr"], table["label"], table["day"]) == ([-1, 0.5, 2, 3], TEXTS, [DAY] * 4)
    assert (table["result.loss"], table["result.late"]) == ([None, 1, 4, math.inf], [None, None, None, True])


def test_a_failed_export_leaves_what_was_there(journal, farcall, tmp_path, monkeypatch):
    def full(fields):
        raise OSError(28, "No space left on device")

    (tmp_path / "old.csv").write_text("old")
    shutil.copy(journal, tmp_path / "journal.csv")
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    monkeypatch.setattr(table_files, "_for_a_spreadsheet", full)
    for stage, name, cause in [
        ("fit", "old.csv", "No space left"),
        ("other", "old.csv", "no stage 'other'"),
        ("fit", "t.xlsx", "must end in"),
        ("fit", "t.parquet", "needs pyarrow"),
        ("fit", "absent/t.csv", "cannot write"),
        ("fit", "journal.csv", "is a journal"),
    ]:
        code, _, said = farcall("export", journal, stage, "-o", tmp_path / name)
        assert code == 2 and cause in said
    assert sorted(os.listdir(tmp_path)) == ["journal.csv", "old.csv"] and (tmp_path / "old.csv").read_text() == "old"


def test_a_large_export_takes_no_more_memory(tmp_path):
    def peak(count):
        with Executor("local", workers=1, journal=tmp_path / f"{count}.farcall", progress=False) as ex:
            ex.array(abs, range(count))
        words = ["export", f"{count}.farcall", "abs", "-o", "t.csv"]
        return int(
            run_python("-c", f"from farcall.cli import main; main({words}); print({PEAK_BYTES})", cwd=tmp_path).stdout
        )

    small = peak(100_000)
    assert peak(600_000) < small + (40 << 20)
    assert (tmp_path / "t.csv").read_text().splitlines()[-1].startswith('"abs[599999]","done",599999,599999,"",')


def test_status_and_logs_have_one_line_for_a_name_and_the_arguments_of_a_failure(journal, farcall):
    called = "fit[0] (lr=-1, label='=1+1', day=2026-03-02, path==a)"
    out = farcall("status", journal)[1]
    assert [" ".join(line.split()[:8]) for line in out.splitlines() if line.startswith(("fit", "all"))] == [
        "fit, all 4 stages 4 3 1 0"
    ]
    assert f"Task: {called} on" in out
    assert farcall("logs", journal, "fit[0]")[1:] == ("fitting\n", f"{called} failed with ValueError\n")
    assert farcall("logs", journal, "fit #2[0]")[2] == ""


def test_the_report_plots_results_against_arguments_that_vary(journal):
    page = render(journal)
    assert re.findall(r'class="plot" role="img" aria-label="(.*?)"', page) == [
        "result.loss by lr",
        "result.loss by label",
    ]
    dots, failed = re.search(r'class="dots" d="(.*?)"/><path class="failed" d="(.*?)"', page).groups()
    (left, low), (right, high) = [map(int, dot) for dot in re.findall(r"M(\d+) (\d+)", dots)]
    assert low > high and int(re.match(r"M(\d+)", failed)[1]) == pytest.approx(left - (right - left), abs=2)
    assert "<td>lowest</td><td>fit #2[0]</td><td>1</td><td>0.5</td>" in page
    assert "<td>highest</td><td>fit #3[0]</td><td>4</td><td>2</td>" in page
    assert "1 NaN or out of range" in page and failed.count("M") == 2
    assert page.count('class="node"') == 1 and "<script" not in page


def test_a_sample_is_bounded_and_even_and_has_the_true_extremes():
    values = random.Random(1).sample(range(100_000), 100_000)
    blocks = [
        RowBlock(1000, {"task": range(at, at + 1000), "state": ["done"] * 1000, "result": values[at : at + 1000]})
        for at in range(0, 100_000, 1000)
    ]
    sample = TableSample(blocks, math.inf)
    assert [row["result"] for row in sample.extremes["result"].lowest] == [0, 1, 2, 3, 4]
    assert [row["result"] for row in sample.extremes["result"].highest] == [99_999 - n for n in range(5)]
    assert len(sample.points()) <= 1510 and 650 < sum(row["task"] < 50_000 for row in sample.points()) < 850
    assert not TableSample(blocks, time.monotonic() - 1).is_complete


@pytest.mark.parametrize(
    ("fields", "labels"),
    [
        ([1e-4, 1e-3, 1e-2], ["0.0001", "0.001", "0.01"]),
        (list(range(1, 1000)), ["0", "200", "400", "600", "800", "1000"]),
        ([1, 2, None], ["None", "1", "2"]),
        ([0, 10**6], ["0", "2e5", "4e5", "6e5", "8e5", "1e6"]),
        (["balanced", None], ["None", "balanced"]),
        ([5.5, math.nan], ["5.5"]),
        (["b", "a", True], ["True", "a", "b"]),
    ],
)
def test_an_axis_suits_its_values(fields, labels):
    ticks = axis_for(fields).ticks
    assert [label for _, label in ticks] == labels and all(0 <= place <= 1 for place, _ in ticks)
    assert None not in fields or axis_for(fields).place(None) == ticks[0][0]


SCRIPT = """
    import sys, farcall, model
    with farcall.Executor(workers=1, journal="run.farcall") as ex:
        ex.array(model.fit, list(map(int, sys.argv[1])))
"""
MODEL = "def fit(n):\n    import tqdm\n    return n\n"


def test_each_run_says_where_it_came_from(tmp_path, farcall):
    def git(*words):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", *words]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout.strip()

    journal = tmp_path / "run.farcall"
    write_script(tmp_path, MODEL, "model.py")
    write_script(tmp_path, SCRIPT)
    for words in ["init"], ["add", "."], ["commit", "-m", "Start"]:
        git(*words)
    commit = git("rev-parse", "HEAD")
    run_script(tmp_path, SCRIPT, "12", "--api-key", "hunter2", "db.password=hunter2")
    write_script(tmp_path, MODEL + "# edited\n", "model.py")
    run_script(tmp_path, SCRIPT, "23")

    _, first, second = (line.split() for line in farcall("runs", journal)[1].splitlines())
    assert first[3:9] == ["finished", "2", "2", "0", "0", commit[:10]]
    assert first[-4:] == ["12", "--api-key", "'<hidden>'", "'db.password=<hidden>'"]
    assert second[3:9] == ["finished", "2", "2", "1", "0", f"{commit[:10]}+changes"]
    details, page = farcall("runs", journal, 2)[1], render(journal)
    for fact in commit, f"tqdm {importlib.metadata.version('tqdm')}", "script.py 23":
        assert fact in details and fact in page
    assert "pytest" not in details.partition("Packages:")[2].partition("\n")[0]
    assert "# edited" not in page and b"hunter2" not in journal.read_bytes()
    assert [farcall("runs", journal, run, "model.py")[1] for run in (1, 2)] == [MODEL, MODEL + "# edited\n"]
    assert farcall("runs", journal, 1, "script.py")[1] == (tmp_path / "script.py").read_text()
    assert farcall("runs", journal, 3)[0] == farcall("runs", journal, 1, "del.py")[0] == 2

    before = list(records(journal, "fit"))
    assert "This drops 1 result, and the tables and output of 1 earlier run." in farcall("prune", journal)[1]
    assert list(records(journal, "fit")) == before and [row["run"] for row in before] == [1, 2]
    assert farcall("runs", journal, 1, "model.py")[1] == MODEL and "pruned" in farcall("runs", journal)[1]
    run_script(tmp_path, SCRIPT, "3")
    farcall("prune", journal)
    assert [line.split()[0] for line in farcall("runs", journal)[1].splitlines()] == ["run", "2", "3"]


def test_prune_asks_on_a_terminal(tmp_path):
    write_script(tmp_path, MODEL, "model.py")
    for numbers in "12", "2":
        run_script(tmp_path, SCRIPT, numbers)
    for answer, status, runs in ("\n", 1, ["finished", "finished"]), ("y\n", 0, ["pruned", "finished"]):
        with Terminal("-m", "farcall", "prune", tmp_path / "run.farcall") as terminal:
            assert "This drops 1 result" in terminal.read_until("[y/N]")[0]
            terminal.type(answer)
            assert terminal.process.wait(30) == status
        listed = commands.farcall("runs", tmp_path / "run.farcall").stdout
        assert [line.split()[3] for line in listed.splitlines()[1:]] == runs


@pytest.mark.parametrize(("handler", "state"), [("raise", "failed"), ("pass", "finished")])
def test_a_run_has_failed_if_its_script_dies_of_an_exception(tmp_path, farcall, handler, state):
    source = f"""
    import os, sys, farcall
    try:
        with farcall.Executor(workers=1, journal="run.farcall") as ex:
            ex.submit(abs, -1).result()
            misspelt
    except NameError:
        os.system(f"{{sys.executable}} -m farcall status run.farcall")
        {handler}
    """
    done = subprocess.run([sys.executable, write_script(tmp_path, source)], cwd=tmp_path, capture_output=True)
    assert b": failed after" in done.stdout
    assert json.loads(farcall("status", "--json", tmp_path / "run.farcall")[1])["state"] == state
    assert f" {state} " in farcall("runs", tmp_path / "run.farcall")[1]


def test_a_killed_run_counts_the_results_that_it_had_stored(journal, farcall, tmp_path):
    killed = shutil.copy(journal, tmp_path)
    edit(killed, "UPDATE stages SET done = 0")
    edit(killed, "UPDATE runs SET state = 'running'")
    assert json.loads(farcall("status", "--json", killed)[1]).items() >= {"done": 3, "pending": 0}.items()
    assert farcall("runs", killed)[1].splitlines()[1].split()[3:6] == ["killed", "4", "3"]
