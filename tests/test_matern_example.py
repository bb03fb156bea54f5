import pytest

from support.processes import ROOT, run_python


def test_matern_example_equals_scipy_on_local_processes():
    pytest.importorskip("numba")
    pytest.importorskip("scipy")
    output = run_python(ROOT / "examples" / "matern.py", env={"FARCALL_BACKEND": "local"}).stdout
    assert "600 x 600 Matérn covariance in 16 blocks equals scipy.special" in output
    assert float(output.rpartition(":")[2]) < 1e-12
