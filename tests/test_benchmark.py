import pytest

from support.processes import ROOT, run_python

GROUPS = "local", "journal", "dask", "ray", "hyperqueue", "dispy", "packing", "starting", "growth", "feeding"


@pytest.mark.slow
@pytest.mark.engine
@pytest.mark.timeout(400)
def test_the_benchmark_runs_at_a_tiny_size():
    for module in "joblib", "distributed", "ray", "hyperqueue", "dispy":
        pytest.importorskip(module)
    table = run_python(ROOT / "benchmarks" / "bench.py", "--scale=0.001", "--runs=1", *GROUPS, timeout=390).stdout
    for subject in "local", "Journal", "resume", "Dask", "Ray", "HyperQueue", "dispy", "cloudpickle", "simulated":
        assert subject in table
