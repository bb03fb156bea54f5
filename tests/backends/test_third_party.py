from pathlib import Path

import pytest

from farcall.testing import Conformance


@pytest.fixture(scope="module")
def backend():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).with_name("third_party"))
        yield "threads://here"


@pytest.mark.slow
class TestThirdParty(Conformance):
    pass
