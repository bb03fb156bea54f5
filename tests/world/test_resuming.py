"""In a journal, each part of the script's world counts for the tasks that can reach it, and for no others."""

import pytest

from support.processes import run_script
from support.resuming import Job

CONFIG = "SCALE, STARTED, TABLE = 1, None, {}"
MODEL = """
    import config
    def note(name):
        with open("ran", "a") as file:
            file.write(name + "\\n")
    def scaled(x): return note("scaled") or x * config.SCALE
    def plain(x): return note("plain") or x
    class Net:
        def run(self): return config.SCALE
"""


def test_a_change_to_a_module_reruns_the_tasks_that_can_reach_it(project):
    source = """
        import config, farcall.integrations.joblib, joblib, model
        config.STARTED, config.SCALE = time.time(), int(sys.argv[1])
        def script(): return ran("script") or config.SCALE
        def other(): return ran("other") or len(config.TABLE)
        def row(net): return ran("row") or net.run()
        def whole(module): return ran("whole") or module.SCALE
        with farcall.Executor(workers=1, journal="run.farcall") as ex:
            calls = (model.scaled, 1), (model.plain, 1), (script,), (other,), (whole, config)
            values = [ex.submit(*call).result() for call in calls] + list(ex.map(row, [model.Net()]))
            with joblib.parallel_config("farcall", executor=ex):
                print(values + joblib.Parallel(2)([joblib.delayed(lambda: ran("joblib") or config.SCALE)()]))
    """
    job = Job(project(config=CONFIG, model=MODEL))
    assert job.run(source, 3).value == [3, 1, 3, 0, 3, 3, 3]
    assert job.run(source, 3)[:2] == ([3, 1, 3, 0, 3, 3, 3], ["whole"])
    changed = job.run(source, 5)
    assert changed[:2] == ([5, 1, 5, 0, 5, 5, 5], ["joblib", "row", "scaled", "script", "whole"])
    assert "config.SCALE" in changed.stderr


@pytest.mark.slow
def test_a_setting_reruns_the_tasks_that_can_reach_its_library(tmp_path):
    pytest.importorskip("pandas")
    source = """
        import decimal, numpy, pandas
        digits = int(sys.argv[1])
        decimal.getcontext().prec = pandas.options.display.precision = digits
        numpy.set_printoptions(precision=digits)
        def third(name, x): return ran(name) or str(x / 3).count("3")
        def arguments(): return ran("arguments") or sys.argv[1]
        values = {"decimal": decimal.Decimal(1), "numpy": numpy.ones(1), "pandas": pandas.Series([1.0]), "none": 0}
        with farcall.Executor(workers=1, journal="run.farcall") as ex:
            print([ex.submit(third, *pair).result() for pair in values.items()] + [ex.submit(arguments).result()])
    """
    job = Job(tmp_path)
    assert job.run(source, 2).value == [2, 2, 2, 0, "2"]
    assert job.run(source, 2).ran == []
    assert job.run(source, 4)[:2] == ([4, 4, 4, 0, "4"], ["arguments", "decimal", "numpy", "pandas"])


def test_variables_count_if_the_script_sets_them_or_passes_them_on(tmp_path, monkeypatch):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "noisy.py").write_text("import os; os.environ['NOISE'] = os.urandom(4).hex()")
    source = """
        import subprocess
        os.environ.update(MODE=sys.argv[1], API_TOKEN=noise(), OMP_NUM_THREADS=str(os.getpid() % 2 + 1))
        sys.path.append("site-packages")
        {}
        def task(): return ran("task") or subprocess.getoutput("echo $MODE $REGION")
        with farcall.Executor(workers=1, journal="run.farcall", env=["REGION"]) as ex:
            print(repr(ex.submit(task).result()[::-1]))
    """
    job = Job(tmp_path)
    monkeypatch.setenv("REGION", "north")
    assert job.run(source.format(""), "quickly").value == "quickly north"[::-1]
    assert job.run(source.format("import noisy"), "quickly").ran == []
    assert job.run(source.format(""), "slowly").value == "slowly north"[::-1]
    monkeypatch.setenv("REGION", "south")
    assert job.run(source.format(""), "slowly").value == "slowly south"[::-1]


def test_an_edit_to_a_plug_in_or_a_patch_reruns_the_tasks_that_can_reach_it(project):
    source = """
        import config, json, model, plug_in
        json.JSONEncoder.default = lambda self, value: {}
        def look(): return ran("look") or config.TABLE["size"]
        def encode(): return ran("encode") or json.dumps(1j)
        with farcall.Executor(workers=1, journal="run.farcall") as ex:
            print([ex.submit(*call).result() for call in [(look,), (encode,), (model.plain, 0)]])
    """
    job = Job(project(config=CONFIG, model=MODEL, plug_in="import config\nconfig.TABLE['size'] = 1"))
    assert job.run(source.format(1)).value == [1, "1", 0]
    assert job.run(source.format(2))[:2] == ([1, "2", 0], ["encode"])
    project(plug_in="import config\nconfig.TABLE['size'] = 22")
    assert job.run(source.format(2))[:2] == ([22, "2", 0], ["look"])


@pytest.mark.slow
def test_a_filter_that_makes_warnings_errors_counts(tmp_path):
    source = """
        import sys, warnings, farcall
        def careful():
            try:
                return warnings.warn("rough") or "accepted"
            except UserWarning:
                return "rejected"
        warnings.simplefilter(sys.argv[1], UserWarning)
        with farcall.Executor(workers=1, journal="run.farcall") as ex:
            print(ex.submit(careful).result(), end="")
    """
    assert [run_script(tmp_path, source, action).stdout for action in ("ignore", "error")] == ["accepted", "rejected"]


REUSED = """
    import farcall, lab
    {use}
    with farcall.Executor(workers=1, journal="run.farcall") as ex:
        print(ex.submit(lab.task).result())
"""


@pytest.mark.parametrize(
    ("library", "module", "use"),
    [
        ("logging", "logging.basicConfig(filename=f'{os.urandom(4).hex()}.log'); value = 1", ""),
        pytest.param(
            "xarray",
            "os.path.exists('a.nc') or xarray.Dataset({'t': ('x', [1.0])}).to_netcdf('a.nc')\n"
            "value = xarray.open_dataset('a.nc')",
            "float(lab.value.t[0])",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "sqlalchemy",
            "value = sqlalchemy.create_engine('sqlite:///x.db')",
            "lab.value.connect().close()",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_ordinary_modules_resume_after_the_script_has_used_them(tmp_path, library, module, use):
    pytest.importorskip(library)
    task = "def task(): return type(value).__name__, os.urandom(8)"
    (tmp_path / "lab.py").write_text(f"import os, {library}\n{module}\n{task}")
    _, second, third = (run_script(tmp_path, REUSED.format(use=use)).stdout for _ in range(3))
    assert second == third


@pytest.mark.slow
@pytest.mark.parametrize(
    "lookup", ["sys.modules['config'].SCALE", "sys.modules.get('config').SCALE", "('x' in sys.modules) + config.SCALE"]
)
def test_a_module_that_is_looked_up_by_a_literal_name_is_the_only_one_in_reach(tmp_path, lookup):
    (tmp_path / "config.py").write_text("SCALE = 1")
    (tmp_path / "clock.py").write_text("STARTED = 0")
    source = f"""
        import os, sys, time, farcall, clock, config
        clock.STARTED, config.SCALE = time.time(), 3
        def task():
            import config
            return {lookup}, os.urandom(4)
        with farcall.Executor(workers=1, journal="run.farcall") as ex:
            print(*ex.submit(task).result())
    """
    first, second = (run_script(tmp_path, source).stdout for _ in range(2))
    assert first == second and first.startswith("3 ")
