"""SLURM through farcall, submitit and dask-jobqueue, with at most eight jobs of one CPU. One run each, as root."""

import contextlib
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import farcall

JOBS = 8


def nap(seconds):
    began = time.time()
    time.sleep(seconds)
    return os.environ["SLURM_JOB_ID"], began, time.time()


def by_farcall(folder, naps):
    with farcall.Executor("slurm", workers=JOBS, shared_folder=folder, progress=False) as ex:
        yield from ex.map(nap, naps, ordered=False)


def by_submitit(folder, naps):
    import submitit

    executor = submitit.SlurmExecutor(folder)
    executor.update_parameters(time=10, array_parallelism=JOBS, use_srun=False)
    jobs = executor.map_array(nap, naps)
    # Its own waiting asks sacct, which this cluster lacks, and sleeps for seconds.
    while jobs:
        time.sleep(0.05)
        for job in [job for job in jobs if job.paths.result_pickle.exists()]:
            jobs.remove(job)
            yield job.result()


def by_jobqueue(folder, naps):
    import dask_jobqueue
    import distributed

    options = {"log_directory": folder, "scheduler_options": {"dashboard_address": "127.0.0.1:0"}, "nanny": False}
    with dask_jobqueue.SLURMCluster(cores=1, memory="500MB", **options) as cluster, cluster.get_client() as client:
        cluster.scale(JOBS)
        futures = client.map(nap, naps, pure=False)
        yield from (value for _, value in distributed.as_completed(futures, with_results=True))


def run(table):
    if os.geteuid() or not shutil.which("slurmd"):
        print("SLURM is left out: it needs root and slurm-wlm", file=sys.stderr)
        return
    from support.dask import service

    with service("with_slurm.py") as variables, tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        counter = Path(folder, "sbatch")
        counter.write_text(f'#!/bin/sh\necho >> {folder}/calls\nexec {shutil.which("sbatch")} "$@"\n')
        counter.chmod(0o755)
        os.environ.update(variables, PATH=f"{folder}:{os.environ['PATH']}")
        count = table.size(200)
        for name, contender in {"farcall": by_farcall, "submitit": by_submitit, "dask-jobqueue": by_jobqueue}.items():
            Path("calls").write_text("")
            began = time.monotonic()
            times = [time.monotonic() - began for _ in contender(folder, [0.1] * count)]
            if len(times) != count:
                raise SystemExit(f"{name} gave {len(times)} results")
            calls = len(Path("calls").read_text())
            figures = f"first after {times[0]:.1f} s, all after {times[-1]:.1f} s, {calls} `sbatch` calls"
            table.row(f"200 tasks of 0.1 s on SLURM, {name}", "", figures)
        table.row("1 s tasks on SLURM", "", f"jobs {_busy_share(list(by_farcall(folder, [1] * count))):.1%} busy")


def _busy_share(naps):
    """Of the time from each job's first task to its last."""
    jobs = [[span for job, *span in naps if job == name] for name in {job for job, *_ in naps}]
    return sum(end - start for _, start, end in naps) / sum(max(spans)[1] - min(spans)[0] for spans in jobs)
