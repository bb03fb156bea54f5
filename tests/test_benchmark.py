import pytest

from support import slurm
from support.processes import ROOT, run_python

GROUPS = "shapes", "local", "journal", "service", "dask", "ray", "hyperqueue", "dispy"
CLIENT_GROUPS = "packing", "starting", "growth", "feeding"


@pytest.mark.large
@pytest.mark.engine
@pytest.mark.timeout(600)
def test_the_benchmark_runs_at_a_tiny_size():
    for module in "joblib", "distributed", "ray", "hyperqueue", "dispy":
        pytest.importorskip(module)
    groups = *GROUPS, *CLIENT_GROUPS
    table = run_python(ROOT / "benchmarks" / "bench.py", "--scale=0.001", "--runs=1", *groups, timeout=590).stdout
    for subject in (
        "optimiser",
        "global dict",
        "local",
        "Journal",
        "resume",
        "asyncio",
        "Dask",
        "Ray",
        "HyperQueue",
        "dispy",
        "cloudpickle",
        "simulated",
    ):
        assert subject in table


@pytest.mark.engine
@pytest.mark.root
@slurm.MARKS[-1]
def test_an_optimisers_rounds_run_at_a_tiny_size():
    pytest.importorskip("dask_jobqueue")
    table = run_python(ROOT / "benchmarks" / "bench.py", "--scale=0.001", "rounds", timeout=170).stdout
    assert table.count("| dask-jobqueue |") == 4
