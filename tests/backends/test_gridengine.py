"""The Grid Engine back end, against a real sge_qmaster."""

import os
import socket
import time

import pytest

import farcall
from farcall.testing import Conformance

from support import gridengine
from support.commands import status_of
from support.gridengine import ask, own_requests
from support.processes import wait_until

pytestmark = gridengine.MARKS


@pytest.fixture(scope="module", autouse=True)
def shared(tmp_path_factory):
    with gridengine.cluster(tmp_path_factory) as folder:
        yield folder


@pytest.fixture(scope="module")
def backend():
    return "gridengine://?workers=2"


class TestConformance(Conformance):
    pass


def test_requests_take_the_sites_names_and_nothing_is_left(shared):
    with farcall.Executor("gridengine://main?time=5m") as ex:
        large = ex.options(resources={"CPU": 4, "memory": "2 GiB", "GPU": 1})
        seen, environment = large.submit(lambda: (own_requests(), os.environ["PE"])).result(60)
    assert seen == {"h_rt": "300", "s_rt": "300", "mem_free": "512M", "gpu": "1", "slots": "4"}
    assert environment == "smp"
    assert not gridengine.jobs() and not os.listdir(shared)


def test_the_users_arguments_are_raised_to_what_a_task_needs():
    with farcall.Executor("gridengine", qsub=["-pe mpi 2", "-l mem_free=1M,h_rt=0:7:0"]) as ex:
        task = ex.options(resources={"CPU": 3, "memory": "3 GiB"}).submit(lambda: (own_requests(), os.environ["PE"]))
        assert task.result(60) == ({"h_rt": "420", "s_rt": "420", "mem_free": "1024M", "slots": "3"}, "mpi")


def test_unusual_names_are_taken_as_options(tmp_path):
    lines = "gpu gpu INT <= YES NO 0 0", "card card INT <= YES JOB 0 0", "room room MEMORY <= YES JOB 0 0"
    request, host = {"CPU": 2, "GPU": 1, "memory": "1 GiB"}, socket.gethostname()
    with gridengine.resources_changed(tmp_path, *lines):
        ask("qconf", "-aattr", "exechost", "complex_values", "card=1,room=8G", host)
        try:
            with farcall.Executor("gridengine") as ex, pytest.raises(farcall.ResourceError, match="gpu_resource="):
                ex.options(resources=request).submit(abs, 1).result(20)
            names = {"gpu_resource": "card", "memory_resource": "room", "parallel_environment": "mpi"}
            with farcall.Executor("gridengine", **names) as ex:
                seen, environment = (
                    ex.options(resources=request).submit(lambda: (own_requests(), os.environ["PE"])).result(60)
                )
        finally:
            ask("qconf", "-dattr", "exechost", "complex_values", "card=1,room=8G", host)
    assert (seen["card"], seen["room"], environment) == ("1", "1024M", "mpi")


def test_memory_that_the_site_does_not_count_is_asked_for_as_free_memory(tmp_path):
    host = socket.gethostname()
    ask("qconf", "-dattr", "exechost", "complex_values", "mem_free=32G", host)
    try:
        uncounted = gridengine.resources_changed(tmp_path, "mem_free mf MEMORY <= YES NO 0 0")
        with uncounted, farcall.Executor("gridengine") as ex:
            assert (
                ex.options(resources={"CPU": 2, "memory": "300 MiB"}).submit(own_requests).result(60)["mem_free"]
                == "300M"
            )
            with pytest.raises(farcall.ResourceError):
                ex.options(resources={"memory": "100 TB"}).submit(abs, 1).result(20)
    finally:
        ask("qconf", "-aattr", "exechost", "complex_values", "mem_free=32G", host)


def test_jobs_on_one_node_get_different_gpus(tmp_path):
    def meet(number):
        (tmp_path / str(number)).touch()
        while len(os.listdir(tmp_path)) < 2:
            time.sleep(0.1)
        return os.environ["CUDA_VISIBLE_DEVICES"]

    with farcall.Executor("gridengine") as ex:
        assert sorted(ex.options(resources={"GPU": 1}).array(meet, range(2)).results(60)) == ["0", "1"]


def test_the_gpus_that_the_site_grants_are_used():
    with farcall.Executor("gridengine", setup="export SGE_HGR_gpu='gpu3 gpu5'") as ex:
        assert ex.options(resources={"GPU": 2}).submit(os.getenv, "CUDA_VISIBLE_DEVICES").result(60) == "3,5"


def test_variables_reach_tasks_but_not_other_users_and_paths_stay_text(tmp_path, monkeypatch):
    folder = tmp_path / "it's a,b:c $(touch x)"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("A_TOKEN", "made 'up'\n$(value)")
    with farcall.Executor("gridengine", shared_folder=folder, setup='export COPY="$A_TOKEN"') as ex:
        assert ex.submit(lambda: (os.getcwd(), os.environ["COPY"])).result(60) == (str(folder), "made 'up'\n$(value)")
        assert "A_TOKEN" not in ask("qstat", "-j", gridengine.jobs()[0])
    assert not os.listdir(folder)


def test_a_disabled_queue_is_waited_for_and_explained(tmp_path):
    ask("qmod", "-d", "main")
    with farcall.Executor("gridengine://main", journal=tmp_path / "run.farcall") as ex:
        future = ex.submit(abs, -1)
        try:
            wait_until(lambda: "disabled" in str(status_of(tmp_path / "run.farcall")))
        finally:
            ask("qmod", "-e", "main")
        assert future.result(60) == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"resources": {"GPU": 3}}, "offers only hc:gpu=2"),
        ({"resources": {"CPU": 9}}, "no suitable queues"),
        ({"resources": {"tape": 1}}, "unknown resource"),
        ({"duration": "5m"}, "can never fit a job of 60 s"),
    ],
)
def test_a_request_that_can_never_start_is_refused(options, words):
    with farcall.Executor("gridengine://short") as ex, pytest.raises(farcall.ResourceError, match=words):
        ex.options(**options).submit(abs, 1).result(20)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"partition": "nowhere"}, farcall.BackendError, "unknown queue"),
        ({"qsub": "-P nobodys"}, farcall.BackendError, "does not exist"),
        ({"shared_folder": "$JOB_ID"}, farcall.BackendError, "would replace"),
        ({"qsub": ["-t 1-5"]}, ValueError, "workers= caps"),
        ({"sbatch": "--qos=long"}, TypeError, "qsub"),
        ({"setup": "echo no such module; false"}, farcall.BackendError, r"(?s)setup= failed.*no such module"),
    ],
)
def test_what_fails_every_job_ends_the_run(options, error, words):
    with pytest.raises(error, match=words), farcall.Executor("gridengine", **options) as ex:
        ex.submit(abs, 1).result(90)
    assert not gridengine.jobs()
