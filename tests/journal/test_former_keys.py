"""What the first release recorded is found by the keys that it had then. Only Python 3.11 has a stored journal."""

import ast
import shutil
from pathlib import Path

import pytest

from support.processes import run_python

pytestmark = pytest.mark.slow

FORMATS = Path(__file__).with_name("formats")


@pytest.fixture
def recorded(tmp_path):
    shutil.unpack_archive(FORMATS / "former-python3.11.zip", tmp_path)
    return without_method(ast.literal_eval((tmp_path / "printed.txt").read_text()))


def without_method(results):
    """A `per_worker` object's method, as an argument, was then that of a copy. Those calls run again once."""
    return {name: values for name, values in results.items() if name != "method"}


def run(folder, twins=4):
    done = run_python(FORMATS / "former.py", twins, cwd=folder)
    warnings = [line for line in done.stderr.splitlines(keepends=True) if not line.startswith("noise has changed")]
    return without_method(ast.literal_eval(done.stdout)), "".join(warnings)


def test_every_call_is_found_again(tmp_path, recorded):
    assert run(tmp_path) == (recorded, "")


def test_the_data_that_a_former_key_covers_keeps_its_results_true(tmp_path, recorded):
    (tmp_path / "factor.txt").write_text("8")
    edited, warnings = run(tmp_path, twins=6)
    assert [value for value, _ in edited["data"]] == [8, 0, 8]
    assert "scale has changed" in warnings and warnings.count("\n") == 1
    assert edited["twins"][:7] == recorded["twins"] and len(set(edited["twins"])) == 9
    assert edited | {"data": 0, "twins": 0} == recorded | {"data": 0, "twins": 0}
    # Results of both formats, side by side in one array.
    assert run(tmp_path, twins=6) == (edited, "")
