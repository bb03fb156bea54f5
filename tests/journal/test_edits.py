"""What runs again after a change, and what does not. Each run is a new process with another hash seed."""

import pytest

from support.resuming import Job

EDITABLE = """
    import dataclasses
    import lab

    RATE = 100

    def helper(x):
        return x + 200

    @dataclasses.dataclass
    class Model:
        size: int
        def weight(self):
            return self.size * 300

    def body(x): ran("body"); return x + 400
    def by_helper(x): ran("by_helper"); return helper(x)
    def by_constant(x): ran("by_constant"); return x + RATE
    def by_class(x): ran("by_class"); return Model(x).weight()
    def by_instance(model): ran("by_instance"); return model.weight()
    def by_module(x): ran("by_module"); return lab.scale(x)
    def by_default(x, k=600): ran("by_default"); return x + k
    def by_keyword(x, k): ran("by_keyword"); return x + k
    def by_shared(x, table): ran("by_shared"); return x + table["k"]
    def after_body(x): ran("after_body"); return -x
    def ordered(x): ran("ordered"); return x
    def untouched(x): ran("untouched"); return sorted({"a", "b", "c"} & x)
    def after_untouched(x): ran("after_untouched"); return x

    def closing_over(k):
        def by_closure(x): ran("by_closure"); return x + k
        return by_closure

    def jobs(call):
        first, same = call(ex, body, 1), call(ex, untouched, {"c", "a", "z"})
        return [
            first, same, call(ex, after_body, first), call(ex, after_untouched, same),
            call(ex.options(after=first), ordered, 1), call(ex, by_instance, Model(2)),
            call(ex, by_keyword, 1, k=700), call(ex, by_shared, 1, table=farcall.share({"k": 800})),
            *[call(ex, f, 1) for f in (by_helper, by_constant, by_class, by_module, by_default, closing_over(900))],
        ]

    with farcall.Executor(workers=1, journal="run.farcall") as ex:
        singly = jobs(lambda ex, f, x, **k: ex.submit(f, x, **k))
        arrays = jobs(lambda ex, f, x, **k: ex.array(f, x if isinstance(x, farcall.Array) else [x], **k))
    values = [future.result() for future in singly]
    assert values == [array[0].result() for array in arrays]
    print(values)
"""


def test_an_edit_reruns_its_tasks_and_their_dependents_only(tmp_path):
    job, module = Job(tmp_path), tmp_path / "lab.py"
    module.write_text("def scale(x):\n    return x * 500\n")
    first = job.run(EDITABLE)
    assert first.value == [401, ["a", "c"], -401, ["a", "c"], 1, 600, 701, 801, 201, 101, 300, 500, 601, 901]
    assert len(first.ran) == 28

    module.write_text("# A remark.\n\ndef scale(x):\n    return x * 500\n")
    assert job.run(EDITABLE.replace("    def ", "\n    # A remark.\n    def ", 1)) == (first.value, [], "")

    module.write_text("def scale(x):\n    return x * 510\n")
    edited = job.run(EDITABLE.replace("00", "10"))
    assert edited.value == [411, ["a", "c"], -411, ["a", "c"], 1, 620, 711, 811, 211, 111, 310, 510, 611, 911]
    assert edited.ran == [name for name in first.ran if "untouched" not in name]
    assert edited.stderr.count("by_helper has changed") == 1
    assert "untouched" not in edited.stderr

    module.write_text("def scale(x):\n    return x * 500\n")
    assert job.run(EDITABLE) == (first.value, [], "")


def test_listed_files_count_and_a_journal_among_them_does_not(tmp_path):
    source = """
        def read(name): ran(name); return farcall.locate(name).read_text()
        with farcall.Executor(workers=1, files=["data"], journal="data/results.db") as ex:
            print(repr(ex.submit(read, "data/table").result()))
    """
    job, table = Job(tmp_path), tmp_path / "data" / "table"
    table.parent.mkdir()
    table.write_text("one")
    assert job.run(source) == ("one", ["data/table"], "")
    assert job.run(source) == ("one", [], "")
    table.write_text("two")
    assert job.run(source)[:2] == ("two", ["data/table"])


def test_every_kind_of_dependency_resumes_and_follows_its_inputs(tmp_path):
    source = """
        def make(x): ran("make", x); return x
        def use(name, *inputs, **more): ran(name); return inputs, more
        def row(*inputs, name, **more): ran(name); return inputs, more

        with farcall.Executor(workers=2, journal="run.farcall") as ex:
            a, i = ex.array(make, [0, 1, 2, int(sys.argv[1])]), farcall.index(2)
            arrays = [
                ex.array(row, a, name="each"),
                ex.array(row, a[2 * i], a[2 * i + 1], name="pairs"),
                ex.array(row, a[: 2 * i + 2], i, name="running"),
                ex.array(row, [a[0], {"k": a[3]}, 7], name="column"),
                ex.array(row, range(2), name="gate", low=a[:2]),
                ex.options(after=a[i + 2]).array(row, i, name="after"),
            ]
            futures = [ex.submit(use, "whole", a), ex.submit(use, "some", a[[2, 0]], k=[a[1]])]
            values = [list(array.results()) for array in arrays] + [future.result() for future in futures]
            values += ex.map(lambda x: row(x, name="stream"), [a[0], a[3], 5], buffersize=2)
            values += ex.map(lambda x: row(x, name="map"), a)
        print(values)
    """
    job = Job(tmp_path)
    first = job.run(source, 33)
    assert job.run(source, 33) == (first.value, [], "")
    changed = job.run(source, 44)
    assert repr(changed.value) == repr(first.value).replace("33", "44")
    assert changed.ran == ["after", "column", "each", "make 44", "map", "pairs", "running", "stream", "whole"]


def test_calls_that_look_alike_never_share_a_result(tmp_path):
    source = """
        import collections, decimal, pathlib

        def show(*args, **keywords): return repr((args, keywords))

        with farcall.Executor(workers=1, journal="run.farcall") as ex:
            a = ex.array(int, ["0", "1"])
            f, g = ex.submit(int, "5"), ex.submit(int, "6")
            pairs = [
                (1, 1.0), (1, True), (0.0, -0.0), (1, "1"), (None, "None"), ("a", b"a"), ([1], (1,)),
                ({"a": 1, "b": 2}, {"b": 2, "a": 1}), ({}, collections.OrderedDict()), (2**300, 2**300 + 1),
                (decimal.Decimal("1.0"), decimal.Decimal("1.00")), ("p", pathlib.PurePath("p")), ("x" * 999, "x" * 998),
                (a[0], a[:1]), (a[1], a[[1]]), ([a[0]], [a[:1]]), (a[:], a[::-1]), (f, g), ([f, g], [g, f]),
                ([f, g, f], [f, g, g]), ({"x": f}, {"y": f}), (f, 2), (f, 3), ({1}, frozenset({1})),
            ]
            values = [pair[int(sys.argv[1])] for pair in pairs]
            futures = [ex.submit(show, number, value) for number, value in enumerate(values)]
            futures += [ex.array(show, [number], k=value)[0] for number, value in enumerate(values)]
            futures += ex.array(show, range(len(values)), values)
        print([future.result() for future in futures])
    """
    job = Job(tmp_path)
    job.run(source, 0)
    resumed = job.run(source, 1).value
    job.journal.unlink()
    assert resumed == job.run(source, 1).value


def test_reused_values_are_of_the_scripts_own_classes(tmp_path):
    source = """
        import collections, dataclasses, enum

        class Colour(enum.Enum):
            RED, BLUE = 1, 2

        @dataclasses.dataclass(frozen=True)
        class Point:
            x: int
            colour: Colour

        def scaled(k):
            class Scale:
                def of(self, x): return k * x
            return Scale

        Double, Triple = scaled(2), scaled(3)
        Pair, Other = collections.namedtuple("Pair", "a b"), collections.namedtuple("Pair", "c d")
        Lone = collections.namedtuple("Lone", "x y")

        def make(x):
            ran("make")
            own = collections.namedtuple("Lone", "p q")(5, 6)
            return Point(x, Colour.BLUE), Double(), Triple(), Pair(1, 2), Other(3, 4), own, Lone, bytes(x << 21)

        def check(made, attempt):
            point, double, triple, pair, other, own, lone, data = made
            assert point == Point(point.x, Colour.BLUE) and point.colour is Colour.BLUE
            assert [type(double), type(triple), type(pair), type(other), lone] == [Double, Triple, Pair, Other, Lone]
            return point.x, double.of(1), triple.of(1), other.c, own.q, len(data)

        with farcall.Executor(workers=1, journal="run.farcall") as ex:
            made = [ex.submit(make, 0), *ex.array(make, [0, 1])]
            there = [ex.submit(check, future, sys.argv[1]).result() for future in made]
        assert there == [check(future.result(), 0) for future in made]
        print(there)
    """
    job, expected = Job(tmp_path), [(0, 2, 3, 3, 6, 0), (0, 2, 3, 3, 6, 0), (1, 2, 3, 3, 6, 1 << 21)]
    assert job.run(source, 1) == (expected, ["make"] * 3, "")
    again = job.run(source, 2)
    assert again[:2] == (expected, [])
    assert again.stderr.count("\n") == 1 and "in check#0, the argument attempt differs" in again.stderr


def test_without_a_stable_fingerprint_a_task_runs_again_and_says_why(tmp_path):
    source = """
        import importlib
        def computed(name): ran(name); return importlib.import_module(name).__name__
        with farcall.Executor(workers=1, journal="run.farcall") as ex:
            print(repr(ex.submit(computed, "json").result()))
    """
    job = Job(tmp_path)
    job.run(source)
    again = job.run(source)
    assert again[:2] == ("json", ["json"])
    assert "computed has no stable fingerprint" in again.stderr
    assert "has changed" not in again.stderr


@pytest.mark.parametrize("how", ["1 / 0", pytest.param("os._exit(1)", marks=pytest.mark.slow)])
def test_failed_tasks_and_their_dependents_are_tried_again(tmp_path, how):
    source = f"""
        def fragile(x):
            ran(x)
            # What is asked of /proc does not count, as a service that has been mended does not.
            return {how} if x == 1 and not os.path.exists("/proc/self/cwd/mended") else x

        def double(x): ran("double", x); return 2 * x

        with farcall.Executor(workers=1, journal="run.farcall") as ex:
            futures = [ex.submit(double, ex.submit(fragile, x)) for x in range(3)]
            futures += ex.array(double, ex.array(fragile, range(3)))
        print([type(future.exception()).__name__ if future.exception() else future.result() for future in futures])
    """
    job = Job(tmp_path)
    assert job.run(source).value == [0, "DependencyFailed", 4] * 2
    assert job.run(source.replace("range(3)", "[0, 2]")) == ([0, 4] * 2, [], "")
    (tmp_path / "mended").touch()
    assert job.run(source) == ([0, 2, 4] * 2, ["1", "1", "double 1", "double 1"], "")


def test_changes_inside_callables_and_numpy_columns_are_seen(tmp_path):
    pytest.importorskip("numpy")
    source = """
        import functools, numpy

        K = int(sys.argv[1])
        STATE = {"k": 0}

        class Scaler:
            def __init__(self, k): self.k = k
            def __call__(self, x): return self.k * x

        def apply(f): return f(1), noise()
        def state(x): return STATE["k"], noise()
        def lookup(table): return table["k"], noise()
        def show(x): return repr(x), noise()

        with farcall.Executor(workers=1, journal="run.farcall") as ex:
            callables = [lambda x: K, functools.partial(max, K), Scaler(K), Scaler(K).__call__]
            futures = [*(ex.submit(apply, f) for f in callables), *ex.array(apply, callables)]
            futures.append(ex.submit(lookup, farcall.per_worker(dict, k=K)))
            for STATE["k"] in K, 10 * K:
                futures += [ex.submit(state, 0), *ex.array(state, [0])]
            for column in numpy.zeros(2, f"f{2 * K}"), numpy.zeros((2, K)), numpy.full(2, K, object):
                futures += ex.array(show, column)
        print([future.result() for future in futures])
    """
    job = Job(tmp_path)
    first = job.run(source, 2)
    assert job.run(source, 2) == first
    changed = job.run(source, 4).value
    assert [value for value, _ in changed[:13]] == [4] * 11 + [40] * 2
    assert all(old[0] != new[0] for old, new in zip(first.value, changed, strict=True))


@pytest.mark.slow
@pytest.mark.engine
def test_a_run_resumes_on_another_back_end(tmp_path):
    pytest.importorskip("distributed")
    source = """
        import lab

        def measure(made, attempt): return made[0], len(made[1]), attempt

        if __name__ == "__main__":
            with farcall.Executor(sys.argv[1], workers=1, journal="run.farcall") as ex:
                print(list(ex.array(measure, ex.array(lab.make, [1, 3 << 20]), attempt=sys.argv[1]).results()))
    """
    (tmp_path / "lab.py").write_text("import os\n\ndef make(size):\n    return os.urandom(8), bytes(size)\n")
    job = Job(tmp_path)
    first = job.run(source, "local").value
    assert job.run(source, "dask").value == [(drawn, size, "dask") for drawn, size, _ in first]
