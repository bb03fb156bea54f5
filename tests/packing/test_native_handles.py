"""Each case in native_cases/ goes between fresh processes, by farcall and by cloudpickle under install()."""

import functools
from pathlib import Path

import pytest

from support.crossing import case_names, cross

CASES = Path(__file__).parent / "native_cases"
NEEDS = {"ctypes": ["scipy"], "cffi": ["cffi", "scipy"], "numba": ["numba", "scipy"], "numba_extras": ["cffi", "numba"]}
# install() does not change how data without ctypes pointers pickles or fails, nor how deep a pickler goes.
LEFT_TO_CLOUDPICKLE = {"shared_array", "views_still_alias_their_owner", "long_chain", "struct_reference"}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    @functools.cache
    def run(library, serializer):
        for module in NEEDS[library]:
            pytest.importorskip(module)
        try:
            return cross(CASES / f"for_{library}.py", tmp_path_factory.mktemp(library), serializer)
        except AssertionError as crash:
            return dict.fromkeys(case_names(CASES / f"for_{library}.py"), str(crash))

    return run


LONG = {
    ("numba_extras", "farcall"): pytest.mark.slow,
    ("numba_extras", "cloudpickle"): pytest.mark.large,
    ("numba", "cloudpickle"): pytest.mark.slow,
}


@pytest.mark.parametrize(
    ("library", "serializer", "case"),
    [
        pytest.param(library, serializer, case, marks=LONG.get((library, serializer), ()))
        for library in NEEDS
        for serializer in ("farcall", "cloudpickle")
        for case in case_names(CASES / f"for_{library}.py")
        if serializer == "farcall" or case not in LEFT_TO_CLOUDPICKLE
    ],
)
def test_case(outcomes, library, serializer, case):
    outcome = outcomes(library, serializer)[case]
    assert outcome == "ok", outcome
