"""The shapes that users' work most often has, each beside the best that a peer can do with it."""

import multiprocessing
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import forms
import joblib
import on_clusters
import tasks
from timing import Contender, tuned

import farcall

POOL, TUNED_POOL = "`ProcessPoolExecutor`", "`ProcessPoolExecutor.map`, tuned"


def run(table):
    with (
        farcall.Executor("local", workers=2, progress=False) as ex,
        ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool,
    ):
        _submits(table, ex, pool)
        _maps(table, ex, pool)
        _eight_sets(table, ex, pool)
    if table.wants(workload := "A loop of `submit`, of a function that uses a global dict of 200,000 entries"):
        script = Path(__file__).with_name("with_a_large_global.py")
        subprocess.run([sys.executable, script, workload, str(table.runs), str(table.scale)], check=True)
    _resume(table)
    for engine, start in ("Dask", on_clusters.dask_cluster), ("Ray", on_clusters.ray_cluster):
        _beside_batches_by_hand(table, engine, start)


def _submits(table, ex, pool):
    if table.wants(workload := "One task at a time, local"):
        ours, theirs = (forms.one_at_a_time(executor.submit, table.size(2000)) for executor in (ex, pool))
        table.compare(workload, ours, {POOL: theirs}, rates=False)
    if table.wants(workload := "A loop of `submit`, local"):
        ours, theirs = (forms.submit_loop(executor.submit, table.size(20_000)) for executor in (ex, pool))
        table.compare(workload, ours, {POOL: theirs})


def _maps(table, ex, pool):
    def compare(workload, form, chunk_sizes, *, with_joblib=False):
        """`form(map)` makes the contender that works through that `map`."""

        def in_chunks(size):
            return form(lambda *call: pool.map(*call, chunksize=size))

        peers = {TUNED_POOL: tuned(in_chunks, chunk_sizes)}
        if with_joblib:
            peers["joblib"] = form(forms.joblib_map)
        table.compare(workload, form(ex.map), peers, rates=False)

    if table.wants(workload := "An optimiser's round, a `map` of eight 0.5 ms tasks, local"):
        compare(workload, lambda map: forms.optimiser(map, table.size(200)), [1, 2, 4])
    if table.wants(workload := "200,000 small dicts in and out, local"):
        rows = tasks.small_dicts(table.size(200_000))
        compare(workload, lambda map: forms.small_dicts(map, rows), [max(1, len(rows) // n) for n in (400, 100, 40)])
    if table.wants(workload := "20 results of 40 MB, local"):
        compare(workload, lambda map: forms.large_results(map, table.size(5_000_000)), [1], with_joblib=True)
    if table.wants(workload := "40 data frames of 200,000 rows in and out, local"):
        frames = tasks.data_frames(40, table.size(200_000))
        compare(workload, lambda map: forms.data_frames(map, frames), [1, 4], with_joblib=True)


def _eight_sets(table, ex, pool):
    count = table.size(10**6)

    def staged(size):
        return forms.eight_sets(lambda *columns: list(pool.map(tasks.step, *columns, chunksize=size)), count)

    if table.wants(workload := "Eight sets, 10^6 tasks, local"):
        peer = tuned(staged, [max(1, count // parts) for parts in (400, 100, 20)])
        table.compare(workload, forms.eight_arrays(ex, count), {"the standard pool, tuned, stage by stage": peer})


def _resume(table):
    """Each round opens the store, finds every result there, and closes it. The round to warm up fills it."""
    if not table.wants(workload := "A resume of 10,000 submits with nothing to do"):
        return
    count = table.size(10_000)
    with tempfile.TemporaryDirectory() as folder:

        def from_a_journal():
            with farcall.Executor("local", workers=2, journal=Path(folder, "run.farcall"), progress=False) as ex:
                return forms.submit_loop(ex.submit, count).run()

        def from_joblib():
            return list(map(joblib.Memory(folder, verbose=0).cache(tasks.trivial), range(count)))

        ours, theirs = (Contender(resume, forms.successors(count)) for resume in (from_a_journal, from_joblib))
        table.compare(workload, ours, {"`joblib.Memory`": theirs}, rates=False)


def _beside_batches_by_hand(table, engine, start):
    array, dicts = f"Array of 10^6 trivial tasks, {engine}", f"200,000 small dicts in and out, {engine}"
    if not (table.wants(array) or table.wants(dicts)):
        return
    with start() as cluster, farcall.Executor(cluster.backend, progress=False) as ex:
        if table.wants(array):
            count = table.size(10**6)
            peer = tuned(lambda parts: forms.array_by_hand(cluster, count, parts), [20, 8, 2])
            table.compare(array, forms.array(ex, count), {"batched by hand, tuned": peer})
        if table.wants(dicts):
            rows = tasks.small_dicts(table.size(200_000))
            peer = tuned(lambda parts: forms.small_dicts(forms.map_by_hand(cluster, parts), rows), [100, 40, 8])
            table.compare(dicts, forms.small_dicts(ex.map, rows), {"batched by hand, tuned": peer}, rates=False)
