"""What each system does in its own way, in freshly started programs. `make test-windows` runs these too."""

import os
import subprocess
import sys

import pytest

from farcall import Executor
from farcall.system.files import atomic_write, link_or_copy
from farcall.system.processes import has_ended

from support.commands import GATED_JOB, farcall, status_of
from support.processes import run_script, wait_until, write_script


def test_workers_their_children_and_the_scratch_folder_end_with_a_killed_client(tmp_path):
    source = """
        import os, re, subprocess, sys, farcall

        def hang():
            sleeper = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"])
            with open("pids", "w") as file:
                print(os.getpid(), sleeper.pid, file=file)
            re.match("(a*)*b", "a" * 100)

        farcall.Executor(workers=1).submit(hang).result()
    """
    (scratch := tmp_path / "scratch").mkdir()
    env = os.environ | {"FARCALL_SCRATCH": str(scratch)}
    with subprocess.Popen([sys.executable, write_script(tmp_path, source)], cwd=tmp_path, env=env) as client:
        try:
            pids = wait_until(lambda: (tmp_path / "pids").exists() and (tmp_path / "pids").read_text().split(), 60)
            assert os.listdir(scratch) and not any(has_ended(int(pid)) for pid in pids)
        finally:
            client.kill()
    wait_until(lambda: all(has_ended(int(pid)) for pid in pids) and not os.listdir(scratch))


def test_a_detached_run_can_be_read_stopped_and_resumed(tmp_path):
    write_script(tmp_path, GATED_JOB)
    journal = farcall("run", "--detach", "script.py", cwd=tmp_path).stdout.strip()
    wait_until(lambda: status_of(journal)["done"] == 2, 60)
    farcall("cancel", journal)
    assert status_of(journal)["state"] == "interrupted"
    (tmp_path / "go").mkdir()  # A new file would be a change that tasks which are not watched may have read.
    assert "results [0, 1, 4, 9]" in farcall("run", "--journal", journal, "script.py", cwd=tmp_path).stdout
    assert (tmp_path / "ran").read_text().split() == ["0", "1", "2", "3"]
    assert "script.py" in farcall("report", journal, "-o", "-").stdout


def test_install_joblib_progress_and_mapped_values(tmp_path):
    for library in "joblib", "numpy":
        pytest.importorskip(library)
    source = """
        import ctypes, multiprocessing, joblib, numpy, farcall, farcall.integrations.joblib

        def first(pointer):
            return pointer[0]

        if __name__ == "__main__":
            farcall.install()
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(first, [ctypes.pointer(ctypes.c_int(7))]))
            with farcall.Executor(workers=1, progress=True) as ex:
                with joblib.parallel_config(backend="farcall", executor=ex):
                    print(joblib.Parallel(2)(joblib.delayed(abs)(n) for n in (-1, -2)))
                add = lambda n, data: (numpy.add(data, n, out=data).sum().item(), data.flags.owndata)
                print(list(ex.options(name="adding").array(add, [1, 2], data=numpy.zeros(10**6)).results()))
    """
    done = run_script(tmp_path, source)
    assert done.stdout == "7\n[1, 2]\n[(1000000.0, False), (2000000.0, False)]\n"
    assert "adding" in done.stderr


def test_all_that_a_task_printed_comes_with_its_result(capsys):
    with Executor(workers=1, progress=False) as ex:
        for n in range(1000):
            lines = [str(n)] * (20_000 if n % 500 == 99 else 1)
            ex.options(name=f"task {n}").submit(print, "\n".join(lines)).result(60)
            printed = capsys.readouterr().out.splitlines()
            assert printed == lines


def test_a_file_is_replaced_whole_or_not_at_all_and_no_draft_stays(tmp_path):
    path = tmp_path / "result"
    path.write_text("old")
    with pytest.raises(ZeroDivisionError), atomic_write(path) as draft:
        draft.write_text("half")
        raise ZeroDivisionError
    assert (path.read_text(), os.listdir(tmp_path)) == ("old", ["result"])
    with atomic_write(path) as draft:
        draft.write_text("new")
        assert path.read_text() == "old"
    assert (path.read_text(), os.listdir(tmp_path)) == ("new", ["result"])
    with atomic_write(path) as draft:
        link_or_copy(path, draft)
    assert (path.read_text(), os.listdir(tmp_path)) == ("new", ["result"])
