"""dask-jobqueue against a real slurmctld and slurmd."""

import logging
import os
import subprocess
import time

import pytest

import farcall

from support import slurm
from support.processes import wait_until
from support.slurm import jobs

jobqueue = pytest.importorskip("dask_jobqueue")
pytestmark = slurm.MARKS


@pytest.fixture(scope="module", autouse=True)
def _cluster(tmp_path_factory):
    with slurm.cluster(tmp_path_factory):
        yield


def slurm_cluster(cores, **options):
    scheduler = {"dashboard_address": "127.0.0.1:0"}
    return jobqueue.SLURMCluster(
        cores=cores,
        processes=1,
        memory="2GB",
        nanny=False,
        interface="lo",
        scheduler_options=scheduler,
        **options,
    )


def test_stages_wait_for_queued_jobs_then_land_where_they_fit(caplog):
    def visit(earlier, data):
        started = time.monotonic()
        time.sleep(0.3)
        return earlier, os.environ["SLURM_JOB_NAME"], started, time.monotonic()

    def most_at_once(visits):
        return max(sum(start <= moment < end for *_, start, end in visits) for *_, moment, _ in visits)

    wait_until(lambda: not jobs())
    with (
        slurm_cluster(3, job_extra_directives=["--hold"]) as cluster,
        caplog.at_level(logging.WARNING, "farcall"),
    ):
        for name, offer in {"gpu": "GPU=1", "ssd": "ssdGB=200"}.items():
            options = {"job_name": name, "worker_extra_args": ["--resources", offer]}
            cluster.worker_spec[name] = {**cluster.new_spec, "options": cluster.new_spec["options"] | options}
        cluster.scale(2)
        with farcall.Executor(cluster) as ex:
            first = ex.options(resources={"GPU": 1}).array(visit, range(4), data=b"x" * 3_000_000)
            second = ex.options(resources={"ssdGB": 100}).array(visit, first, data=None)
            more = ex.options(resources={"ssdGB": 100}).array(visit, range(8), data=None)
            wait_until(lambda: "no workers yet" in caplog.text and "GPU: 1" in caplog.text, 10)
            subprocess.run(["scontrol", "release", ",".join(jobs())], check=True)
            on_ssd = [*second.results(), *more.results()]
    on_gpu = [visit[0] for visit in on_ssd[:4]]
    assert [visit[:2] for visit in on_gpu] == [(i, "gpu") for i in range(4)]
    assert {visit[1] for visit in on_ssd} == {"ssd"}
    assert (most_at_once(on_gpu), most_at_once(on_ssd)) == (1, 2)


def test_an_adaptive_cluster_scales_up_under_a_backlog_and_down_after_it():
    with slurm_cluster(1) as cluster:
        cluster.adapt(minimum_jobs=0, maximum_jobs=3, interval="200ms")
        with farcall.Executor(cluster) as ex:
            work = ex.array(lambda _: (time.sleep(0.02), os.environ["SLURM_JOB_ID"])[1], range(100_000))
            seen, deadline = set(), time.monotonic() + 60
            for _, job in work.as_completed():
                seen.add(job)
                if len(seen) == 3 or time.monotonic() > deadline:
                    break
            work.cancel()
            assert len(seen) == 3
            wait_until(lambda: not jobs())
