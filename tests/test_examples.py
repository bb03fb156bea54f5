import ast
import re
import shutil

import pytest

from support.engines import backend_url, engine
from support.processes import ROOT, run_python


def on_engines(*names):
    return [pytest.param(name, marks=[engine, pytest.mark.slow]) for name in names]


def run_example(name, backend, *args):
    with backend_url(backend) as url:
        return run_python(ROOT / "examples" / name, *args, env={"FARCALL_BACKEND": url}).stdout


@pytest.mark.parametrize("backend", ["local", *on_engines("dask", "ray")])
def test_the_matern_matrix_equals_scipys(backend):
    pytest.importorskip("numba")
    assert "600 x 600" in run_example("matern.py", backend)


@pytest.mark.parametrize("backend", ["local", *on_engines("dask", "ray", "hyperqueue")])
def test_the_eight_sets(backend):
    checksum = sum(key + 2 for key in range(1000)) + sum(6 * key + 34 for key in range(3000))
    assert run_example("eight_sets.py", backend, 20_000) == f"20000 tasks, checksum {checksum}\n"


def test_the_campaign_reruns_exactly_what_is_needed(tmp_path):
    folder = shutil.copytree(ROOT / "examples" / "campaign", tmp_path / "campaign")
    cases = ["medium", "thick", "thin"]

    def check(solved, losses, analysed=None):
        done = run_python("campaign.py", cwd=folder)
        ran = [sorted(re.findall(rf"{verb} (\w+)", done.stdout)) for verb in ("solving", "analysing")]
        assert ran == [solved, analysed or solved]
        assert ast.literal_eval(done.stdout.splitlines()[-1]) == dict(zip(cases, losses, strict=True))

    def edit(name, old, new):
        (folder / name).write_text((folder / name).read_text().replace(old, new))

    check(cases, [80, 40, 160])
    check([], [80, 40, 160])
    edit("cases/thin.in", "0.1", "0.5")
    check(["thin"], [80, 40, 32])
    edit("cases/thin.in", "0.5", "0.1")
    check(["thin"], [80, 40, 160])
    edit("solver", "16", "32")
    check(cases, [160, 80, 320])
    (folder / "out" / "thick.txt").unlink()
    check(["thick"], [160, 80, 320])
    edit("campaign.py", "float(", "-float(")
    check([], [-160, -80, -320], cases)
    shutil.rmtree(folder / "out")
    check(cases, [-160, -80, -320])
