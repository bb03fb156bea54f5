import pytest

import farcall

from support.crossing import case_names, cross
from support.processes import ROOT, run_script

CASES = ROOT / "tests/packing/library_cases.py"


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    for library in "beartype", "duckdb", "mpmath", "pint", "pydantic", "scipy", "wrapt":
        pytest.importorskip(library)
    return cross(CASES, tmp_path_factory.mktemp("libraries"), "farcall")


@pytest.mark.parametrize("case", case_names(CASES))
def test_it_travels_or_is_refused(outcomes, case):
    assert outcomes[case] == "ok", outcomes[case]


def test_as_function_argument_global_and_result_and_again_from_a_journal(tmp_path):
    for library in "duckdb", "mpmath", "pydantic", "wrapt":
        pytest.importorskip(library)
    source = """
        import operator, duckdb, farcall, pydantic, wrapt
        from duckdb import connect
        from mpmath import mp, mpf

        @wrapt.decorator
        def plus_one(wrapped, instance, args, kwargs):
            return wrapped(*args, **kwargs) + 1

        @plus_one
        def wrapped(n):
            print("ran")
            return n

        @pydantic.validate_call
        def validated(n: int):
            return n + 1

        def third(make):
            with mp.workdps(50):
                return make(1) / mpf(3)

        with farcall.Executor(workers=1, progress=False, journal="job.farcall") as ex:
            for f, n in (wrapped, 1), (validated, "1"):
                assert ex.submit(f, n).result() == ex.submit(operator.call, f, n).result() == 2
                assert ex.submit(lambda f: f, f).result().__name__ == f.__name__
            assert ex.submit(lambda: (wrapped(1), validated("1"))).result() == (2, 2)
            assert ex.submit(lambda: connect).result() is duckdb.connect
            assert ex.submit(third, mpf).result() == third(mpf)
    """
    first, second = run_script(tmp_path, source), run_script(tmp_path, source)
    assert "ran" in first.stdout and "ran" not in second.stdout and not first.stderr


def test_mpmaths_context_travels_by_name_at_any_precision():
    mpmath = pytest.importorskip("mpmath")
    for part in mpmath.mp, mpmath.sin, mpmath.quad, mpmath.mpf:
        usual = farcall.dumps(part)
        with mpmath.workdps(50):
            assert farcall.dumps(part) == usual
    third = mpmath.mpf(1) / 3
    with mpmath.workdps(5):
        assert farcall.loads(farcall.dumps(third)) == third


def arrow_columns(pa):
    numbers = pa.array([None if n % 7 == 0 else n for n in range(50_000)])
    words = pa.array([f"a word that is long {n}" for n in range(50_000)])
    views, offsets = words.cast(pa.string_view()), pa.array(range(50_001), pa.int32())
    return {
        "numbers": numbers,
        "flags": pa.array([True, False, None] * 100_000)[:50_000],
        "words": words,
        "views": views,
        "lists": pa.ListArray.from_arrays(offsets, words),
        "lists of views": pa.ListArray.from_arrays(offsets, views),
        "list views": pa.ListViewArray.from_arrays(offsets[:-1], [1] * 50_000, numbers),
        "records": pa.StructArray.from_arrays([numbers, views], ["n", "word"]),
        "categories": pa.array(["a", "b"] * 25_000).dictionary_encode(),
        "maps": pa.MapArray.from_arrays(offsets, words, numbers),
        "uuids": pa.array([bytes(16)] * 50_000, pa.uuid()),
    }


def test_an_arrow_slice_leaves_its_parent_behind():
    pa = pytest.importorskip("pyarrow")
    columns = arrow_columns(pa)
    table = pa.table(columns, metadata={"from": "test"})
    wholes = {
        **columns,
        "table": table,
        "batch": table.to_batches()[0],
        "chunks": pa.chunked_array([columns["words"]] * 2),
    }
    for name, whole in wholes.items():
        for part in whole.slice(5003, 10), whole.slice(0, 10), whole.slice(49_995, 10), whole.slice(9, 0):
            payload = farcall.dumps(part)
            copy = farcall.loads(payload)
            assert len(payload) < 10_000 and type(copy) is type(part) and copy.equals(part), name
    assert farcall.loads(farcall.dumps(table[:3])).schema.metadata == {b"from": b"test"}


def test_a_whole_arrow_array_keeps_its_own_recipe():
    pa = pytest.importorskip("pyarrow")
    for name, column in arrow_columns(pa).items():
        assert name == "flags" or farcall.packing.registry.rule_for(type(column))(column) is NotImplemented, name
