import pytest

from support.processes import run_python, write_script

SOURCE = """
    from concurrent.futures import Executor, Future
    from typing import assert_type

    import farcall

    def label(n: int) -> str:
        return str(n)

    def width(text: str) -> float:
        return len(text)

    with farcall.Executor() as ex:
        standard: Executor = ex
        assert_type(ex.submit(label, 1), Future[str])
        assert_type(ex.submit(width, ex.submit(label, 1)).result(), float)
        assert_type(ex.options(retries=1).submit(label, 1).result(), str)
        assert_type(next(ex.map(label, range(3), buffersize=2)), str)
        labels = ex.array(label, range(3))
        assert_type(labels, farcall.Array[str])
        assert_type(labels[0].result(), str)
        assert_type(list(labels.results()), list[str])
        assert_type(next(labels.as_completed()), tuple[int, str])
        assert_type(ex.array(width, labels[farcall.index(3)]), farcall.Array[float])
        wrong: int = ex.submit(label, 1).result()
"""


@pytest.mark.slow
def test_mypy_infers_result_types(tmp_path):
    pytest.importorskip("mypy")
    done = run_python("-m", "mypy", "--strict", write_script(tmp_path, SOURCE), cwd=tmp_path, check=False)
    errors = [line for line in done.stdout.splitlines() if ": error: " in line]
    assert len(errors) == 1 and 'expression has type "str", variable has type "int"' in errors[0], done.stdout
