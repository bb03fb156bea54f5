"""What a `module load` changes counts in a journal, whether the shell does it or a job's `setup`."""

import os
import subprocess

import pytest

from support.processes import run_script

pytestmark = pytest.mark.slow


def test_another_library_on_the_loaders_path_runs_its_tasks_again(tmp_path, monkeypatch):
    source = """
    import ctypes, os, farcall
    def version():
        return ctypes.CDLL("libmat" + ".so").version(), os.urandom(4).hex()
    with farcall.Executor(workers=1, journal="job.farcall") as ex:
        print(*ex.submit(version).result())
    """
    for number in 1, 2:
        (folder := tmp_path / f"v{number}").mkdir()
        command = "gcc", "-shared", "-o", folder / "libmat.so", "-xc", "-"
        subprocess.run(command, input=f"int version() {{ return {number}; }}", text=True, check=True)
    outputs = []
    for number in 1, 1, 2:
        monkeypatch.setenv("LD_LIBRARY_PATH", os.fspath(tmp_path / f"v{number}"))
        outputs.append(run_script(tmp_path, source).stdout)
    assert outputs[0] == outputs[1] and [output[0] for output in outputs] == ["1", "1", "2"]
