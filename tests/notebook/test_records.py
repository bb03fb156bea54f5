"""`farcall.records`. Each table is compared with one that is made by hand."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import itertools
import os
import pickle
import random
import shutil
import time
import uuid
import zoneinfo
from pathlib import Path

import pytest

import farcall
from farcall.journal import tidying
from farcall.journal.notebook.arguments import Parameters
from farcall.journal.notebook.blocks import blocks_of_values
from farcall.journal.notebook.credentials import hide_in_column, hide_in_text
from farcall.journal.notebook.sketches import Sketcher
from farcall.journal.notebook.spreading import spread
from farcall.protocol.cells import is_atom
from farcall.worker.child.collecting import definition_of

from support.journals import edit
from support.processes import ROOT, run_python, run_script, wait_until, write_script

pytestmark = pytest.mark.slow

MEASURED = "seconds", "worker", "run"


def rows(journal, stage, run=None):
    """The records, without what differs from run to run."""
    return [{k: v for k, v in row.items() if k not in MEASURED} for row in farcall.records(journal, stage, run)]


def column(journal, stage, name, run=None):
    return [row.get(name) for row in farcall.records(journal, stage, run)]


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "run.farcall"


def executor(journal):
    return farcall.Executor("local", workers=1, journal=journal, progress=False)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """One run with many kinds of calls."""

    def fit(cfg, seed=0):
        if cfg["lr"] > 1:
            raise ValueError("diverged")
        return {"loss": cfg["lr"] * seed}

    def changing():
        cfg = {}
        for lr in 0.25, 0.5:
            cfg["lr"] = lr
            yield cfg

    def first(x, *rest, **options):
        return x

    @dataclasses.dataclass
    class Model:
        width: int

        def predict(self, x):
            return self.width * x

    class Grid(collections.abc.Sequence):
        def __len__(self):
            return 3_000_000

        def __getitem__(self, i):
            return range(3_000_000)[i]

    path = tmp_path_factory.mktemp("study") / "run.farcall"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LAB_API_TOKEN", "from-the-environment")
        with executor(path) as ex:
            errors = [ex.array(fit, [{"lr": 0.5}, {"lr": 2}], seed=4).failures()[1]]
            list(ex.map(fit, changing(), itertools.count(2)))
            errors.append(ex.submit(fit, {"lr": 3}).exception())
            list(ex.map(fit, changing(), [8, 16], buffersize=1))

            load = ex.options(name="load").array(abs, range(10, 16, 2))
            one, i = ex.options(name="one").submit(abs, -1), farcall.index(3)
            linked = ex.options(name="linked")
            linked.array(first, load, load[i // 2], load[i : i + 2], one, i * i % 3, load[[2, 0, 1]], all=load)
            linked.submit(first, load[1], [one, load[0]], {"a": load[1:]})

            named = ex.options(name="named")
            named.submit(first, 1, 2, state="s", run={"id": 3})
            named.submit(functools.partial(first, 5, a=1, b=2), 6, b=3)
            named.submit(Model(3).predict, 2)
            named.submit(max, 1, 2)

            secret = ex.options(name="secret")
            secret.submit(first, "postgres://me:hunter2@db/x", ["curl", "--token", "hunter2 x"], apiKey="hunter2")
            secret.submit(first, {"db": {"password": 123456}, "eos_token_id": 2}, key="Bearer from-the-environment")

            ex.options(name="lazy").array(first, range(2), [1, 2])
            next(ex.options(name="grid").map(first, Grid(), range(2)))
            errors.append(ex.options(name="slow", timeout=0.05).submit(time.sleep, 30).exception())
    return path, errors


def test_all_calls_of_a_name_are_one_table(study):
    def done(task, lr, seed):
        return {"task": task, "state": "done", "cfg.lr": lr, "seed": seed, "result.loss": lr * seed, "error": None}

    failed = {"state": "failed", "result.loss": None, "error": "ValueError: diverged"}
    assert rows(study[0], "fit") == [
        done("fit[0]", 0.5, 4),
        {"task": "fit[1]", "cfg.lr": 2, "seed": 4, **failed},
        done("fit #2[0]", 0.25, 2),
        done("fit #2[1]", 0.5, 3),
        {"task": "fit #3#0", "cfg.lr": 3, **failed},
        done("fit #4[0]", 0.25, 8),
        done("fit #4[1]", 0.5, 16),
    ]
    assert column(study[0], "fit #2", "seed") == [2, 3]
    for row in farcall.records(study[0], "fit"):
        assert 0 < row["seconds"] < 30 and "pid" in row["worker"] and row["run"] == 1


def test_a_dependency_is_named(study):
    *of_array, of_call = rows(study[0], "linked")
    assert [[row[name] for name in ("x", *(f"rest.{n}" for n in range(5)), "all")] for row in of_array] == [
        ["load[0]", "load[0]", "load[0:2]", "one#0", 0, "load[2]", "load[0:3]"],
        ["load[1]", "load[0]", "load[1:3]", "one#0", 1, "load[0]", "load[0:3]"],
        ["load[2]", "load[1]", "load[2:3]", "one#0", 1, "load[1]", "load[0:3]"],
    ]
    expected = {"x": "load[1]", "rest.0.0": "one#0", "rest.0.1": "load[0]", "rest.1.a": "load[1:3]", "result": 12}
    assert of_call.items() >= expected.items()
    assert column(study[0], "load", "x") == [10, 12, 14]
    assert column(study[0], "grid", "x") == ["Grid[0]", "Grid[1]"]


def test_arguments_have_their_parameters_names(study):
    assert [
        {k: v for k, v in row.items() if k not in ("task", "state", "error")} for row in rows(study[0], "named")
    ] == [
        {"x": 1, "rest.0": 2, "arg.state": "s", "arg.run.id": 3, "result": 1},
        {"x": 5, "rest.0": 6, "a": 1, "b": 3, "result": 5},
        {"self.width": 3, "x": 2, "result": 6},
        {"args.0": 1, "args.1": 2, "result": 2},
    ]


def test_credentials_are_hidden(study):
    first, second = rows(study[0], "secret")
    assert first["x"] == first["result"] == "postgres://me:<hidden>@db/x"
    assert (first["rest.0.1"], first["rest.0.2"], first["apiKey"]) == ("--token", "<hidden>", "<hidden>")
    assert second["x.db.password"] == second["result.db.password"] == "<hidden>"
    assert (second["x.eos_token_id"], second["key"]) == (2, "Bearer <hidden>")


@pytest.mark.parametrize(
    "text",
    [
        *["Uid=u;Pwd=X1;", "Authorization: Bearer X1", '{"password": "X1 \\" X1"}', "db:\n  password: X1\n"],
        *["db={user:u,password:X1}", "https://X1@example.org/x.git", "--password 'X1 X1'", "dbpassword=X1 db_pass=X1"],
    ],
)
def test_a_credential_is_hidden_in_any_usual_spelling(text):
    assert "X1" not in hide_in_column("x", [text])[0]


def test_what_only_looks_like_a_credential_stays():
    for text in "--no-auth in.csv", "max_tokens: 5", "ssh://git@example.org/x", "pass=2", "12:30":
        assert hide_in_text(text) == text
    assert [hide_in_column(name, [3])[0] for name in ("auth_rate", "secretLen", "dbPassword")] == [3, 3, "<hidden>"]
    assert spread("x", [("password", "X1"), ("user", "me")]) == {
        "x.0.0": "password",
        "x.0.1": "<hidden>",
        "x.1.0": "user",
        "x.1.1": "me",
    }


def test_a_decorator_that_adds_an_argument_shifts_no_name():
    wrapper = functools.wraps(lambda connection, x: x)(lambda *values: None)
    assert [Parameters(wrapper, count, ()).name(0) for count in (1, 2)] == ["values.0", "connection"]


def test_values_have_the_same_fields_together_as_alone():
    def shape(depth):
        parts = [shape(depth - 1) for _ in range(rng.randrange(3))] if depth else None
        pool, kind = rng.sample(leaves, rng.choice([1, 1, 2])), rng.choice(kinds)
        return lambda: rng.choice(pool) if parts is None else kind([part() for part in parts])

    def as_dict(parts):
        return dict(zip(rng.choice(["ab"] * 9 + ["ba", [1, "1"], [True, 2]]), parts, strict=False))

    rng = random.Random(0)
    leaves = [None, 1, 2.5, True, "a", "--token", "password", "x" * 1001, 10**5000, b"", Path("a"), [], [1], range(2)]
    kinds = [list, tuple, as_dict, as_dict, lambda parts: argparse.Namespace(**dict(zip("ab", parts, strict=False)))]
    for _ in range(1000):
        make = shape(rng.randrange(4))
        values = [make() for _ in range(3)]
        together = [list(row.items()) for block in blocks_of_values("x", values) for row in block.rows()]
        assert together == [list(spread("x", value).items()) for value in values]


def test_an_argument_shows_what_a_reference_or_a_partial_stands_for():
    import omegaconf

    references = {"lr": "${lr}", "up": "${..lr}", "near": "${.lr}", "login": "${db.password}", "none": "${absent}"}
    config = omegaconf.OmegaConf.create({"lr": 0.5, "db": {"password": "X1"}, "opt": references})
    expected = references | dict.fromkeys(("lr", "up", "near"), 0.5)
    assert spread("x", config.opt) == {f"x.{key}": value for key, value in expected.items()}
    assert spread("x", functools.partial(pow, 2, mod=3)) == {"x.function": "pow", "x.0": 2, "x.mod": 3}


def test_an_error_has_its_tasks_arguments(study):
    assert [error.__notes__ for error in study[1]] == [
        ["fit[1] was called with cfg.lr=2, seed=4"],
        ["fit#0 was called with cfg.lr=3"],
        ["slow#0 was called with args.0=30"],
    ]


def test_bad_input(study, tmp_path):
    for arguments, kind, words in [
        ((study[0], "fits"), farcall.JournalError, "no stage 'fits'.*fit, load"),
        ((study[0], "fit", 7), farcall.JournalError, "no run 7"),
        ((study[0], "fit", "1"), TypeError, "run must be"),
        ((study[0], abs), TypeError, "stage must be"),
        ((tmp_path / "absent", "fit"), farcall.JournalError, "absent"),
    ]:
        with pytest.raises(kind, match=words):
            farcall.records(*arguments)


@pytest.mark.parametrize(
    "change", ["arguments SET block = '['", "calls SET cells = x'00'", "timings SET block = '{}1'"]
)
def test_damage_is_an_error(study, journal, change):
    shutil.copy(study[0], journal)
    edit(journal, f"UPDATE {change}")
    with pytest.raises(farcall.JournalError, match="damaged"):
        rows(journal, "fit")


def test_a_result_names_the_run_that_computed_it(journal):
    for numbers in [-1, -2], [-3, -1]:
        with executor(journal) as ex:
            ex.array(abs, numbers)
    earlier, later = (list(farcall.records(journal, "abs", run)) for run in (1, 2))
    assert [(row["x"], row["result"], row["run"]) for row in earlier] == [(-1, 1, 1), (-2, 2, 1)]
    assert [(row["x"], row["result"], row["run"]) for row in later] == [(-3, 3, 2), (-1, 1, 1)]
    assert later[1] == earlier[0] | {"task": "abs[1]"}
    assert list(farcall.records(journal, "abs")) == earlier + later
    tidying.forget(journal, "abs")
    assert column(journal, "abs", "state", 2) == ["pending", "pending"]


def test_a_live_run_and_a_cancelled_one(journal):
    with executor(journal) as ex:
        naps = ex.options(name="nap").array(time.sleep, [0, 600, 0])
        naps[0].result()
        assert column(journal, "nap", "state") == ["done", "pending", "pending"]
        assert column(journal, "nap", "args.0") == [0, 600, 0]
        naps.cancel()
        wait_until(lambda: column(journal, "nap", "state") == ["done", "cancelled", "cancelled"])


def test_many_rows_in_many_pieces_and_ranges_are_stored_once(journal):
    def quotient(x, y, note):
        return x / (y % 1000)

    count = 40_000
    with executor(journal) as ex:
        ex.array(quotient, (n / 2 for n in range(count)), range(count), note="shared" * 20)
        for n in range(3000):
            ex.submit(divmod, n, 7)
    expected = [(n / 2, n, n / 2 / (n % 1000) if n % 1000 else None) for n in range(count)]
    assert [(row["x"], row["y"], row["result"]) for row in farcall.records(journal, "quotient")] == expected
    found = [(row["x"], row["result.0"], row["result.1"]) for row in farcall.records(journal, "divmod")]
    assert found == [(n, *divmod(n, 7)) for n in range(3000)]
    with farcall.journal.schema.reading(journal) as database:
        query = "SELECT sum(length(block)) FROM arguments WHERE stage = 0 AND position > 0"
        assert database.execute(query).fetchone()[0] < 300


@pytest.mark.parametrize("version", [1, 2])
def test_earlier_formats_give_rows_without_arguments(tmp_path, journal, version):
    shutil.unpack_archive(ROOT / "tests" / "journal" / "formats" / f"format-{version}.zip", tmp_path)
    before = journal.read_bytes()
    found = rows(journal, "int")
    assert [row["result"] for row in found] == [3, 1, None, 1] and found[2]["error"].startswith("ValueError")
    assert list(found[0]) == ["task", "state", "result", "error"]
    assert column(journal, "Fraction", "result") == [fractions.Fraction(11, 2)]
    assert column(journal, "bytes", "result") == ["<3,145,728 bytes>"]
    assert journal.read_bytes() == before


def as_a_result(value):
    """The fields of a value that is packed as a worker packs it."""
    packed = farcall.packing.parts.pack(value, leave_out_classes=True, in_band=True)
    cell = (b"".join(packed.pieces),), (), tuple(map(definition_of, packed.externals))
    return spread("x", Sketcher(None, {}).value(value if is_atom(value) else cell))


def kinds_of_values():
    import attrs
    import numpy as np
    import omegaconf
    import pandas as pd
    import pydantic

    @dataclasses.dataclass(frozen=True, slots=True)
    class Frozen:
        a: int

    @dataclasses.dataclass(slots=True)
    class Slots:
        a: int

    @attrs.define
    class Attrs:
        a: int

    class Pydantic(pydantic.BaseModel):
        a: int

    class Plain:
        def __init__(self):
            self.a, self._cache = 1, 2

    class Colour(enum.Enum):
        RED = "RED"

    class Metres(float):
        pass

    class Settings(dict):
        def __setitem__(self, key, value):
            super().__setitem__(key, value)

    cycle = {}
    cycle["self"] = cycle
    moment = datetime.datetime(2026, 3, 2, 9, 14, 0, 5)
    themselves = [
        *[None, True, 3, 1 << 70, 2.5, 1 + 2j, "é" * 1000, Path("out/a.h5"), decimal.Decimal("1.10")],
        *[fractions.Fraction(1, 3), moment, moment.date(), moment.time(), datetime.timedelta(1, 2, 3)],
        *[moment.replace(tzinfo=datetime.UTC), moment.replace(tzinfo=zoneinfo.ZoneInfo("UTC"))],
    ]
    with_a = [Frozen(1), Slots(1), Attrs(a=1), Pydantic(a=1), Plain(), argparse.Namespace(a=1), Settings(a=1)]
    with_a += [collections.namedtuple("Pair", "a")(1), collections.OrderedDict(a=1), collections.Counter(a=1)]
    with_a += [collections.defaultdict(int, a=1)]
    singles = [
        *[(value, value) for value in themselves],
        *[(np.float32(0.5), 0.5), (np.float64(0.1), 0.1), (np.int8(-3), -3), (np.True_, True), (np.str_("é"), "é")],
        *[(np.array(2.0), 2.0), (np.datetime64("2026-03-02"), moment.date()), (np.datetime64(moment, "ns"), moment)],
        *[(pd.Timestamp(moment), moment), (pd.NaT, None), (Colour.RED, "RED"), (Metres(2), 2.0), (Plain, "Plain")],
        (KeyError(1), "<KeyError>"),
        *[(pd.NA, None), (pd.Timedelta("1h"), datetime.timedelta(hours=1)), (range(3), "range(0, 3)")],
        (uuid.UUID(int=5), "00000000-0000-0000-0000-000000000005"),
        *[("x" * 1001, "<text of 1,001 characters>"), (b"ab", "<2 bytes>"), (list(range(17)), "<list of 17>")],
        *[({1}, "<set of 1>"), (dict.fromkeys(range(300)), "<dict of 300>"), (cycle, "<dict of 1>")],
        *[(np.zeros((2, 3)), "<array of 2 x 3 float64>"), (pd.DataFrame({"a": [1]}), "<DataFrame>")],
    ]
    config = omegaconf.OmegaConf.create({"a": {"b": [1, "c"]}, "home": "${oc.env:HOME}"})
    return [
        *[(value, {"x": field}) for value, field in singles],
        *[(value, {"x.a": 1}) for value in with_a],
        *[(value, {"x.0": 1, "x.1": 2}) for value in ((1, 2), [1, 2], np.array([1, 2]))],
        (np.array(["a", "bc"]), {"x.0": "a", "x.1": "bc"}),
        ({"a.b": 1, "a": {"b": 2}, 1: 3, "1": 4}, {"x.a.b": 1, "x.a.b_": 2, "x.1": 3, "x.1_": 4}),
        (config, {"x.a.b.0": 1, "x.a.b.1": "c", "x.home": "${oc.env:HOME}"}),
    ]


def test_a_value_has_the_same_fields_as_an_argument_and_as_a_result():
    def typed(fields):
        return {name: (type(field), field) for name, field in fields.items()}

    for value, expected in kinds_of_values():
        assert typed(spread("x", value)) == typed(expected), f"argument {type(value)}"
        assert typed(as_a_result(value)) == typed(expected), f"result {type(value)}"


def test_reading_a_result_runs_nothing(tmp_path):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert spread("x", Sketcher(None, {}).value(pickle.dumps({"a": 1, "b": Hostile()})))["x.a"] == 1
    assert not (tmp_path / "ran").exists()
    assert Sketcher(None, {}).value(b"\x80\x05garbage") == "<a value that needs its code>"


def test_describing_an_argument_calls_none_of_its_methods():
    class Touchy:
        def __getattribute__(self, name):
            raise AssertionError(name)

        __repr__ = __len__ = __iter__ = __getattribute__

    assert spread("x", [Touchy(), farcall.per_worker(pytest.fail)]) == {"x.0": "<Touchy>", "x.1": "<per_worker>"}


LAB = """
    import dataclasses, typing

    @dataclasses.dataclass(frozen=True, slots=True)
    class Point:
        lr: float
        depth: int

    class Score(typing.NamedTuple):
        loss: float
        point: Point

    def fit(point):
        import numpy
        return Score(numpy.float64(point.lr * point.depth), point)
"""
GRID = """
    import farcall, lab
    with farcall.Executor(workers=1, journal="../run.farcall") as ex:
        ex.array(lab.fit, [lab.Point(lr, depth) for lr in (0.5, 0.25) for depth in (2, 4)])
"""
HYDRA = """
    import farcall, hydra

    def fit(cfg):
        return cfg.model.lr * cfg.model.depth

    @hydra.main(version_base=None, config_path=".", config_name="config")
    def main(cfg):
        with farcall.Executor(workers=1, journal="../run.farcall") as ex:
            ex.submit(fit, cfg)

    main()
"""
NOTEBOOK = """
    from IPython import InteractiveShell

    shell = InteractiveShell.instance()
    for cell in [
        "import farcall; ex = farcall.Executor(workers=1, journal='../run.farcall')",
        "ex.options(name='fit').submit(int); ex = farcall.Executor(workers=1, journal='../run.farcall')",
        "def fit(lr, depth): return {'loss': lr * depth}",
        "list(ex.map(fit, [0.5, 0.5], [2, 4]))",
        "def fit(depth, lr): return {'loss': lr * depth}",
        "[ex.submit(fit, depth, lr=0.25).result() for depth in (2, 4)]",
    ]:
        shell.run_cell(cell, store_history=True).raise_error()
"""


@pytest.mark.parametrize(
    ("source", "words", "names"),
    [
        (GRID, [], ["point.lr", "point.depth", "result.loss", "result.point.depth"]),
        (HYDRA, ["-m", "model.lr=0.5,0.25", "model.depth=2,4"], ["cfg.model.lr", "cfg.model.depth", "result"]),
        (NOTEBOOK, [], ["lr", "depth", "result.loss"]),
    ],
    ids=["grid", "hydra", "notebook"],
)
def test_a_study_reads_back_without_its_code(tmp_path, journal, source, words, names):
    import pandas

    project = tmp_path / "project"
    write_script(project, LAB, "lab.py")
    write_script(project, "model: {lr: 1, depth: 1}", "config.yaml")
    run_script(project, source, *words, env={"IPYTHONDIR": str(project)})
    shutil.rmtree(project)
    reader = f"""
import pickle, sys, farcall
rows = list(farcall.records({str(journal)!r}, "fit"))
assert not {{"numpy", "omegaconf", "lab"}} & sys.modules.keys()
print(pickle.dumps(rows).hex())
"""
    table = pandas.DataFrame(pickle.loads(bytes.fromhex(run_python("-c", reader, cwd=tmp_path).stdout)))
    by_hand = [[lr, depth, lr * depth, depth][: len(names)] for lr in (0.5, 0.25) for depth in (2, 4)]
    pandas.testing.assert_frame_equal(table[names], pandas.DataFrame(by_hand, columns=names))
    if source is NOTEBOOK:
        assert run_python("-m", "farcall", "runs", journal, 2, "In[5]").stdout.startswith("def fit(depth, lr)")
