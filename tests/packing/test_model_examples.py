"""The examples compare every result with a local run, and print a line for each."""

import pytest

from support.processes import ROOT, run_python, run_script

RAY = {"RAY_USAGE_STATS_ENABLED": "0", "OMP_NUM_THREADS": "1"}


@pytest.mark.parametrize("words", [[], pytest.param(["--tune"], marks=[pytest.mark.engine, pytest.mark.slow])])
def test_calibrate_energyplus(words):
    pytest.importorskip("pyenergyplus")
    output = run_python(ROOT / "examples" / "calibrate_energyplus.py", *words, env=RAY).stdout
    assert output.count("96 values equal a local run") == 3
    assert output.count("error 0.000") == 1
    assert "best conductivity: 0.5" in output


@pytest.mark.engine
@pytest.mark.slow
def test_tune_xgboost():
    pytest.importorskip("xgboost")
    pytest.importorskip("ray.tune")
    output = run_python(ROOT / "examples" / "tune_xgboost.py", env=RAY).stdout
    assert output.count("model equals the local one byte for byte") == 2


@pytest.mark.engine
@pytest.mark.slow
def test_a_function_that_ray_caches_never_returns_the_previous_run(tmp_path):
    pytest.importorskip("pyenergyplus")
    pytest.importorskip("ray")
    source = """
        import farcall, ray
        from support.simulation import Simulation

        farcall.install()
        ray.init(num_cpus=1, include_dashboard=False)
        simulation, expected = Simulation(), Simulation().run()
        cached = ray.remote(lambda: simulation.run())
        assert ray.get(cached.remote()) == expected
        try:
            ray.get(cached.remote())
        except farcall.FarcallError as error:
            print("second task:", "already run" in str(error))
        by_argument = ray.remote(lambda simulation: simulation.run())
        assert ray.get([by_argument.remote(simulation) for _ in range(2)]) == [expected] * 2
    """
    done = run_script(tmp_path, source, env={**RAY, "PYTHONPATH": str(ROOT / "tests")})
    assert "second task: True" in done.stdout
