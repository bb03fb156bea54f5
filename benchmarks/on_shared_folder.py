"""What a run asks of its shared folder, and what rounds and adoption cost through it. SLURM needs root."""

import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time

import tasks

import farcall
from farcall.display.summary import latest_run
from farcall.journal.adoption.survey import survey

JOBS = 4
# The optimiser's own step between two rounds, in seconds, and how many rounds are timed with it.
STEPS = {0: 100, 2: 7, 10: 3, 25: 3}
LABELS = {
    "busy": "a job whose long task prints",
    "saving": "a job whose long task also checkpoints",
    "idle": "an idle job",
    "client": "the client of those three",
}


def loss(x, seconds=0.01):
    time.sleep(seconds)
    return x * x


@contextlib.contextmanager
def _cluster():
    from support.dask import service

    with service("with_slurm.py") as variables, tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ.update(variables)
        yield folder


def _lacks(*programs):
    if lacks := os.geteuid() or not all(map(shutil.which, programs)):
        print(f"The shared folder is left out: it needs root and {' and '.join(programs)}", file=sys.stderr)
    return lacks


def file_calls(table):
    if _lacks("slurmd", "strace"):
        return
    from support.file_calls import SETTLING, measure

    with _cluster() as folder:
        rates = measure(folder, table.size(300), idle_seconds=19, saving=True)
    for name, label in LABELS.items():
        rate = rates[name]
        figure = f"{rate.per_second:.2f} a second ({rate.calls} in {rate.seconds:.0f} s, after the first {SETTLING} s)"
        table.row(f"File calls of {label}", "", figure)


@contextlib.contextmanager
def _by_farcall(folder):
    with farcall.Executor("slurm", workers=JOBS, shared_folder=folder, progress=False) as ex:
        list(ex.map(lambda x: loss(x, 5), range(JOBS)))  # So that all jobs have started.
        yield lambda points: list(ex.map(loss, points))


@contextlib.contextmanager
def _by_jobqueue(folder):
    import dask_jobqueue

    options = {"log_directory": folder, "scheduler_options": {"dashboard_address": "127.0.0.1:0"}, "nanny": False}
    with dask_jobqueue.SLURMCluster(cores=1, memory="500MB", **options) as cluster, cluster.get_client() as client:
        cluster.scale(JOBS)
        client.wait_for_workers(JOBS)
        yield lambda points: client.gather(client.map(loss, points, pure=False))


def _median_round(evaluate, step, count):
    times = []
    for number in range(count):
        time.sleep(step)
        points, began = range(number, number + JOBS), time.perf_counter()
        if (values := evaluate(points)) != [x * x for x in points]:
            raise SystemExit(f"wrong result: {values}")
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def rounds(table):
    if _lacks("slurmd"):
        return
    medians = []
    with _cluster() as folder:
        for contender in _by_farcall, _by_jobqueue:
            with contender(folder) as evaluate:
                _median_round(evaluate, 0, 10)
                medians.append([_median_round(evaluate, step * table.scale, count) for step, count in STEPS.items()])
    for step, own, theirs in zip(STEPS, *medians, strict=True):
        workload = f"An optimiser's round of {JOBS} tasks of 10 ms on SLURM, after a step of {step * table.scale:g} s"
        table.show(workload, "dask-jobqueue", own, theirs, rates=False)


_LEAVING = """
import sys, farcall, tasks
with farcall.Executor(sys.argv[1], journal=sys.argv[2], progress=False) as ex:
    ex.options(duration=2).array(tasks.trivial, range(int(sys.argv[3])))
"""


def adopting(table):
    """A script hands its tasks to a HyperQueue without workers, and is killed. The workers come after that."""
    from support import hyperqueue
    from support.processes import wait_until

    count = table.size(32_000)
    with hyperqueue.cluster(0) as cluster, tempfile.TemporaryDirectory() as folder:
        journal = f"{folder}/run.farcall"
        with subprocess.Popen([sys.executable, "-c", _LEAVING, cluster.url, journal, str(count)]) as script:
            wait_until(lambda: len(list(cluster.folder.glob("farcall-*/orders/*"))) >= min(count, 1000), 120)
            script.kill()
        cluster.add_worker(2)
        wait_until(lambda: time.sleep(1) or not ((left := survey(journal)).running or left.queued), 600)
        ended, began = survey(journal).ended, time.perf_counter()
        with farcall.Executor(workers=1, journal=journal, progress=False) as ex:
            values = ex.array(tasks.trivial, range(count))
            if [values[row].result() for row in (0, ended - 1)] != [tasks.trivial(0), tasks.trivial(ended - 1)]:
                raise SystemExit("wrong result")
            seconds = time.perf_counter() - began
        with latest_run(journal) as (summary, _):
            table.row(f"Adopting {summary.counts()['reused']:,} finished results", "", f"{seconds:.2f} s")
