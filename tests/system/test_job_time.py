"""Reading squeue's answer."""

import pytest

from farcall.system.job_time import job_time


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("7 0:48 1:00", (48, 60)),
        ("7 59:01 2:00:00", (3541, 7200)),
        ("8 1:00 1:00\n7 1-00:00:05 2-00:00:00", (86405, 172800)),
        ("7 UNLIMITED UNLIMITED", None),
        ("7 INVALID 1:00", None),
        ("", None),
    ],
)
def test_the_time_left_and_the_limit(tmp_path, monkeypatch, answer, expected):
    (tmp_path / "squeue").write_text(f"#!/bin/sh\necho '{answer}'\n")
    (tmp_path / "squeue").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert job_time() == expected
