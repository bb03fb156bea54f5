"""One warning says what differs, and a project that has moved keeps its keys."""

import logging
import re
import sqlite3
from contextlib import closing

import pytest

import farcall

from support.resuming import Job

EDITABLE = """
    import dataclasses, functools, lab
    from lab import third

    RATE, SETTINGS = 100, {"solver": {"steps": 100, "method": "cg"}}

    @dataclasses.dataclass
    class Model:
        size: int
        layers: tuple = ()
        def weight(self, x=0): return self.size

    class Scale:
        def of(self): return 100

    def helper(x): return x + 100
    def recursive(x): return x and recursive(x - 1) + helper(x)
    def body(x): return x + 100
    def by_helper(x): return recursive(x)
    def by_global(x): return RATE
    def by_setting(x): return SETTINGS["solver"]
    def by_method(x): return Scale().of()
    def by_module(x): return lab.first(x)
    def by_default(x, k=100): return k
    def by_keyword(x, k, other): return k
    def by_argument(x, config): return x
    def by_shared(x, table): return x
    def by_partial(config, x): return x
    def dependent(x): return x

    def closing_over(k):
        def by_closure(x): return k
        return by_closure

    with farcall.Executor(workers=1, journal="run.farcall") as ex:
        def call(f, *args, **keywords):
            if sys.argv[1] == "submit":
                return ex.submit(f, *args, **keywords)
            return ex.array(f, *[x if isinstance(x, farcall.Array) else [x] for x in args], **keywords)

        call(dependent, call(body, 1))
        for f in by_helper, by_global, by_setting, by_method, by_module, by_default, closing_over(100), third:
            call(f, 1)
        call(by_keyword, 1, k=100, other=[1])
        call(by_argument, 1, {"seed": 1, "model": Model(1, (2, 100))})
        call(by_shared, 1, table=farcall.share({"k": 100, "j": 1}))
        call(functools.partial(by_partial, {"rate": 100}), 1)
        call(Model(100).weight, 1)
    print(None)
"""
LAB = "LIMIT = 1\ndef first(x): return second(x)\ndef second(x): return 100\ndef third(x): return 100 + LIMIT\n"


def causes(stderr):
    found = [re.match(r"(\S+) .*: (?:in \S+, )?(.*) differs?\. ", line).groups() for line in stderr.splitlines()]
    assert len(dict(found)) == len(found)
    return dict(found)


@pytest.mark.parametrize("form", ["submit", "array"])
def test_the_warning_names_what_differs(tmp_path, form):
    job = Job(tmp_path)
    (tmp_path / "lab.py").write_text(LAB)
    job.run(EDITABLE, form)
    (tmp_path / "lab.py").write_text(LAB.replace("100", "101"))
    assert causes(job.run(EDITABLE.replace("100", "101"), form).stderr) == {
        "body": "the function body",
        "by_helper": "the function helper",
        "by_global": "the global RATE",
        "by_setting": "the global SETTINGS['solver']['steps']",
        "by_method": "the function Scale.of",
        "by_module": "the function second in lab.py and the function third in lab.py",
        "third": "the function third in lab.py",
        "by_default": "by_default's default k",
        "by_closure": "by_closure's variable k",
        "by_keyword": "the keyword k",
        "by_argument": "the argument config['model'].layers[1]",
        "by_shared": "the keyword table['k']",
        "by_partial": "the argument config['rate']",
        "weight": "the argument self.size",
    }


def _travelling_by_value():
    """Or else every test module would be part of its key."""

    def echo(x, **keywords):
        return x

    return echo


echo = _travelling_by_value()


@pytest.fixture
def warnings_of(tmp_path, caplog):
    def run(work, **options):
        caplog.clear()
        with farcall.Executor(workers=1, journal=tmp_path / "run.farcall", **options) as ex:
            work(ex)
        return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]

    return run


def test_calls_that_were_only_added_or_moved_earn_no_warning(warnings_of):
    def sweep(values):
        return lambda ex: (ex.array(echo, values), [ex.submit(abs, value) for value in values])

    assert warnings_of(sweep([1, 2, 3])) == warnings_of(sweep([0, 3, 1, 5, 2, 4])) == []


def test_a_row_far_down_an_array_is_named(warnings_of):
    rows = [[number] for number in range(1000)]
    assert not warnings_of(lambda ex: ex.array(echo, rows))
    rows[900].append(1)
    [warning] = warnings_of(lambda ex: ex.array(echo, rows))
    assert "in echo[900], the argument x differs" in warning


def test_a_variable_and_a_listed_file_are_named_and_no_value_is_stored(warnings_of, tmp_path):
    def run(token, text, **keywords):
        (tmp_path / "table.txt").write_text(text)
        options = {"env": {"TOKEN": token, "MODE": "fast"}, "files": [tmp_path / "table.txt"]}
        return " ".join(warnings_of(lambda ex: ex.array(echo, [1], **keywords), **options))

    assert not run("first-secret", "1")
    assert ": the variable TOKEN of env= differs." in run("other-secret", "1")
    assert re.search(r": the file \S*table.txt differs", run("other-secret", "2"))
    assert ": the keyword new differs." in run("other-secret", "2", new=1)
    assert b"-secret" not in (tmp_path / "run.farcall").read_bytes()


def test_a_damaged_outline_costs_only_the_detail(warnings_of, tmp_path):
    warnings_of(lambda ex: ex.array(echo, [1], k=1))
    with closing(sqlite3.connect(tmp_path / "run.farcall")) as database, database:
        assert database.execute("""UPDATE outlines SET parts = '{"": [1]}'""").rowcount
    [warning] = warnings_of(lambda ex: ex.array(echo, [1], k=2))
    assert "or a keyword differs" in warning


@pytest.mark.slow
def test_keep_is_not_advised_for_another_argument(tmp_path, caplog):
    for number in -1, -2:
        with farcall.Executor("local", workers=1, journal=tmp_path / "run.farcall", progress=False) as ex:
            ex.submit(abs, number)
            ex.array(float, [number])
    assert caplog.text.count("Such calls run.") == 2 and "farcall keep" not in caplog.text


def test_paths_in_a_project_that_has_moved_keep_their_keys(tmp_path):
    source = """
        import pathlib
        HERE, FOLDER = pathlib.Path(__file__).parent, os.path.dirname(__file__)

        def by_argument(*paths, **more): ran("argument"); return noise()
        def by_global(): ran("global", HERE.is_dir(), bool(FOLDER), bool(__file__)); return noise()
        def outside(path): ran("outside"); return noise()

        paths = [HERE, HERE / "a", str(HERE / "a"), {"k": [HERE / "b", f"{HERE}/b"]}, {HERE / "c", f"{HERE}/c", "d"}]
        with farcall.Executor(workers=1, journal="run.farcall") as ex:
            futures = [ex.submit(by_global), *(ex.submit(by_argument, path) for path in paths)]
            futures += ex.array(by_argument, paths, out=HERE / "out")
            ex.submit(outside, f"{HERE}-copy/a")
        print([future.result() for future in futures])
    """
    (tmp_path / "first").mkdir()
    first = Job(tmp_path / "first").run(source)
    (tmp_path / "first").rename(tmp_path / "second mount")
    assert Job(tmp_path / "second mount").run(source)[:2] == (first.value, ["outside"])
