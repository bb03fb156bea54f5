"""A worker that runs out of file descriptors, and a standard output that is full or is not text."""

import os
import subprocess
import sys

import pytest

from support.processes import run_script, write_script

pytestmark = pytest.mark.slow


def test_descriptors_that_earlier_tasks_leaked_fail_no_task(tmp_path):
    source = """
        import os, resource, farcall
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

        def leak(count, size):
            for _ in range(count):
                os.open(os.devnull, os.O_RDONLY)
            return bytes(size)

        with farcall.Executor(workers=1, progress=False) as ex:
            for size in 1, 4 << 20:
                assert list(ex.array(len, ex.array(leak, [1] * 60, [size] * 60)).results()) == [size] * 60
            assert "Too many open files" in str(ex.submit(leak, 100, 1).exception())
            assert ex.submit(leak, 1, 1).result() == bytes(1)
    """
    run_script(tmp_path, source)


def printing(tmp_path, stdout):
    source = """
        import sys, farcall
        with farcall.Executor(workers=1, progress=False, journal="job.farcall") as ex:
            ex.submit(lambda: sys.stdout.buffer.write(b"Z\\xfcrich,\\xc3\\xa9\\n")).result()
    """
    command = [sys.executable, write_script(tmp_path, source)]
    return subprocess.run(command, cwd=tmp_path, stdout=stdout, stderr=subprocess.PIPE, timeout=60)


def test_standard_output_keeps_its_bytes(tmp_path):
    done = printing(tmp_path, subprocess.PIPE)
    assert (done.returncode, done.stdout) == (0, b"Z\xfcrich,\xc3\xa9\n")


def test_rows_that_cannot_be_written_are_an_error(tmp_path):
    with open("/dev/full", "wb") as full:
        done = printing(tmp_path, full)
    assert done.returncode and b"cannot write what tasks print" in done.stderr and b"No space" in done.stderr


def test_a_reader_that_has_had_enough_is_no_error(tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        assert b"farcall" not in printing(tmp_path, pipe).stderr
