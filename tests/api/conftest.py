import pytest

import farcall


@pytest.fixture(scope="module")
def ex():
    with farcall.Executor("local", workers=2, progress=False) as executor:
        yield executor
