"""SLURM with the rules of real sites. A plugin of the controller applies them, and the account picks the site."""

import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest

import farcall

from support import slurm
from support.commands import status_of
from support.processes import wait_until
from support.slurm import own_limit

pytestmark = slurm.MARKS

RULES = """
function slurm_job_submit(job, partitions, uid)
    local site, has_time = job.account, job.time_limit ~= slurm.NO_VAL
    local has_memory = job.min_mem_per_node ~= nil or job.min_mem_per_cpu ~= nil
    local has_gres = job.tres_per_node ~= nil
    if site == "frontera" and (not has_time or has_memory or job.array_inx ~= nil) then return slurm.ERROR end
    if site == "stampede3" and (not has_time or has_memory or has_gres) then return slurm.ERROR end
    if site == "by_cpu" and job.min_mem_per_node ~= nil then return slurm.ERROR end
    if site == "defaulting" and not has_time then job.time_limit = 30 end
    if site == "clamping" and job.time_limit > 30 then job.time_limit = 30 end
    if site == "alliance" then
        if job.time_limit > 1440 then return slurm.ERROR end
        job.partition = job.time_limit <= 180 and "three_hours" or "day"
    end
    return slurm.SUCCESS
end
function slurm_job_modify(job, record, partitions, uid) return slurm.SUCCESS end
"""


@pytest.fixture(scope="module", autouse=True)
def shared(tmp_path_factory):
    with slurm.cluster(tmp_path_factory) as folder:
        Path(os.environ["SLURM_CONF"]).with_name("job_submit.lua").write_text(RULES)
        slurm.configure(
            "JobSubmitPlugins=lua",
            "PartitionName=whole Nodes=one OverSubscribe=EXCLUSIVE",
            "PartitionName=mixed Nodes=ALL OverSubscribe=EXCLUSIVE",
            "PartitionName=three_hours Nodes=one MaxTime=180",
            "PartitionName=day Nodes=one MaxTime=1-0",
        )
        yield folder


def variable(name):
    return os.environ.get(name)


def jobs_that_meet(ex, count, folder):
    """Run tasks that wait for each other, and give the id of each one's job with its devices."""

    def meet(number):
        (folder / f"here{number}").touch()
        while len(list(folder.glob("here*"))) < count:
            time.sleep(0.1)
        return os.environ["SLURM_JOB_ID"], {k: v for k, v in os.environ.items() if k.endswith("_VISIBLE_DEVICES")}

    return list(ex.array(meet, range(count)).results(60))


@pytest.mark.parametrize(
    ("options", "duration", "limit"),
    [
        ({}, None, "4:00:00"),
        ({"partition": "three_hours"}, None, "3:00:00"),
        ({}, "10m", "19:00"),
        ({"idle": "20m"}, "10m", "38:00"),
        ({"account": "defaulting"}, "2h", "3:04:00"),
        ({"account": "alliance"}, "20h", "1-00:00:00"),
    ],
)
def test_a_job_states_a_time_that_fits_its_tasks_and_the_site(options, duration, limit):
    with farcall.Executor("slurm", **options) as ex:
        assert ex.options(duration=duration).submit(own_limit).result(60) == limit


def test_where_the_time_chooses_the_partition_only_what_fits_none_is_refused():
    with farcall.Executor("slurm", account="alliance") as ex:
        assert ex.options(duration="1h").submit(variable, "SLURM_JOB_PARTITION").result(60) == "three_hours"
        assert ex.options(duration="5h").submit(variable, "SLURM_JOB_PARTITION").result(60) == "day"
        with pytest.raises(farcall.ResourceError, match="can never fit a job of 86400 s"):
            ex.options(duration="25h").submit(abs, 1)


def test_no_task_starts_in_a_job_that_the_site_has_made_too_short(tmp_path):
    with farcall.Executor("slurm", account="clamping") as ex:
        error = ex.options(duration="2h").submit((tmp_path / "ran").touch).exception(60)
        assert "can never fit a job of 1800 s" in str(error) and not (tmp_path / "ran").exists()
        assert ex.options(duration="25m").submit(own_limit).result(60) == "30:00"


def test_a_job_goes_by_the_end_that_newer_versions_tell_it(tmp_path):
    first_ends_soon = f"if mkdir {tmp_path}/first; then export SLURM_JOB_END_TIME=$(($(date +%s) + 600)); fi"
    with farcall.Executor("slurm", setup=first_ends_soon) as ex:
        assert ex.options(duration="1h").submit(variable, "SLURM_JOB_END_TIME").result(60) is None


def test_a_site_without_arrays_or_memory_options(tmp_path):
    with farcall.Executor("slurm", account="frontera") as ex:
        seen = jobs_that_meet(ex.options(resources={"memory": "900 MiB"}), 3, tmp_path)
        assert len({job for job, _ in seen}) == 3
        # Each CPU brings 500 MiB.
        assert ex.options(resources={"memory": "900 MiB"}).submit(variable, "SLURM_CPUS_ON_NODE").result(60) == "2"
        with pytest.raises(farcall.ResourceError):
            ex.options(resources={"memory": "20 GiB"}).submit(abs, 1).result(60)


def test_a_site_that_takes_memory_only_by_the_cpu():
    with farcall.Executor("slurm", account="by_cpu") as ex:
        task = ex.options(resources={"CPU": 2, "memory": "4 GiB"}).submit(variable, "SLURM_MEM_PER_CPU")
        assert task.result(60) == "2048"


def test_a_site_without_gres_shares_out_the_devices_of_whole_nodes(tmp_path):
    with farcall.Executor("slurm://whole", account="stampede3") as ex:
        seen = jobs_that_meet(ex.options(resources={"GPU": 1, "memory": "1 GiB"}), 2, tmp_path)
    assert len({job for job, _ in seen}) == 1
    assert sorted(devices["CUDA_VISIBLE_DEVICES"] for _, devices in seen) == ["0", "1"]


@pytest.mark.parametrize("partition", ["main", "mixed"])
def test_gres_is_not_left_out_on_shared_nodes_or_where_one_lacks_the_devices(partition):
    with (
        farcall.Executor("slurm", partition=partition, account="stampede3") as ex,
        pytest.raises(farcall.ResourceError),
    ):
        ex.options(resources={"GPU": 1}).submit(abs, 1).result(60)


def test_at_tacc_jobs_stay_out_of_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TACC_SYSTEM", "frontera")
    monkeypatch.setenv("SCRATCH", str(tmp_path))
    with farcall.Executor("slurm://whole", account="frontera") as ex:
        assert ex.submit(lambda: farcall.__file__).result(60).startswith(str(tmp_path))


def test_amd_devices_are_shared_out(tmp_path):
    amd = "export ROCR_VISIBLE_DEVICES=4,6; unset CUDA_VISIBLE_DEVICES GPU_DEVICE_ORDINAL"
    with farcall.Executor("slurm://whole", setup=amd) as ex:
        seen = jobs_that_meet(ex.options(resources={"GPU": 1}), 2, tmp_path)
    assert sorted(str(devices) for _, devices in seen) == [str({"ROCR_VISIBLE_DEVICES": number}) for number in "46"]


def test_cpus_per_gpu_is_raised_for_jobs_with_gpus_and_left_out_for_others():
    with farcall.Executor("slurm", sbatch="--cpus-per-gpu=2") as ex:
        requests = {"GPU": 1}, {"GPU": 1, "CPU": 3}, {"CPU": 3}
        futures = [ex.options(resources=request).submit(variable, "SLURM_CPUS_ON_NODE") for request in requests]
        assert [future.result(60) for future in futures] == ["2", "3", "3"]


def test_a_slow_queue_gets_the_whole_nodes_that_the_work_fills_and_a_job_for_each_long_task(tmp_path, monkeypatch):
    # From version 26.05, `sinfo` does not say that a partition gives whole nodes.
    slurm.intercept(monkeypatch, tmp_path, "sinfo", f'{shutil.which("sinfo")} "$@" | sed s/EXCLUSIVE/NO/; exit')
    with farcall.Executor("slurm://whole", sbatch="--hold") as whole, farcall.Executor("slurm", sbatch="--hold") as ex:
        try:
            whole.options(duration="1h").array(abs, range(9))
            ex.array(time.sleep, [3600] * 30)
            wait_until(lambda: slurm.limits().count("4:00:00") == 30)
            assert slurm.limits().count("1:34:00") == 2
        finally:
            farcall.cancel(whole)
            farcall.cancel(ex)


def test_a_request_that_was_taken_before_is_tried_again_whatever_the_refusal_says(tmp_path, monkeypatch):
    second = (
        f'case "$*" in --parsable*) [ -e {tmp_path}/hasty ] && rm {tmp_path}/hasty && echo "Slow down!" && exit 1; esac'
    )
    slurm.intercept(monkeypatch, tmp_path, "sbatch", second)
    with farcall.Executor("slurm", idle=0) as ex:
        ex.submit(abs, -1).result(60)
        wait_until(lambda: not slurm.jobs())
        (tmp_path / "hasty").touch()
        assert ex.submit(abs, -2).result(60) == 2 and not (tmp_path / "hasty").exists()


def test_drained_nodes_are_waited_for_but_not_for_what_they_could_never_hold(tmp_path):
    subprocess.run(["scontrol", "update", "nodename=one", "state=drain", "reason=reboot"], check=True)
    with farcall.Executor("slurm", journal=tmp_path / "run.farcall") as ex:
        try:
            future = ex.submit(abs, -1)
            with pytest.raises(farcall.ResourceError):
                ex.options(resources={"GPU": 3}).submit(abs, 1).result(20)
            wait_until(lambda: re.search("is pending: .*(DRAINED|NotAvail)", str(status_of(tmp_path / "run.farcall"))))
        finally:
            subprocess.run(["scontrol", "update", "nodename=one", "state=resume"], check=True)
        assert future.result(60) == 1


def test_a_controller_with_arrays_switched_off(tmp_path):
    slurm.configure("MaxArraySize=0")
    with farcall.Executor("slurm") as ex:
        assert len({job for job, _ in jobs_that_meet(ex, 3, tmp_path)}) == 3
