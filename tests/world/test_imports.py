"""A worker's import of one of the user's modules gives what the client's import gave."""

import pytest

from support.processes import run_script
from support.resuming import Job

pytestmark = pytest.mark.slow

# Each task is the first in its process, so it imports what it needs, in the order in which it names that.
CHECK = """
        def check(*tasks):
            with farcall.Executor(workers=1) as ex:
                for task in tasks:
                    assert (got := ex.options(fresh=True).submit(task).result()) == task(), (got, task())
"""
DATA = """
    import random, numpy
    FIRST = random.random(), numpy.random.normal()
    import more
    TEST = random.random(), numpy.random.normal(), numpy.random.permutation(100)[:5].tolist()
    def held_out(): return FIRST, more.DRAWN, TEST
"""
MORE = "import random, numpy\nDRAWN = random.random(), numpy.random.normal()"


@pytest.mark.parametrize("seeding", ["", "import random, numpy; random.seed(1); numpy.random.seed(1); random.random()"])
@pytest.mark.parametrize("imports", ["data, more", "more, data"])
def test_a_module_draws_what_it_drew_in_the_script(project, seeding, imports):
    pytest.importorskip("numpy")
    source = f"""{CHECK}
        import farcall
        {seeding}
        import {imports}
        def inner_first():
            import more, data
            return data.held_out()
        check(data.held_out, inner_first)
        with farcall.Executor(workers=1) as ex:
            draw = lambda _: data.held_out() and (data.random.random(), data.numpy.random.random())
            assert all(a != b for a, b in zip(*ex.options(fresh=True).map(draw, range(2))))
    """
    run_script(project(data=DATA, more=MORE), source)


@pytest.mark.large
def test_a_module_draws_the_same_weights_from_torch(project):
    pytest.importorskip("torch")
    model = "import torch\nNET = torch.nn.Linear(2, 2)\ndef weights(): return NET.weight.tolist()"
    run_script(project(model=model), f"{CHECK}\n        import farcall, model\n        check(model.weights)")


def test_a_generator_without_a_seed_draws_the_same_on_import_and_not_afterwards(project):
    pytest.importorskip("numpy")
    data = """
        import numpy
        rng = numpy.random.default_rng()
        others = [*rng.spawn(1), numpy.random.RandomState()]
        TEST = [each.random() for each in (rng, *others)]
    """
    source = """
        import data
        def split(): return ran("split") or data.TEST
        def draw(_): return ran("draw") or [each.random() for each in (data.rng, *data.others)]
        with farcall.Executor(workers=1, journal="run.farcall") as ex:
            first, second = ex.options(fresh=True).map(draw, range(2))
            print(ex.submit(split).result() == data.TEST and len({*first, *second}) == 6)
    """
    job = Job(project(data=data))
    assert job.run(source)[:2] == (True, ["draw", "draw", "split"])
    assert job.run(source)[:2] == (True, ["split"])


def test_a_generator_of_random_without_a_seed_repeats_only_the_imports_draws(project):
    data = "import random\nfree, fixed = random.Random(), random.Random()\nTEST = free.random()\nfixed.seed(1)"
    source = """
        import farcall, data, random
        with farcall.Executor(workers=1) as ex:
            first, second = ex.options(fresh=True).map(lambda _: (data.TEST, data.free.random()), range(2))
            assert ex.submit(lambda: data.fixed.random()).result() == random.Random(1).random()
        assert first[0] == second[0] == data.TEST and first[1] != second[1]
    """
    run_script(project(data=data), source)


def test_other_draws_of_a_module_that_came_before_farcall_are_refused_where_tasks_reach_them(project):
    pytest.importorskip("numpy")
    data = "import numpy\nTEST, WEIGHTS = numpy.random.permutation(100), numpy.random.rand(3)\nWEIGHTS[:] = 1"
    seeded = "import os, random\nrandom.seed(1)\nTEST, PROCESS = random.random(), os.getpid()"
    source = """
        import data, seeded, farcall
        with farcall.Executor(workers=1) as ex:
            assert ex.submit(lambda: data.WEIGHTS.sum()).result() == 3
            assert ex.submit(lambda: seeded.PROCESS and seeded.TEST).result() == seeded.TEST
            error = ex.submit(lambda: data.TEST).exception()
            assert "data.TEST" in str(error) and "Import farcall before data" in str(error), error
    """
    run_script(project(data=data, seeded=seeded), source)


def test_a_journal_reruns_the_tasks_that_reach_other_draws_of_an_import(project):
    data = """
        import random, threading
        TEST, WEIGHTS, LOCK = random.random(), [random.random()], threading.Lock()
        WEIGHTS[0], SHOWN = 5, str(TEST)
        class Split: test = TEST
    """
    source = """
        import random
        random.seed(int(sys.argv[1]) or None)
        import data, derived
        def split(): return ran("split") or data.TEST
        def by_class(): return ran("by_class") or data.Split.test
        def twice(): return ran("twice") or derived.TWICE
        def loaded(): return ran("loaded") or (data.LOCK.locked(), data.WEIGHTS)
        with farcall.Executor(workers=1, journal="run.farcall") as ex:
            print([ex.submit(task).result() == task() for task in (split, by_class, twice, loaded)])
    """
    job = Job(project(data=data, derived="import data\nTWICE = 2 * data.TEST"))
    plain = ["by_class", "loaded", "split", "twice"]
    job.run(source, 1)
    assert job.run(source, 1)[:2] == ([True] * 4, plain)
    for seed in 2, 0, 0:
        assert job.run(source, seed)[:2] == ([True] * 4, sorted([*plain, "by_class", "split", "twice"]))


CONFIG = """
    import decimal, os, sys
    def now(): return os.getenv("STEPS"), os.getenv("MODE"), sys.argv[1:], os.getcwd(), decimal.getcontext().prec
    BEFORE = now()
    import prepare
    AFTER = now()
    def look(): return BEFORE, AFTER, now()
"""
PREPARE = "import decimal, os\nos.environ['MODE'] = 'prepared'\ndecimal.getcontext().prec = 9"


def test_a_module_finds_the_variables_arguments_folder_and_settings_of_its_import(project):
    source = f"""{CHECK}
        import decimal, farcall, os, sys
        from unittest import mock
        os.environ["STEPS"] = "1"
        with mock.patch("sys.argv", ["script", "--size", "5"]):
            import config
        os.environ.update(STEPS="2", MODE="later")
        os.mkdir("run")
        os.chdir("run")
        decimal.getcontext().prec = 5
        def inner_first():
            import prepare, config
            return config.look()
        check(config.look, inner_first)
    """
    run_script(project(config=CONFIG, prepare=PREPARE), source)


@pytest.mark.engine
def test_so_does_one_on_a_cluster(project):
    pytest.importorskip("distributed")
    source = """
        import distributed, farcall, os
        if __name__ == "__main__":
            os.environ["STEPS"] = "1"
            import config
            cluster = distributed.LocalCluster(n_workers=1, threads_per_worker=1, dashboard_address=None)
            with cluster, farcall.Executor(cluster) as ex:
                os.environ["STEPS"] = "2"
                os.mkdir("run")
                os.chdir("run")
                assert ex.submit(config.look).result() == config.look()
    """
    run_script(project(config=CONFIG, prepare=PREPARE), source)


@pytest.mark.parametrize(
    "setting", ["os.environ['STEPS'] = str({})", "sys.argv[1:] = [str({})]", "decimal.getcontext().prec = {}"]
)
def test_a_journal_counts_what_was_in_force_only_at_an_import(project, setting):
    source = f"""
        import decimal
        {setting.format("int(sys.argv[1])")}
        import config
        {setting.format(7)}
        def task(): return ran("task") or config.BEFORE
        with farcall.Executor(workers=1, journal="run.farcall") as ex:
            print(ex.submit(task).result() == config.BEFORE)
    """
    if "argv" not in setting:
        source = source.replace("import config", "del sys.argv[1:]; import config")
    job = Job(project(config=CONFIG, prepare=PREPARE))
    assert [job.run(source, value)[:2] for value in (3, 3, 4)] == [(True, ["task"]), (True, []), (True, ["task"])]


READER = "import os, pathlib\nVALUE, PROCESS = pathlib.Path({!r}).read_text()[0], os.getpid()"


def test_a_module_reads_a_file_as_the_scripts_import_found_it(project):
    source = """
        import pathlib
        file = pathlib.Path("value.txt")
        file.write_text(sys.argv[1])
        import reader
        def task(): return ran("task") or (reader.VALUE, reader.PROCESS == os.getpid())
        with farcall.Executor(workers=1, journal="run.farcall") as ex:
            file.write_text("9")
            print(ex.submit(task).result())
    """
    job = Job(project(reader=READER.format("value.txt")))
    runs = [job.run(source, value)[:2] for value in (1, 1, 2)]
    assert runs == [(("1", True), ["task"]), (("1", True), []), (("2", True), ["task"])]


@pytest.mark.parametrize("name, size", [("large.txt", 100_000), (".hidden", 1)])
def test_a_changed_file_of_which_no_copy_is_kept_is_refused_by_name(project, name, size):
    source = f"""
        import farcall, pathlib
        file = pathlib.Path({name!r})
        file.write_text("1" * {size})
        import reader
        with farcall.Executor(workers=1) as ex:
            assert ex.submit(lambda: reader.VALUE).result() == "1"
            file.write_text("2" * {size + 1})
            error = ex.options(fresh=True).submit(lambda: reader.VALUE).exception()
            assert isinstance(error, farcall.UnpackError) and {name!r} in str(error), error
    """
    run_script(project(reader=READER.format(name)), source)


REGISTRY = "TABLE = {}\ndef names(): return list(TABLE.items())"
PLUG_IN = "from registry import TABLE\nTABLE['loss'] = TABLE[__name__] = __name__\ndef other(): return 0"


@pytest.mark.parametrize("imports", ["farcall, registry, stock, mine", "registry, stock, mine, farcall"])
def test_plug_ins_are_imported_in_the_scripts_order(project, imports):
    source = f"""{CHECK}
        import {imports}
        def last_first():
            import mine
            return mine.TABLE["loss"], list(mine.TABLE)
        check(registry.names, last_first)
        with farcall.Executor(workers=1) as ex:
            ex.submit(mine.other).result()
            assert ex.submit(registry.names).result() == registry.names()
    """
    run_script(project(registry=REGISTRY, stock=PLUG_IN, mine=PLUG_IN), source)


def test_a_plug_in_that_registers_and_then_imports_another_is_imported_too(project):
    source = f"""{CHECK}
        import farcall, registry, stock
        check(registry.names)
    """
    plug_in = f"import registry\n{PLUG_IN}"
    run_script(project(registry=REGISTRY, stock=f"{plug_in}\nimport mine", mine=plug_in), source)
