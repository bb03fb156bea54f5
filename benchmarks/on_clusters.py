"""Each engine through farcall, beside the same engine by hand."""

import contextlib
import io
import pickle
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import forms
import tasks
from timing import Contender, seconds_per_task, tuned

import farcall

sys.path.append(str(Path(__file__).parents[1] / "tests"))


def _compare(table, engine, ex, submit, gather):
    """`submit(task, *args)` and `gather(futures)` are the engine's own."""
    count = table.size(10**6)

    def by_hand(size):
        def run():
            parts = gather([submit(tasks.by_hand, start, min(count, start + size)) for start in range(0, count, size)])
            return [value for part in parts for value in pickle.loads(part)]

        return Contender(run, forms.successors(count), count)

    one_per_call = forms.submit_loop(submit, table.size(1500), gather)
    if table.wants(workload := f"Array of 10^6 trivial tasks, {engine}"):
        best = tuned(by_hand, [count // parts for parts in (20, 8, 2)])
        peers = {"batched by hand, tuned": best, "one task per call": one_per_call}
        table.compare(workload, forms.array(ex, count), peers)
    if table.wants(workload := f"A loop of `submit`, {engine}"):
        table.compare(workload, forms.submit_loop(ex.submit, table.size(20_000)), {"its own": one_per_call})
    if table.wants(workload := f"Eight sets, 10^6 tasks, {engine}"):

        def stage(*columns):
            return [submit(tasks.step, *row) for row in zip(*columns, strict=True)]

        graph = forms.eight_sets(stage, table.size(2000), gather)
        table.compare(workload, forms.eight_arrays(ex, count), {"its own graph of 2,000": graph})
    forms.one_millisecond(table, ex, engine)
    if table.wants(workload := f"One task at a time, {engine}"):
        theirs = forms.one_at_a_time(submit, table.size(150), lambda future: gather([future])[0])
        peers = {"its own": theirs}
        table.compare(workload, forms.one_at_a_time(ex.submit, table.size(150)), peers, rates=False)


def on_dask(table):
    import distributed

    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        distributed.Client(cluster) as client,
        table.started("Dask", lambda: farcall.Executor(client, progress=False), tasks.trivial) as ex,
    ):
        _compare(table, "Dask", ex, lambda *call: client.submit(*call, pure=False), client.gather)


def on_ray(table):
    import ray

    ray.init(num_cpus=2, include_dashboard=False, logging_level="ERROR")
    remote = {task: ray.remote(task) for task in (tasks.trivial, tasks.by_hand, tasks.step, tasks.sample)}
    try:
        with table.started("Ray", lambda: farcall.Executor("ray", progress=False), tasks.trivial) as ex:
            _compare(table, "Ray", ex, lambda task, *args: remote[task].remote(*args), ray.get)
            if table.wants(workload := "20 tasks, one 80 MB array by `submit`, Ray"):

                def through_farcall(data):
                    return [future.result() for future in [ex.submit(tasks.sample, n, data) for n in range(20)]]

                def plainly(data):
                    return ray.get([remote[tasks.sample].remote(n, data) for n in range(20)])

                peers = {"its plain form": forms.given_an_array(table, plainly)}
                table.compare(workload, forms.given_an_array(table, through_farcall), peers, rates=False)
    finally:
        ray.shutdown()


def on_hyperqueue(table):
    from hyperqueue import Client, Job
    from hyperqueue.task.function import PythonEnv

    from support.hyperqueue import cluster

    def write_successor(path, n):
        Path(path).write_text(str(n + 1))

    def one_per_call():
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
            job = Job(default_workdir=folder)
            for n in range(count):
                job.function(write_successor, args=(f"{folder}/{n}", n), stdout=None, stderr=None)
            client.wait_for_jobs([client.submit(job)])
            return [int(Path(folder, str(n)).read_text()) for n in range(count)]

    count = table.size(60)
    with (
        cluster() as hq,
        table.started("HyperQueue", lambda: farcall.Executor(hq.url, progress=False), tasks.trivial) as ex,
    ):
        client = Client(hq.folder, python_env=PythonEnv(python_bin=sys.executable))
        peers = {"one task per call": Contender(one_per_call, forms.successors(count), count)}
        table.compare("Array of 10^5 trivial tasks, HyperQueue", forms.array(ex, table.size(10**5)), peers)


# dispy loses replies, and can then hang, so it runs apart and is timed to its last good result.
DISPY_BY_HAND = """
import os, sys, time, dispy, tasks
count, secret, *hosts = sys.argv[1:]
cluster = dispy.JobCluster(tasks.trivial, nodes=hosts, host="127.0.0.1", secret=secret, loglevel=50)
cluster.submit(0).finish.wait(10)
start = last = time.monotonic()
jobs, good = [cluster.submit(n) for n in range(int(count))], 0
while good < len(jobs) and time.monotonic() < last + (1 if good else 15):
    time.sleep(0.005)
    now_good = sum(job.result == n + 1 for n, job in enumerate(jobs))
    if now_good > good:
        good, last = now_good, time.monotonic()
print(good and (last - start) / good, flush=True)
os._exit(0)
"""


def on_dispy(table):
    from support.dispy import SECRET, dispy_nodes

    ours, theirs = [], []
    for _ in range(table.runs + 3):
        with dispy_nodes() as nodes, farcall.Executor(nodes.url, secret=SECRET, progress=False) as ex:
            form = forms.array(ex, table.size(10**5))
            ours.append([seconds_per_task(form) for _ in range(2)][1])
        with dispy_nodes() as nodes, tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-c", DISPY_BY_HAND, str(table.size(200)), SECRET, *(n.host for n in nodes)]
            output = subprocess.run(command, cwd=folder, check=True, timeout=90, stdout=subprocess.PIPE).stdout
        theirs += filter(None, [float(output.split()[-1])])
        if len(theirs) == table.runs:
            break
    medians = statistics.median(ours), statistics.median(theirs)
    table.show("Array of 10^5 trivial tasks, dispy", "one task per call", *medians, rates=True)
