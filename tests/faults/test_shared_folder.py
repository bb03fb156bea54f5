"""Real jobs on a shared folder that is counted, fails calls or fills up."""

import subprocess
import sys

import pytest

import farcall

from support import file_calls, slurm
from support.processes import ROOT, write_script

pytestmark = slurm.MARKS


@pytest.fixture
def cluster(tmp_path_factory):
    with slurm.cluster(tmp_path_factory):
        yield


def test_a_quiet_job_makes_at_most_one_system_call_a_second(cluster, tmp_path):
    rates = file_calls.measure(tmp_path, seconds=26, idle_seconds=19, saving=True)
    assert 0 < rates["busy"].per_second <= 1 and 0 < rates["idle"].per_second <= 1, rates
    assert rates["busy"].calls < rates["saving"].calls <= rates["busy"].calls + 30, "only one checkpoint is due"
    assert 0 < rates["client"].per_second < 60, rates


# In jobs and their children, every other open or listing of anything but code fails.
FLAKY = """
    import errno, os, re, sys
    failed = set()
    def hiccup(event, args):
        path = str(args[0]) if event in ("open", "os.listdir") else ""
        if found := re.search("/farcall-[0-9a-f]+/(alive|blobs|bulletin|orders|replies|running)", path):
            failed.symmetric_difference_update([path])
            if path in failed:
                with open("hiccups", "a") as file:
                    print(found[1], file=file)
                raise OSError(errno.EIO, "Input/output error")
    sys.addaudithook(hiccup)
"""


def test_failed_opens_and_listings_stop_no_task(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_script(tmp_path, FLAKY, "hook/sitecustomize.py")

    def task(data):
        import time

        with open("starts", "a") as file:
            file.write("start\n")
        for step in range(15):
            farcall.checkpoint(step)
            time.sleep(0.1)
        return data[::-1]

    data = bytes(range(256)) * 20_000
    with farcall.Executor("slurm", setup="export PYTHONPATH=$PWD/hook", shared_folder="shared") as ex:
        farcall.wait([future := ex.submit(task, data)], 60)
        farcall.cancel(ex)
        assert future.result() == data[::-1]
    assert (tmp_path / "starts").read_text() == "start\n"
    assert {"blobs", "bulletin", "orders", "replies", "running"} <= set((tmp_path / "hiccups").read_text().split())


FILLING = """
    import os, subprocess, time, farcall
    subprocess.run("mkdir small && mount -t tmpfs -o size=40m none small", shell=True, check=True)

    def work():
        open("started", "w").close()
        while not os.path.exists("filled"):
            time.sleep(0.05)

    with farcall.Executor("slurm", workers=1, shared_folder="small", progress=False) as ex:
        future = ex.submit(work)
        while not os.path.exists("started"):
            time.sleep(0.05)
        while not future.done():  # Whatever is freed is taken again.
            subprocess.run("head -c 50M /dev/zero >> small/filler; touch filled", shell=True, stderr=subprocess.DEVNULL)
            time.sleep(0.1)
        print(repr(future.exception()))
"""


def test_a_full_folder_is_an_error_that_says_so(tmp_path):
    """The scheduler must see the small disk too, so it is started within the namespace for mounts."""
    command = ["unshare", "-m", sys.executable, ROOT / "scripts" / "with_slurm.py", sys.executable]
    done = subprocess.run([*command, write_script(tmp_path, FILLING)], cwd=tmp_path, capture_output=True, text=True)
    assert f"BackendError('the shared folder {tmp_path}/small is full" in done.stdout, done.stdout + done.stderr
