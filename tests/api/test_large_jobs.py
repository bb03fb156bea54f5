import operator
import os
import zlib

import pytest

import farcall

from support.engines import LOCAL_DASK_RAY, backend_url

pytestmark = pytest.mark.large


@pytest.fixture(scope="module", params=LOCAL_DASK_RAY)
def ex(request):
    with backend_url(request.param) as url, farcall.Executor(url, workers=2, progress=False) as executor:
        yield executor


def test_ten_thousand_submits_of_a_long_list(ex):
    futures = [ex.submit(lambda words, i: (len(words), words[i], i), ["hello"] * 10000, i) for i in range(10_000)]
    assert [future.result() for future in futures] == [(10000, "hello", i) for i in range(10_000)]


def test_ten_thousand_submits_of_distinct_bytes(ex):
    blocks = (os.urandom(20_000) for _ in range(10_000))
    pairs = [(ex.submit(zlib.crc32, block), zlib.crc32(block)) for block in blocks]
    assert all(future.result() == checksum for future, checksum in pairs)


def test_an_argument_of_two_and_a_half_gigabytes(ex):
    data = os.urandom(1_000_003) * 2500
    assert ex.submit(lambda data: (len(data), zlib.crc32(data)), data).result() == (len(data), zlib.crc32(data))


def test_a_chain_of_a_hundred_thousand(ex):
    last = ex.submit(int)
    for _ in range(100_000):
        last = ex.submit(operator.add, last, 1)
    assert last.result() == 100_000
