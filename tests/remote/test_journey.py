"""From a client, through sshd, to SLURM, on a host with no farcall, no NumPy, no index and no view of the client."""

import subprocess

import psutil
import pytest

from farcall import read_journal

from support import slurm, sshd
from support.commands import farcall, read_until, start_farcall, status_of
from support.processes import wait_until, write_script

pytestmark = [*sshd.MARKS, *slurm.MARKS]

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


def test_a_site_runs_the_script_as_a_job_by_default_and_keeps_no_process(tmp_path, home):
    write_script(tmp_path, JOB + '    print("in a job:", "SLURM_JOB_ID" in os.environ)', "job.py")
    write_script(tmp_path, "def model(seed): return seed", "lab.py")
    write_script(tmp_path, '[physics]\nhost = "site"\nbackend = "slurm"\nas_job = true', "farcall.toml")
    address = farcall("run", "--on", "physics", "--detach", "job.py", cwd=tmp_path).stdout.splitlines()[-1]
    wait_until(lambda: status_of(address)["done"] == 2, 60)
    mirror = sshd.mirror_of(tmp_path, home)
    there = [each for each in psutil.process_iter(["cwd", "environ"]) if each.info["cwd"] == str(mirror)]
    assert there and all("SLURM_JOB_ID" in each.info["environ"] for each in there)
    (mirror / "go").touch()
    assert "total 6\nin a job: True" in farcall("logs", "--follow", address).stdout
    wait_until(lambda: not slurm.jobs())


@pytest.mark.large
def test_a_study_goes_between_home_and_slurm_and_computes_no_task_twice(tmp_path, home):
    source = """
        import sys, farcall, numpy

        def simulate(seed):
            print("simulating", seed)
            numpy.save(f"{seed}.npy", numpy.arange(seed + 2))
            return seed

        def total(seed):
            print("simulating", f"{seed}b")
            return int(numpy.load(f"{seed}.npy").sum())

        with farcall.Executor(workers=1, journal="job.farcall") as ex:
            print("sum", sum(ex.array(total, ex.array(simulate, range(int(sys.argv[1])))).results()))
    """
    write_script(tmp_path, source, "job.py")
    cluster = "--on", "site", "--backend", "slurm"
    for seed, (where, expected) in enumerate([((), 1), (cluster, 4), ((), 10), (cluster, 20)]):
        done = farcall("run", *where, "job.py", seed + 1, cwd=tmp_path)
        assert done.stdout.splitlines() == [f"simulating {seed}", f"simulating {seed}b", f"sum {expected}"], done.stderr
        if seed == 1:
            farcall("fetch", "--outputs", f"site:{sshd.mirror_of(tmp_path, home)}/job.farcall", cwd=tmp_path)
