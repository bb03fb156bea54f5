"""A study that was recorded in format 3 resumes, and its edits still count. Where none is kept, one is recorded now."""

import ast
import shutil
import sys
from pathlib import Path

import pytest

import farcall

from support.processes import run_python

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="the kernel has watched its tasks")]

FORMATS = Path(__file__).with_name("formats")
ARCHIVE = "third-python{}.{}.tar.gz".format(*sys.version_info)


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    if (FORMATS / ARCHIVE).exists():
        return FORMATS / ARCHIVE
    run_python(FORMATS / "third.py", "--make", folder := tmp_path_factory.mktemp("third"))
    return folder / ARCHIVE


@pytest.fixture
def study(archive, tmp_path):
    """Gives the results that a resumed run must have."""
    shutil.unpack_archive(archive, tmp_path)
    shutil.copy(FORMATS / "third.py", tmp_path)
    recorded = ast.literal_eval((tmp_path / "printed.txt").read_text())
    (tmp_path / "printed.txt").unlink()
    assert recorded["checkpoints"] == ["0 was cut short"]
    return recorded | {"checkpoints": ["saved by 0"]}


def run_study(folder):
    done = run_python("-B", "third.py", cwd=folder)
    return ast.literal_eval(done.stdout), done.stderr


def test_it_is_read_whole_reruns_nothing_and_goes_on_from_its_checkpoint(tmp_path, study):
    rows = farcall.records(tmp_path / "run.farcall", "simulate")
    assert {row["size"]: row["result.0"] for row in rows} == {size: 3 * size for size in range(4)}
    assert run_study(tmp_path) == (study, "")


def test_edits_still_count(tmp_path, study):
    (tmp_path / "inputs" / "b.txt").write_text("30")
    (tmp_path / "absent").touch()
    (tmp_path / "by_tool.out").unlink()
    (tmp_path / "comment.txt").write_text("third")
    edited, _ = run_study(tmp_path)
    assert edited["inputs"][1].startswith("('30', ") and ", True, '3', " in edited["looks"][0]
    assert (tmp_path / "by_tool.out").read_text() == "made\n"
    for name in "spared", "in place", "concurrent", "ranks":
        assert edited[name] == study[name]
