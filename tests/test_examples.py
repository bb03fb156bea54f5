import pytest

from support.engines import LOCAL_DASK_RAY, backend_url, engine
from support.processes import ROOT, run_python


def run_example(name, backend, *args):
    with backend_url(backend) as url:
        return run_python(ROOT / "examples" / name, *args, env={"FARCALL_BACKEND": url}).stdout


@pytest.mark.parametrize("backend", LOCAL_DASK_RAY)
def test_the_matern_matrix_equals_scipys(backend):
    pytest.importorskip("numba")
    assert "600 x 600" in run_example("matern.py", backend)


@pytest.mark.parametrize("backend", [*LOCAL_DASK_RAY, pytest.param("hyperqueue", marks=engine)])
def test_the_eight_sets(backend):
    checksum = sum(key + 2 for key in range(1000)) + sum(6 * key + 34 for key in range(3000))
    assert run_example("eight_sets.py", backend, 20_000) == f"20000 tasks, checksum {checksum}\n"
