"""From a client, through sshd, to SLURM, on a host with no farcall, no NumPy, no index and no view of the client."""

import re
import subprocess
import sys
import time

import pytest

from farcall import read_journal

from support import slurm, sshd
from support.commands import farcall, read_until, start_farcall, status_of
from support.processes import ROOT, wait_until, write_script

pytestmark = [*sshd.MARKS, *slurm.MARKS]

MANUAL = ROOT / "docs" / "remote.md"
JOB = """
    import os, time, farcall, lab

    def simulate(seed, folder):
        print("simulating", seed)
        while seed >= 2 and not os.path.exists(f"{folder}/go"):
            time.sleep(0.1)
        with open(f"{folder}/ran", "a") as file:
            file.write(f"{seed} ")
        return lab.model(seed), "SLURM_JOB_ID" in os.environ

    with farcall.Executor(workers=1) as ex:
        results = [ex.submit(simulate, seed, os.getcwd()).result() for seed in range(4)]
    print("total", sum(value for value, _ in results))
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    with sshd.site(tmp_path_factory, "with_slurm.py") as home:
        yield home


def test_detach_lose_the_connection_follow_and_fetch(tmp_path, home):
    for module in "numpy", "farcall":
        assert subprocess.run(["ssh", "site", f"python3 -c 'import {module}'"], capture_output=True).returncode
    write_script(tmp_path, JOB, "job.py")
    write_script(tmp_path, "import numpy\ndef model(seed): return float(numpy.arange(seed + 2).sum())", "lab.py")
    started = farcall("run", "--on", "site", "--detach", "--backend", "slurm", "job.py", cwd=tmp_path)
    address = started.stdout.splitlines()[-1]
    with start_farcall("logs", "--follow", address) as follower:
        read_until(follower.stdout, "simulating 2")
        sshd.kill_connection(follower)
    wait_until(lambda: "in simulate" in farcall("stack", address).stdout)
    assert status_of(address)["state"] == "running"
    (sshd.mirror_of(tmp_path, home) / "go").touch()
    assert "total 20.0" in farcall("logs", "--follow", address).stdout
    farcall("fetch", address, cwd=tmp_path)
    assert list(read_journal(tmp_path / "job.farcall")["simulate"].values()) == [(n, True) for n in (1, 3, 6, 10)]
    assert not slurm.jobs()


def test_the_manuals_recipe_requeues_the_script_and_resumes_it(tmp_path, home):
    (recipe,) = re.findall(r"^```sh\n(#!/bin/bash\n#SBATCH.*?)^```", MANUAL.read_text(), re.DOTALL | re.MULTILINE)
    write_script(tmp_path, JOB, "job.py")
    write_script(tmp_path, "def model(seed): return seed", "lab.py")
    (tmp_path / "job.sh").write_text(recipe.replace("farcall run", f"{sys.executable} -m farcall run"))
    job = subprocess.check_output(["sbatch", "--parsable", "--output=out", "job.sh"], cwd=tmp_path, text=True).strip()

    def output():
        return (tmp_path / "out").read_text() if (tmp_path / "out").exists() else ""

    def is_requeued():
        time.sleep(0.5)
        return subprocess.check_output(["squeue", "-h", "-j", job, "-o", "%T"], text=True).strip() == "PENDING"

    wait_until(lambda: "simulating 2" in output(), 60)
    subprocess.run(["scancel", "--batch", "--signal=USR1", job], check=True)  # As SLURM does before the time limit.
    wait_until(is_requeued, 60)
    # A node refuses a job that starts in the second in which it was stopped.
    stopped_at = int(time.time())
    wait_until(lambda: int(time.time()) > stopped_at)
    (tmp_path / "go").touch()
    subprocess.run(["scontrol", "update", f"JobId={job}", "StartTime=now"], check=True)
    wait_until(lambda: "total 6" in output(), 90)
    assert (tmp_path / "ran").read_text() == "0 1 2 3 "
