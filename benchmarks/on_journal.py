"""What a journal costs: recording, watching what tasks use, and finding that nothing has changed."""

import csv
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import forms
import tasks
from timing import Contender

import farcall


def run(table):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _recording(table, folder)
        _importing(table, folder)
        _resuming(table, folder)
        _exporting(table, folder)


def _executor(journal=None):
    return farcall.Executor("local", workers=2, journal=journal, progress=False)


def _inputs(folder, count):
    folder.mkdir()
    paths = [folder / f"{number}.txt" for number in range(count)]
    for path in paths:
        path.write_text("1")
    return list(map(str, paths))


def _recording(table, folder):
    """A run never reuses its own results, so each round computes and records everything."""
    paths = _inputs(folder / "few", 100)
    workloads = {
        "10^6 trivial tasks": (10**6, tasks.trivial),
        "tasks that call `copy.deepcopy`": (1000, tasks.copy_deeply),
    }
    with _executor(folder / "recording.farcall") as recording, _executor() as plain:
        for name, (count, task) in workloads.items():
            if table.wants(workload := f"Journal on, {name}"):
                ours, theirs = (forms.array(ex, table.size(count), task) for ex in (recording, plain))
                table.compare(workload, ours, {"journal off": theirs})
        if table.wants(workload := "Journal on, 10^5 trivial tasks that each get a dict"):
            ours, theirs = (forms.array_of_configs(ex, table.size(10**5)) for ex in (recording, plain))
            table.compare(workload, ours, {"journal off": theirs})
        if table.wants(workload := "Journal on, a loop of `submit`"):
            ours, theirs = (forms.submit_loop(ex.submit, table.size(20_000)) for ex in (recording, plain))
            table.compare(workload, ours, {"journal off": theirs})
        for name, opened in ("one small file 100 times", paths[:1] * 100), ("100 small files", paths):
            if table.wants(workload := f"Journal on, each `open` of tasks that read {name}"):
                contenders = [
                    forms.array(ex, table.size(300), tasks.read_all, paths=opened) for ex in (recording, plain)
                ]
                # Two workers run at once, so a task takes twice its share of the whole time.
                ours, theirs = (2 * seconds / len(opened) for seconds in table.measure(contenders))
                table.show(workload, "journal off", ours, theirs, rates=False)


def _importing(table, folder):
    def seconds(journal):
        with _executor(journal) as ex:
            return ex.options(reuse=False).submit(tasks.time_imports).result()

    if table.wants(workload := "Journal on, a task that imports NumPy, SciPy and pandas"):
        rounds = [(seconds(folder / "importing.farcall"), seconds(None)) for _ in range(2 * table.runs + 1)]
        ours, theirs = map(statistics.median, zip(*rounds[1:], strict=True))
        table.show(workload, "journal off", ours, theirs, rates=False)


def _resuming(table, folder):
    """Each round opens the journal, finds every result still true, and closes it."""
    inputs, count = folder / "many", table.size(30_000)

    def in_one_task():
        with _executor(folder / "one.farcall") as ex:
            return ex.submit(tasks.read_folder, inputs).result()

    def in_a_task_each():
        with _executor(folder / "each.farcall") as ex:
            return sum(ex.map(tasks.read_number, sorted(inputs.glob("*.txt"))))

    listing = Contender(lambda: sum(path.stat().st_size for path in sorted(inputs.glob("*.txt"))), count)
    for name, resume in ("one task", in_one_task), ("a task each", in_a_task_each):
        if table.wants(workload := f"A resume with 30,000 unchanged inputs, {name}"):
            if not inputs.exists():
                _inputs(inputs, count)
            table.compare(workload, Contender(resume, count), {"listing them, and `stat`": listing}, rates=False)


def _exporting(table, folder):
    """The command runs in a process of its own. The peer writes the same rows, which it has in memory."""
    if not table.wants(workload := "`farcall export` of 10^6 rows to CSV"):
        return
    journal, output, count = folder / "exporting.farcall", folder / "rows.csv", table.size(10**6)
    with _executor(journal) as ex:
        ex.array(tasks.trivial, range(count))
    rows = [list(row.values()) for row in farcall.records(journal, "trivial")]

    def export():
        command = [sys.executable, "-m", "farcall", "export", journal, "trivial", "-o", output]
        subprocess.run(command, check=True, capture_output=True)
        return output.read_bytes().count(b"\n") - 1

    def by_hand():
        with open(output, "w", newline="") as file:
            csv.writer(file).writerows(rows)
        return output.read_bytes().count(b"\n")

    table.compare(
        workload, Contender(export, count), {"`csv.writer`, from a list": Contender(by_hand, count)}, rates=False
    )
