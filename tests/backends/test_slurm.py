"""The SLURM back end, against a real slurmctld."""

import os
import re
import stat
import subprocess
import sys
import time

import pytest

import farcall
from farcall.testing import Conformance

from support import slurm
from support.commands import status_of
from support.dask import python_without_farcall
from support.processes import ROOT, run_python, wait_until, write_script

pytestmark = slurm.MARKS


@pytest.fixture(scope="module", autouse=True)
def shared(tmp_path_factory):
    with slurm.cluster(tmp_path_factory) as folder:
        yield folder


@pytest.fixture(scope="module")
def backend():
    return "slurm://?workers=2"


class TestConformance(Conformance):
    pass


def job_variables(*_):
    return {name.removeprefix("SLURM_"): value for name, value in os.environ.items() if name.startswith("SLURM_")}


def test_the_example_runs_its_stages_in_jobs_of_two_shapes_and_leaves_nothing(shared):
    lines = run_python(ROOT / "examples" / "slurm_stages.py").stdout.splitlines()
    found = [re.fullmatch(r"seed (\d): simulated in job (\d+) on GPU \d, sorted in job (\d+)", x) for x in lines]
    assert [match[1] for match in found] == list("01234567")
    assert {match[2] for match in found}.isdisjoint(match[3] for match in found)
    assert not slurm.jobs() and not os.listdir(shared)


def test_requests_become_slurms_own_and_near_ones_share_jobs(tmp_path, monkeypatch):
    submissions = slurm.intercept(monkeypatch, tmp_path, "sbatch")
    with farcall.Executor("slurm://main?time=5m", python=python_without_farcall(tmp_path / "env")) as ex:
        seen = ex.options(resources={"CPU": 3, "memory": "1 GiB", "ssd": 7}).submit(job_variables).result()
        assert (seen["CPUS_PER_TASK"], seen["MEM_PER_NODE"], seen["JOB_PARTITION"]) == ("3", "1024", "main")
        assert "--gres=ssd:7" in submissions()[0] and "--time=5" in submissions()[0]
        varied = [ex.options(resources={"memory": f"{600 + n} MB"}).submit(job_variables) for n in range(40)]
        assert len({future.result()["MEM_PER_NODE"] for future in varied}) <= 2


@pytest.mark.parametrize("sbatch", ["--gres=gpu:1 -c 1 --mem=300", "--gpus=1 --mem-per-cpu=100", "--gpus-per-task=1"])
def test_a_task_gets_what_it_asks_for_where_sbatch_names_less(sbatch):
    with farcall.Executor("slurm", sbatch=sbatch) as ex:
        large = ex.options(resources={"GPU": 2, "CPU": 2, "memory": "1 GiB"})
        devices, seen = large.submit(lambda: (os.environ["CUDA_VISIBLE_DEVICES"], job_variables())).result(60)
    assert devices == "0,1" and seen["CPUS_ON_NODE"] == "2"
    assert int(seen.get("MEM_PER_NODE") or 2 * int(seen["MEM_PER_CPU"])) == 1024


@pytest.mark.parametrize(
    ("options", "resources", "words"),
    [
        ({"setup": "export CUDA_VISIBLE_DEVICES=0"}, {"GPU": 2}, "it has GPU: 1, but its tasks need GPU: 2"),
        # `sbatch` takes any unambiguous start of an option's name.
        ({"sbatch": "--cpus-per-t=1"}, {"CPU": 2}, "it has CPU: 1, but its tasks need CPU: 2"),
    ],
)
def test_a_job_that_got_less_all_the_same_runs_no_task(tmp_path, options, resources, words):
    with pytest.raises(farcall.BackendError, match=words), farcall.Executor("slurm", **options) as ex:
        ex.options(resources=resources).submit((tmp_path / "ran").touch).result(90)
    assert not (tmp_path / "ran").exists()


def test_a_job_runs_no_code_from_a_folder_that_is_open_to_others(tmp_path):
    options = {"shared_folder": tmp_path, "setup": f"chmod 777 {tmp_path}/farcall-*"}
    with pytest.raises(farcall.BackendError, match="not private"), farcall.Executor("slurm", **options) as ex:
        ex.submit(abs, -1).result(90)


def test_a_job_that_is_given_a_whole_node_uses_it():
    def meet(_):
        time.sleep(1)
        return os.environ["SLURM_JOB_ID"], os.getpid()

    with farcall.Executor("slurm", sbatch=["--exclusive"], workers=1) as ex:
        seen = set(ex.array(meet, range(8)).results())
    assert len({job for job, _ in seen}) == 1 and len(seen) > 2


def test_a_million_short_tasks_use_a_handful_of_jobs_and_few_commands(tmp_path, monkeypatch):
    submissions, polls = (slurm.intercept(monkeypatch, tmp_path, name) for name in ("sbatch", "squeue"))
    with farcall.Executor("slurm") as ex:
        ex.submit(abs, 1).result()
        before, began = len(polls()), time.monotonic()
        assert sum(ex.array(abs, range(10**6)).results()) == 499999500000
        assert len(polls()) - before <= (time.monotonic() - began) / 10 + 2
    assert len(submissions()) + sum(map(int, re.findall(r"--array=0-(\d+)", str(submissions())))) <= 8


def test_names_and_paths_stay_text_and_files_are_private(tmp_path, monkeypatch):
    folder = tmp_path / "it's $(touch x) %j;\n#SBATCH --hold"
    folder.mkdir()
    monkeypatch.chdir(folder)
    with farcall.Executor("slurm", shared_folder=folder, setup=["export FROM_SETUP='a b'"]) as ex:
        assert ex.submit(lambda: (os.getcwd(), os.environ["FROM_SETUP"])).result(60) == (str(folder), "a b")
        (own,) = folder.iterdir()
        assert stat.S_IMODE(own.stat().st_mode) == 0o700
    assert not os.listdir(folder)


def test_a_pending_job_is_explained_and_runs_the_code_of_its_submission(tmp_path, monkeypatch):
    write_script(tmp_path, "def answer(): return 'as submitted'", "queued_code.py")
    monkeypatch.syspath_prepend(tmp_path)
    import queued_code

    foreign = subprocess.check_output(["sbatch", "--parsable", "--hold", "-J", "farcall", "--wrap=true"], text=True)
    with farcall.Executor("slurm", sbatch="--hold", journal=tmp_path / "run.farcall") as ex:
        future = ex.submit(queued_code.answer)
        wait_until(lambda: "JobHeldUser" in str(status_of(tmp_path / "run.farcall")))
        write_script(tmp_path, "def answer(): return 'edited'", "queued_code.py")
        subprocess.run(["scontrol", "release", *set(slurm.jobs()) - {foreign.strip()}], check=True)
        assert future.result(60) == "as submitted"
    assert slurm.jobs() == foreign.split()
    subprocess.run(["scancel", foreign.strip()], check=True)


def test_a_busy_controller_and_a_submit_limit_are_waited_out(tmp_path, monkeypatch):
    refusals = f"""
        case "$*" in *--test-only*) ;; *)
            mkdir {tmp_path}/1 2>/dev/null && echo "sbatch: error: Socket timed out on send/recv operation" && exit 1
            mkdir {tmp_path}/2 2>/dev/null && echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" && exit 1
        esac"""
    submissions = slurm.intercept(monkeypatch, tmp_path, "sbatch", refusals)
    with farcall.Executor("slurm") as ex:
        assert ex.submit(abs, -1).result(60) == 1
    assert len(submissions()) == 3


def test_it_works_from_inside_a_job(tmp_path):
    source = """
        import os, farcall
        with farcall.Executor("slurm") as ex:
            print("CPUs", ex.submit(lambda: os.environ["SLURM_CPUS_ON_NODE"]).result())
    """
    command = f"{sys.executable} {write_script(tmp_path, source)}"
    subprocess.run(["sbatch", "--wait", "-c3", f"--output={tmp_path}/out", f"--wrap={command}"], check=True)
    assert "CPUs 1\n" in (tmp_path / "out").read_text()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"resources": {"GPU": 3}}, "Requested node configuration is not available"),
        ({"resources": {"memory": "1 TB"}}, "memory: 1 TB.*Requested node configuration is not available"),
        ({"resources": {"tape": 1}}, "Invalid generic resource"),
        ({"duration": "5m"}, "can never fit a job of 60 s"),
    ],
)
def test_a_request_that_slurm_can_never_start_is_refused_in_its_words(options, words):
    with farcall.Executor("slurm://short") as ex, pytest.raises(farcall.ResourceError, match=words):
        ex.options(**options).submit(abs, 1).result(20)


def test_a_time_above_the_partitions_limit_is_refused_though_sbatch_takes_it():
    with farcall.Executor("slurm://short?time=1h") as ex:
        assert "PartitionTimeLimit" in (words := str(ex.submit(abs, 1).exception(20)))
    assert "--partition=short" in words and "time= asks for 3600 s, but the site allows 60 s" in words
    assert not slurm.jobs()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"partition": "nowhere"}, "invalid partition"),
        ({"sbatch": ["--no-such-option"]}, "unrecognized option"),
        ({"setup": "echo no such module; false"}, r"(?s)job \d+.*setup= failed.*no such module"),
        ({"python": "/no/such/python"}, "/no/such/python"),
    ],
)
def test_what_fails_every_job_ends_the_run_after_a_few(tmp_path, monkeypatch, options, words):
    submissions = slurm.intercept(monkeypatch, tmp_path, "sbatch")
    with pytest.raises(farcall.BackendError, match=words), farcall.Executor("slurm", **options) as ex:
        list(ex.array(time.sleep, [1] * 100).results(90))
    assert len(submissions()) <= 6 and not slurm.jobs()


def test_a_wrong_account_and_a_missing_sbatch(tmp_path, monkeypatch):
    words = "Invalid account or account/partition combination specified"
    slurm.intercept(monkeypatch, tmp_path, "sbatch", f"echo 'sbatch: error: {words}'; exit 1")
    with pytest.raises(farcall.BackendError, match=words):
        farcall.Executor("slurm", account="other")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(farcall.BackendError, match="sbatch is not on the PATH"):
        farcall.Executor("slurm")


def test_this_machine_goes_first_and_slurm_takes_what_it_cannot():
    with farcall.Executor(["local", "slurm"], workers=1, partition="main") as ex:
        large = ex.submit(lambda: (job_variables(), bytes(3 << 20)))
        there = ex.options(resources={"ssd": 5}).submit(lambda pair: (pair[0], len(pair[1]), job_variables()), large)
        here, size, seen = there.result(60)
    assert "JOB_ID" not in here and size == 3 << 20 and seen["JOB_PARTITION"] == "main"


def test_a_variable_that_a_new_setup_line_sets_runs_its_tasks_again(tmp_path):
    def mesh():
        return os.environ.get("MESH", "coarse"), os.urandom(4)

    def run(**options):
        with farcall.Executor("slurm", journal=tmp_path / "run.farcall", **options) as ex:
            return ex.submit(mesh).result()

    before, after, again = run(), run(setup="export MESH=fine"), run(setup="export MESH=fine")
    assert (before[0], after[0]) == ("coarse", "fine") and again == after
