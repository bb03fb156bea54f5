"""Each engine through farcall, beside the same engine by hand."""

import contextlib
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import forms
import tasks

import farcall

sys.path.append(str(Path(__file__).parents[1] / "tests"))


class Cluster(NamedTuple):
    """A running engine: what `Executor` takes for it, and its own `submit(task, *args)` and `gather(futures)`."""

    backend: Any
    submit: Callable[..., Any]
    gather: Callable[[list], list]


@contextlib.contextmanager
def dask_cluster():
    import distributed

    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield Cluster(client, functools.partial(client.submit, pure=False), client.gather)


@contextlib.contextmanager
def ray_cluster():
    import ray

    ray.init(num_cpus=2, include_dashboard=False, logging_level="ERROR")
    remote = functools.cache(ray.remote)
    try:
        yield Cluster("ray", lambda task, *args: remote(task).remote(*args), ray.get)
    finally:
        ray.shutdown()


def _started(table, engine, backend, **options):
    return table.started(engine, lambda: farcall.Executor(backend, progress=False, **options), tasks.trivial)


def _compare(table, engine, ex, cluster):
    if table.wants(workload := f"A loop of `submit`, {engine}"):
        theirs = forms.submit_loop(cluster.submit, table.size(1500), cluster.gather)
        table.compare(workload, forms.submit_loop(ex.submit, table.size(20_000)), {"its own": theirs})
    if table.wants(workload := f"Eight sets, 10^6 tasks, {engine}"):
        table.alone(workload, forms.eight_arrays(ex, table.size(10**6)), "a task")
    forms.one_millisecond(table, ex, engine)
    if table.wants(workload := f"One task at a time, {engine}"):
        theirs = forms.one_at_a_time(cluster.submit, table.size(150), lambda future: cluster.gather([future])[0])
        peers = {"its own": theirs}
        table.compare(workload, forms.one_at_a_time(ex.submit, table.size(150)), peers, rates=False)


def on_dask(table):
    with dask_cluster() as cluster, _started(table, "Dask", cluster.backend) as ex:
        _compare(table, "Dask", ex, cluster)


def on_ray(table):
    with ray_cluster() as cluster, _started(table, "Ray", cluster.backend) as ex:
        _compare(table, "Ray", ex, cluster)

        def through_farcall(data):
            return [future.result() for future in [ex.submit(tasks.sample, n, data) for n in range(20)]]

        def plainly(data):
            return cluster.gather([cluster.submit(tasks.sample, n, data) for n in range(20)])

        if table.wants(workload := "20 tasks, one 80 MB array by `submit`, Ray"):
            peers = {"its plain form": forms.given_an_array(table, plainly)}
            table.compare(workload, forms.given_an_array(table, through_farcall), peers, rates=False)


def on_hyperqueue(table):
    from support.hyperqueue import cluster

    with cluster() as hq, _started(table, "HyperQueue", hq.url) as ex:
        table.alone("Array of 10^5 trivial tasks, HyperQueue", forms.array(ex, table.size(10**5)), "a task")


def on_dispy(table):
    from support.dispy import SECRET, dispy_nodes

    with dispy_nodes() as nodes, _started(table, "dispy", nodes.url, secret=SECRET) as ex:
        table.alone("Array of 10^5 trivial tasks, dispy", forms.array(ex, table.size(10**5)), "a task")
