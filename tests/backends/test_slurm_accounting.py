"""SLURM with a real slurmdbd, which enforces the limits of accounts and of a QOS."""

import shutil
import subprocess
import time

import pytest

import farcall

from support import slurm
from support.commands import status_of
from support.processes import wait_until

pytestmark = [*slurm.MARKS, pytest.mark.skipif(not shutil.which("slurmdbd"), reason="needs slurmdbd and MariaDB")]

SITE = """
    add qos small MaxWall=50 MaxTRESPerUser=cpu=4 MaxSubmitJobsPerUser=3
    add qos strict MaxWall=50 MaxTRESPerUser=cpu=4 Flags=DenyOnLimit
    add account physics
    add account spent GrpSubmitJobs=0
    add user root account=physics qos=small,strict defaultqos=small
    add user root account=spent
    modify user root account=root set MaxSubmitJobs=0
"""


@pytest.fixture(scope="module", autouse=True)
def shared(tmp_path_factory):
    with slurm.cluster(tmp_path_factory, "--accounting") as folder:
        for line in SITE.strip().splitlines():
            subprocess.run(["sacctmgr", "--immediate", *line.split()], check=True)
        yield folder


@pytest.mark.parametrize("qos", ["small", "strict"])
def test_jobs_keep_to_a_qos_and_what_never_could_is_refused(qos):
    with farcall.Executor("slurm", account="physics", sbatch=f"--qos={qos}") as ex:
        limits = ex.array(lambda _: time.sleep(1) or slurm.own_limit(), range(8))
        assert set(limits.results(90)) == {"50:00"}
        with pytest.raises(farcall.ResourceError, match=r"can never fit a job of 3000 s.*QOSMaxWall"):
            ex.options(duration="1h").submit(abs, 1).result(60)
        with pytest.raises(farcall.ResourceError, match="QOSMaxCpuPerUserLimit"):
            ex.options(resources={"CPU": 6}).submit(abs, 1).result(60)
    assert not slurm.jobs()


def test_a_job_that_only_waits_for_the_users_other_jobs_is_not_refused(tmp_path):
    command = ["sbatch", "--parsable", "-A", "physics", "-c3", "-t5", "-o", "/dev/null", "--wrap=sleep 300"]
    other = subprocess.check_output(command, text=True).strip()
    with farcall.Executor("slurm", account="physics", time="10m", journal=tmp_path / "run.farcall") as ex:
        future = ex.options(resources={"CPU": 2}).submit(abs, -1)
        try:
            wait_until(lambda: "QOSMaxCpuPerUserLimit" in str(status_of(tmp_path / "run.farcall")))
        finally:
            subprocess.run(["scancel", other], check=True)
        assert future.result(60) == 1


@pytest.mark.parametrize(("account", "words"), [(None, "AssocMaxSubmitJobLimit"), ("spent", "AssocGrpSubmitJobsLimit")])
def test_an_account_that_may_submit_nothing_is_an_error_within_a_minute(account, words):
    with (
        pytest.raises(farcall.BackendError, match=f"account=.*{words}"),
        farcall.Executor("slurm", account=account) as ex,
    ):
        ex.submit(abs, 1).result(60)


def test_all_commands_go_to_the_cluster_that_sbatch_is_sent_to(tmp_path, monkeypatch):
    monkeypatch.setenv("SBATCH_CLUSTERS", "throwaway")
    for name in "squeue", "scancel":
        slurm.intercept(monkeypatch, tmp_path, name, f'echo "$SLURM_CLUSTERS" >> {tmp_path}/{name}')
    with farcall.Executor("slurm", account="physics", sbatch="--hold") as ex:
        ex.submit(abs, -1)
        wait_until((tmp_path / "squeue").exists)
        farcall.cancel(ex)
    assert {line for name in ("squeue", "scancel") for line in (tmp_path / name).read_text().splitlines()} == {
        "throwaway"
    }
    assert not slurm.jobs()
