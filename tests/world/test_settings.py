"""Libraries' settings, variables, patches and plug-ins of the script hold in its tasks."""

import os

import pytest

from support.processes import run_script, write_script

# Each is a change, and an expression whose value it changes.
SETTINGS = [
    ("decimal.getcontext().prec = 50", "decimal.Decimal(2) / 3"),
    ("decimal.getcontext().rounding = decimal.ROUND_DOWN", "decimal.Decimal(2) / 3"),
    ("decimal.getcontext().traps[decimal.DivisionByZero] = False", "decimal.Decimal(2) / 0"),
    ("decimal.setcontext(decimal.Context())", "decimal.Decimal(2) / 3"),
    ("numpy.seterr(divide='raise')", "numpy.ones(1) / 0"),
    ("numpy.set_printoptions(precision=2)", "numpy.ones(1) / 3"),
    ("numpy.set_printoptions(formatter={'float': '{:.1f}'.format}, linewidth=9)", "numpy.ones(3) / 3"),
    ("numpy.set_printoptions(linewidth=9)", "numpy.ones(3) / 3"),
    ("mpmath.mp.dps = 50", "sin(1)"),
    ("mpmath.iv.dps = 30", "mpmath.iv.mpf(1) / 3"),
    ("pandas.options.display.precision = 2", "pandas.Series([1 / 3])"),
    ("sklearn.set_config(assume_finite=True)", "sklearn.utils.assert_all_finite(numpy.array([numpy.nan]))"),
    ("matplotlib.rcParams['lines.linewidth'] = 7", "matplotlib.rcParams['lines.linewidth']"),
    ("sys.setrecursionlimit(5000)", "(deep := lambda n: n and deep(n - 1))(3000)"),
    ("locale.setlocale(locale.LC_TIME, 'C.UTF-8')", "locale.setlocale(locale.LC_TIME)"),
    ("os.environ['TZ'] = 'XXX-9'; time.tzset()", "time.localtime(0).tm_hour"),
    ("sys.argv.append('--fast')", "sys.argv"),
]


def compare_with_plain_calls(folder, imports, settings):
    steps = "".join(
        f"""
    task = lambda: outcome(lambda: {expression})
    before, earlier = task(), ex.submit(task)
    {change}
    assert (earlier.result(), ex.submit(task).result()) == (before, task()) != (before, before), {change!r}
    with joblib.parallel_config("farcall", executor=ex):
        assert joblib.Parallel(2)([joblib.delayed(task)()]) == [task()], {change!r}
"""
        for change, expression in settings
    )
    source = f"""
{imports}
import farcall, farcall.integrations.joblib, joblib
def outcome(work):
    try:
        return repr(work())
    except Exception as error:
        return type(error).__name__
with farcall.Executor(workers=1) as ex:{steps}"""
    run_script(folder, source)


def test_each_setting_holds_from_the_next_call_on(tmp_path):
    for library in "matplotlib", "mpmath", "pandas", "sklearn":
        pytest.importorskip(library)
    imports = (
        "import decimal, locale, matplotlib, mpmath, numpy, os, pandas, sklearn, sys, time\nfrom mpmath import sin"
    )
    compare_with_plain_calls(tmp_path, imports, SETTINGS)


@pytest.mark.large
def test_the_settings_of_torch_hold(tmp_path):
    pytest.importorskip("torch")
    settings = [
        ("torch.set_default_dtype(torch.float64)", "torch.ones(1).dtype"),
        ("torch.set_grad_enabled(False)", "torch.ones(1, requires_grad=True) * 2"),
        ("torch.use_deterministic_algorithms(True)", "torch.are_deterministic_algorithms_enabled()"),
        ("torch.set_float32_matmul_precision('high')", "torch.get_float32_matmul_precision()"),
        ("torch.backends.cudnn.benchmark = True", "torch.backends.cudnn.benchmark"),
        (
            "(cast := torch.autocast('cpu', torch.float16)).__enter__()",
            "torch.ones(1, 1).float() @ torch.eye(1).float()",
        ),
        ("cast.__exit__(None, None, None)", "torch.ones(1, 1).float() @ torch.eye(1).float()"),
    ]
    compare_with_plain_calls(tmp_path, "import torch", settings)


@pytest.mark.large
def test_the_settings_of_jax_hold(tmp_path):
    pytest.importorskip("jax")
    settings = [
        ("jax.config.update('jax_enable_x64', True)", "jax.numpy.ones(1).dtype"),
        ("jax.config.update('jax_numpy_dtype_promotion', 'strict')", "jax.numpy.ones(1) + jax.numpy.arange(1)"),
    ]
    compare_with_plain_calls(tmp_path, "import jax", settings)


def test_no_library_is_loaded_for_its_settings(tmp_path):
    source = """
        import farcall, numpy, sys
        numpy.seterr(all="raise")
        loaded = lambda: sorted({"numpy", "pandas", "mpmath", "matplotlib", "sklearn"} & set(sys.modules))
        with farcall.Executor(workers=1) as ex:
            assert (ex.submit(loaded).result(), loaded()) == ([], ["numpy"])
    """
    run_script(tmp_path, source)


def test_the_script_overrides_a_setting_that_a_module_makes_on_import(project):
    source = """
        import decimal, farcall, exact
        decimal.getcontext().prec = 28
        with farcall.Executor(workers=1) as ex:
            assert ex.submit(exact.digits).result() == 28
    """
    exact = "import decimal\ndecimal.getcontext().prec = 50\ndef digits(): return decimal.getcontext().prec"
    run_script(project(exact=exact), source)


OPTIONS = """
    import argparse
    parser = argparse.ArgumentParser()
    parser.add_argument("--size", type=int, default=1)
    ARGS = parser.parse_args()
    def size(): return ARGS.size
"""


def test_a_module_that_parses_the_command_line_on_import_finds_the_scripts(project):
    source = """
        import farcall, options
        with farcall.Executor(workers=1) as ex:
            assert ex.submit(options.size).result() == 3
    """
    run_script(project(options=OPTIONS), source, "--size", 3)


@pytest.mark.engine
def test_a_cluster_gets_the_variables_that_the_script_set_but_not_those_of_a_job(tmp_path):
    pytest.importorskip("distributed")
    write_script(tmp_path, "import os; os.environ['BY_A_LIBRARY'] = '1'", "site-packages/noisy.py")
    source = """
        import os, sys
        os.environ["EARLY"] = "before farcall"
        import distributed, farcall
        sys.path.append(os.path.abspath("site-packages"))
        def look():
            return [os.environ.get(name) for name in ("MODE", "GONE", "CUDA_VISIBLE_DEVICES", "TMP")]
        if __name__ == "__main__":
            from farcall.shipping.world.variables import set_by_the_script
            cluster = distributed.LocalCluster(n_workers=1, threads_per_worker=1, dashboard_address=None)
            with cluster, farcall.Executor(cluster) as ex:
                import noisy
                sys.path.pop()
                os.environ.update(MODE="fast", CUDA_VISIBLE_DEVICES="7", TMP="/nowhere")
                del os.environ["GONE"]
                mode, gone, devices, folder = ex.submit(look).result()
                assert (mode, gone) == ("fast", None) and "BY_A_LIBRARY" not in set_by_the_script()
                assert devices != "7" and folder != "/nowhere", (devices, folder)
                assert set_by_the_script()["EARLY"] == "before farcall"
    """
    run_script(tmp_path, source, env={"GONE": "1"})


LIBRARY = """
    FORMATS = {}
    def register(name, reader): FORMATS[name] = reader
    def read(name): return FORMATS[name]()
    def inner(): return 1
    def outer(): return inner()
    class Table:
        def size(self): return 1
"""


@pytest.fixture
def installed(tmp_path):
    """Installs a library, and gives the variables under which a script finds it."""
    write_script(tmp_path, LIBRARY, "site-packages/tables.py")
    write_script(tmp_path, "import tables\ntables.FORMATS['quiet'] = int", "site-packages/quiet.py")
    write_script(tmp_path, "import tables\ntables.register('loud', float)\nVERSION = 1", "site-packages/loud.py")
    return {"PYTHONPATH": f"{tmp_path / 'site-packages'}{os.pathsep}{os.environ['PYTHONPATH']}"}


def test_a_patch_of_an_installed_module_holds_until_it_is_undone(tmp_path, installed):
    source = """
        import functools, json, math, pytest, tables
        tables.Table.size = lambda self: 2
        import farcall
        original, square_root = tables.inner, math.sqrt
        @functools.wraps(original)
        def louder(): return original() + 10
        with farcall.Executor(workers=1) as ex:
            assert ex.submit(lambda: tables.Table().size()).result() == 2
            futures = []
            for tables.inner in original, louder, original, lambda: 5:
                futures.append(ex.submit(tables.outer))
            assert [future.result() for future in futures] == [1, 11, 1, 5]
            tables.register("mine", lambda: 7)
            assert ex.submit(tables.read, "mine").result() == 7
            json.JSONEncoder.default = lambda self, value: "odd"
            assert ex.submit(lambda: json.dumps(1j)).result() == '"odd"'
            math.sqrt = lambda x: square_root(abs(x))
            with pytest.raises(farcall.PackError, match="math.sqrt"):
                ex.submit(lambda: math.sqrt(-4))
            assert ex.submit(tables.outer).result() == 5
    """
    run_script(tmp_path, source, env=installed)


@pytest.mark.parametrize("first, last", [("import farcall", ""), ("", "import farcall")])
def test_modules_that_the_script_imports_for_their_effect_are_imported(project, installed, first, last):
    source = f"""
        {first}
        import caves, loud, mazes, own_format, plots, quiet, sys, tables, worlds
        {last}
        loud.VERSION, mazes.Maze, own_format.read, plots.draw
        with farcall.Executor(workers=1) as ex:
            assert list(ex.map(tables.read, ["quiet", "loud", "own"])) == [0, 0.0, "own"]
            assert ex.submit(worlds.names).result() == (["maze"], ["Cave", "Maze"])
            assert not ex.submit(lambda: "plots" in sys.modules).result()
    """
    worlds = """
        KNOWN = []
        def register(name): return lambda cls: KNOWN.append(name) or cls
        class World: pass
        def names(): return KNOWN, sorted(cls.__name__ for cls in World.__subclasses__())
    """
    folder = project(
        worlds=worlds,
        mazes="from worlds import World, register\n@register('maze')\nclass Maze(World): pass",
        caves="import worlds\nclass Cave(worlds.World): pass",
        own_format="import tables\ndef read(): return 'own'\ntables.register('own', read)",
        plots="import tables, worlds\ndef draw(): return worlds.names()",
    )
    run_script(folder, source, env=installed)


def test_an_accessor_that_the_script_registers_with_pandas_is_there(tmp_path):
    pytest.importorskip("pandas")
    source = """
        import farcall, pandas
        @pandas.api.extensions.register_series_accessor("twice")
        class Twice:
            def __init__(self, series): self.total = 2 * int(series.sum())
        with farcall.Executor(workers=1) as ex:
            assert ex.submit(lambda series: series.twice.total, pandas.Series([1, 2])).result() == 6
    """
    run_script(tmp_path, source)


@pytest.mark.slow
def test_what_the_script_sets_on_duckdbs_default_connection_holds(tmp_path):
    pytest.importorskip("duckdb")
    source = """
        import duckdb, farcall, pytest
        def task():
            query = "select 7 / 2, getvariable('x'), timestamptz '2020-01-01 00:00:00+00'::varchar"
            return duckdb.execute(query).fetchone()
        duckdb.sql("set timezone = 'Asia/Tokyo'")
        with farcall.Executor(workers=1) as ex:
            assert ex.submit(abs, -1).result() == 1
            for is_on, x in (True, "[1, 2]"), (False, "'it''s'"), (True, "null"):
                duckdb.sql(f"SET integer_division = {is_on}; SET VARIABLE x = {x}")
                assert ex.submit(task).result() == task() and task()[0] == (3 if is_on else 3.5)
                with pytest.raises(farcall.PackError, match="fetchall"):
                    ex.submit(task)
                assert duckdb.fetchall() == []
    """
    run_script(tmp_path, source)


@pytest.mark.slow
def test_so_does_what_it_sets_on_a_modules_connection(project):
    pytest.importorskip("duckdb")
    source = """
        import db, farcall
        with farcall.Executor(workers=1) as ex:
            for is_on in True, False, True:
                db.link.execute(f"set integer_division = {is_on}")
                assert ex.submit(db.half).result() == db.half() == [(3 if is_on else 3.5,)]
    """
    db = "import duckdb\nlink = duckdb.connect()\ndef half(): return link.sql('select 7 / 2').fetchall()"
    run_script(project(db=db), source)


@pytest.mark.slow
def test_a_script_may_submit_while_it_fetches_from_duckdb(tmp_path):
    pytest.importorskip("duckdb")
    source = """
        import duckdb, farcall
        double = lambda x: duckdb.sql(f"select 2 * {x}").fetchall()[0][0]
        with farcall.Executor(workers=1) as ex:
            duckdb.execute("from range(3)")
            assert [ex.submit(double, x).result() for (x,) in iter(duckdb.fetchone, None)] == [0, 2, 4]
    """
    run_script(tmp_path, source)
