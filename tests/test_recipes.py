"""The recipes of the manual give the answers of a serial run, and resume as their pages say."""

import ast
import csv
import math
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

import farcall

from support.pages import PAGES, blocks
from support.processes import ROOT, run_python, run_script, write_script

pytestmark = pytest.mark.slow

KILL = "os.kill(os.getpid(), 9)"


def edited(source, old, new):
    assert source.count(old) == 1, old
    return source.replace(old, new)


def answer(folder, source, expression, **options):
    done = run_script(folder, f"import farcall, os\n{source}\nprint({expression})", **options)
    return ast.literal_eval(done.stdout.splitlines()[-1])


def run_until_killed(folder, source, **options):
    done = run_script(folder, f"import farcall, os\n{source}", check=False, **options)
    assert done.returncode == -signal.SIGKILL, done.stderr


def origins(journal, stage):
    """Return, for each task of the latest run, the number of the run that computed it."""
    return [row["run"] for row in farcall.records(journal, stage)]


def test_a_recursion_of_futures(tmp_path):
    assert answer(tmp_path, blocks(PAGES["adaptive"])[0], "in_order") == list(range(1000))


def test_an_adaptive_loop_resumes_and_refines(tmp_path):
    source, journal = blocks(PAGES["adaptive"])[1], tmp_path / "integral.farcall"
    serial = {}
    exec(source.partition("areas = []")[0], serial)

    def areas(a, b, tolerance):
        area, error = serial["estimate"](a, b)
        return [area] if error < tolerance else areas(a, (a + b) / 2, tolerance) + areas((a + b) / 2, b, tolerance)

    run_until_killed(tmp_path, edited(source, "areas.append(area)", f"areas.append(area); len(areas) < 60 or {KILL}"))
    states = [row["state"] for row in farcall.records(journal, "estimate")]
    recorded, unfinished = states.count("done"), states.count("pending")
    assert answer(tmp_path, source, "math.fsum(areas)") == math.fsum(areas(0, 1, 1e-6))
    coarse = origins(journal, "estimate")
    assert 0 < recorded - unfinished <= coarse.count(1) <= recorded

    assert answer(tmp_path, edited(source, "1e-6", "1e-7"), "math.fsum(areas)") == math.fsum(areas(0, 1, 1e-7))
    fine = origins(journal, "estimate")
    assert fine.count(3) == len(fine) - len(coarse) > 0


def test_a_seeded_optimiser_goes_on_where_it_stopped(tmp_path):
    pytest.importorskip("scipy")
    source = blocks(PAGES["adaptive"])[2]
    serial = edited(source, "workers=named.map", "workers=map").replace("fit.farcall", "unused.farcall")
    program = f"{edited(source, 'maxiter=20', 'maxiter=5')}\n{serial}\nexpected = fit.x.tolist()\n"
    expected = answer(tmp_path, program, "expected")
    assert answer(tmp_path, source, "fit.x.tolist()") == expected == pytest.approx([1, -2], abs=0.05)
    assert origins(tmp_path / "fit.farcall", "misfit") == [1] * 60 + [2] * 150


def test_optuna_in_rounds_resumes_with_the_trials_of_a_serial_run(tmp_path):
    pytest.importorskip("optuna")
    source = blocks(PAGES["optuna"])[0]
    trials = "[(t.params, t.state.name, t.intermediate_values) for t in study.trials]"
    serial = edited(source, "ex.map(train, weights.values(), rates)", "list(map(train, weights.values(), rates))")
    dying = edited(source, "weights[trial] = weight", f"weights[trial] = weight; trial.number < 8 or {KILL}")
    run_until_killed(tmp_path, dying)
    program = f"{serial.replace('tune.farcall', 'unused.farcall')}\nexpected = {trials}\n{source}"
    found, expected = answer(tmp_path, program, f"({trials}, expected)")
    assert found == expected and {state for _, state, _ in found} == {"COMPLETE", "PRUNED"}
    runs = origins(tmp_path / "tune.farcall", "train")
    assert runs[:17] == [1] * 17 and runs[-1] == 2


def test_optuna_with_a_storage_prunes_and_repeats_the_trials_that_a_kill_left(tmp_path):
    pytest.importorskip("optuna")
    first, second = blocks(PAGES["optuna"])
    source = first.partition("study = ")[0] + second
    # The pruner's choice would depend on random draws and on timing.
    source = edited(
        source, "load_if_exists=True", "load_if_exists=True, pruner=optuna.pruners.ThresholdPruner(upper=1)"
    )
    given = "for rate in 0.1, 0.001, 0.09, 0.002, 0.08, 0.003: stored.enqueue_trial({'rate': rate})\n"
    dying = edited(source, "for lost in", f"{given}for lost in")
    options = {"env": {"FARCALL_JOURNAL": "run.farcall"}}
    waiting = "        for future in wait("
    run_until_killed(tmp_path, edited(dying, waiting, f"        to_do > 6 or {KILL}\n{waiting}"), **options)
    trials = answer(tmp_path, source, "[(t.params['rate'], t.state.name) for t in stored.trials]", **options)
    lost = {rate for rate, state in trials if state == "FAIL"}
    ended = {rate: state for rate, state in trials if state != "FAIL"}
    assert lost and lost < ended.keys() and len(trials) - len(lost) == 12
    assert ended == {rate: "PRUNED" if 9 * (1 - 2 * rate) ** 20 > 1 else "COMPLETE" for rate in ended}


@pytest.mark.engine
def test_an_mpi_program_runs_again_for_the_deck_that_has_changed(tmp_path):
    folder = shutil.copytree(ROOT / "examples" / "mpi", tmp_path / "mpi")
    env = {"PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]}
    subprocess.run(["mpicc", "-o", "solver", "solver.c"], cwd=folder, env=os.environ | env, check=True)
    (source,) = blocks(PAGES["mpi"])

    def pi(steps):
        return pytest.approx(sum(4 / (1 + ((k + 0.5) / steps) ** 2) for k in range(steps)) / steps, abs=1e-9)

    assert answer(folder, source, "answers", env=env) == [pi(10), pi(100_000)]
    (folder / "coarse.in").write_text("steps 20\n")
    assert answer(folder, source, "answers", env=env) == [pi(20), pi(100_000)]
    assert origins(folder / "mpi.farcall", "solve") == [2, 1]


def test_the_readmes_script_reruns_only_what_an_edit_has_touched(tmp_path):
    source, journal = blocks(PAGES["README"])[0].replace("1_000_000", "1000"), tmp_path / "job.farcall"
    command = next(line for line in PAGES["README"].read_text().splitlines() if line.startswith("farcall run"))

    def run(script):
        write_script(tmp_path, script, "job.py")
        printed = run_python("-m", *command.partition("#")[0].split(), cwd=tmp_path).stdout
        return int(printed), set(origins(journal, "simulate")), origins(journal, "summarise")

    assert run(source) == (999**2, {1}, [1])
    assert run(edited(source, "max(", "min(")) == (0, {1}, [2])


def test_the_first_steps(tmp_path):
    (source,) = blocks(PAGES["first-steps"])
    assert answer(tmp_path, source, "mean.result()") == 300_000
    write_script(tmp_path, edited(source, "320]", "320, 340]"), "study.py")
    commands = re.search(r"```sh\n(.*?)```", PAGES["first-steps"].read_text(), re.DOTALL)[1]
    for line in commands.splitlines():
        program, *words = line.partition("#")[0].split()
        run_python(*(words if program == "python" else ["-m", program, *words]), cwd=tmp_path)
    with open(tmp_path / "runs.csv") as file:
        rows = [(row["temperature"], row["result"], row["run"]) for row in csv.DictReader(file)]
    assert rows == [("280", "280000", "1"), ("300", "300000", "1"), ("320", "320000", "1"), ("340", "340000", "2")]
    assert origins(tmp_path / "study.farcall", "average") == [2] and "simulate" in (tmp_path / "study.html").read_text()
