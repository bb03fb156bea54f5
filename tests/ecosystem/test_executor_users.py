"""Libraries that take any `concurrent.futures.Executor`."""

import asyncio
import os

import pytest

import farcall


@pytest.fixture(scope="module")
def executor():
    with farcall.Executor(workers=2) as executor:
        yield executor


def test_asyncio(executor):
    async def main():
        loop = asyncio.get_running_loop()
        assert await loop.run_in_executor(executor, os.getpid) != os.getpid()
        calls = [loop.run_in_executor(executor, lambda n: 6 // n, n) for n in range(4)]
        return await asyncio.gather(*calls, return_exceptions=True)

    error, *values = asyncio.run(main())
    assert type(error) is ZeroDivisionError and values == [6, 3, 2]


def test_dask_collections(executor):
    dask, arrays = pytest.importorskip("dask"), pytest.importorskip("dask.array")
    total = (arrays.arange(1000, chunks=100) ** 2).sum()
    squares, pid = dask.compute(total, dask.delayed(os.getpid)(), scheduler=executor)
    assert squares == sum(n * n for n in range(1000)) and pid != os.getpid()
    with pytest.raises(ZeroDivisionError):
        dask.compute(dask.delayed(divmod)(1, 0), scheduler=executor)


def test_dask_keeps_every_worker_busy(executor, tmp_path):
    dask = pytest.importorskip("dask")

    def meet(n):
        from support.processes import wait_until

        (tmp_path / str(n)).touch()
        return wait_until(lambda: len(os.listdir(tmp_path)) == 2)

    assert dask.compute(*map(dask.delayed(meet), range(2)), scheduler=executor) == (True, True)
