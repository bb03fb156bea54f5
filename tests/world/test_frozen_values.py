"""Numba freezes globals when it compiles. A task has those that a plain call would have, or is refused."""

import pytest

from support.processes import run_script

pytest.importorskip("numba")
pytestmark = pytest.mark.slow

CONFIG = "import numpy\nSCALE, GRID, OTHER = 1, numpy.ones(2), 1"
SIM = """
    import config, numba
    from numba.extending import register_jitable
    OFFSET = 0
    @register_jitable
    def helper(): return config.GRID[0]
    @numba.njit
    def lazy(x): return x * config.SCALE + OFFSET + helper()
    @numba.njit("int64(int64)")
    def eager(x): return x * config.SCALE
    @numba.njit
    def unrelated(x): return x + 1
    def task(x): return lazy(x)
"""


def test_workers_compile_again_after_a_change_and_only_then(project):
    source = """
        import config, farcall, numba, os, sim
        own = numba.njit(lambda x: x * config.SCALE)
        with farcall.Executor(workers=1) as ex:
            assert [ex.submit(own, 10).result() for config.SCALE in (1, 2)] == [10, 20]
            assert [ex.submit(sim.task, 10).result() for config.SCALE in (2, 3)] == [21, 31]
            assert ex.submit(sim.eager, 10).result() == sim.eager(10) == 10
            assert len({ex.submit(lambda: (config.OTHER, os.getpid())).result()[1] for config.OTHER in (1, 2, 3)}) == 1
    """
    run_script(project(config=CONFIG, sim=SIM), source)


@pytest.mark.parametrize("head", ["import farcall, sim; sim.lazy(1)", "import sim; sim.lazy(1); import farcall"])
def test_a_change_after_the_script_has_compiled_is_refused(project, head):
    source = f"""
        {head}
        import config, numba, pytest
        own = numba.njit(lambda x: x * config.SCALE)
        def refuses(name, task=sim.task):
            with pytest.raises(farcall.PackError, match=f"{{name}} was changed after Numba compiled"):
                ex.submit(task, 10)
        with farcall.Executor(workers=1) as ex:
            assert ex.submit(own, 10).result() == own(10) == 10
            config.SCALE = 2
            refuses("config.SCALE"), refuses("config.SCALE", sim.lazy), refuses("config.SCALE", own)
            assert ex.submit(sim.unrelated, 1).result() == 2
            config.SCALE, sim.OFFSET = 1, 5
            refuses("OFFSET")
            sim.OFFSET, config.GRID[0] = 0, 7
            refuses("config.GRID")
            config.GRID[0] = 1
            assert ex.submit(sim.task, 10).result() == sim.task(10) == 11
    """
    run_script(project(config=CONFIG, sim=SIM), source)
