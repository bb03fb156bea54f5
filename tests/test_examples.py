import ast
import contextlib
import re
import shutil

import pytest

from support import slurm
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


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("local", marks=pytest.mark.slow),
        pytest.param("dask", marks=[pytest.mark.engine, pytest.mark.large]),
        pytest.param("slurm", marks=slurm.MARKS),
    ],
)
def test_the_campaign_reruns_what_is_needed(tmp_path, tmp_path_factory, backend):
    folder = shutil.copytree(ROOT / "examples" / "campaign", tmp_path / "campaign")
    cases = ["medium", "thick", "thin"]

    def check(losses):
        """Return the cases that were solved, and those that were analysed."""
        done = run_python("campaign.py", cwd=folder, env={"FARCALL_BACKEND": backend})
        assert ast.literal_eval(done.stdout.splitlines()[-1]) == dict(zip(cases, losses, strict=True))
        return [sorted(re.findall(rf"{verb} (\w+)", done.stdout)) for verb in ("solving", "analysing")]

    def edit(name, old, new):
        (folder / name).write_text((folder / name).read_text().replace(old, new))

    with slurm.cluster(tmp_path_factory) if backend == "slurm" else contextlib.nullcontext():
        assert check([80, 40, 160]) == [cases, cases]
        assert check([80, 40, 160]) == [[], []]
        edit("cases/thin.in", "0.1", "0.5")
        assert check([80, 40, 32])[0] == ["thin"]
        edit("cases/thin.in", "0.5", "0.1")
        assert check([80, 40, 160])[0] == ["thin"]
        assert check([80, 40, 160]) == [[], []]
        edit("materials.inc", "0.8", "0.4")
        assert check([40, 20, 80]) == [cases, cases]
        edit("solver", "20 *", "80 *")
        assert check([160, 80, 320]) == [cases, cases]
        (folder / "out" / "thick.h5").unlink()
        assert "thick" in check([160, 80, 320])[0]
        edit("campaign.py", "stem, float(", "stem, -float(")
        assert check([-160, -80, -320]) == [[], cases]
        shutil.rmtree(folder / "out")
        assert check([-160, -80, -320]) == [cases, []]
