"""Calls to a web service that takes half a second for each, beside a program that uses only `asyncio`."""

import asyncio
import contextlib
import functools
import tempfile
import time

from timing import Contender
from web_call import call

import farcall

AT_ONCE, IN_A_SECOND = 200, 500


async def by_asyncio(count, port):
    places, next_start = asyncio.Semaphore(AT_ONCE), 0.0

    async def within_the_limits(number):
        nonlocal next_start
        async with places:
            start = max(next_start, time.monotonic())
            next_start = start + 1 / IN_A_SECOND
            await asyncio.sleep(start - time.monotonic())
            return await call(number, port)

    return await asyncio.gather(*map(within_the_limits, range(count)))


@contextlib.contextmanager
def executor(*, has_journal):
    with (
        tempfile.TemporaryDirectory() as folder,
        farcall.Executor(workers=2, journal=f"{folder}/run.farcall" if has_journal else None, progress=False) as ex,
    ):
        yield ex


def by_farcall(ex, count, port):
    limited = ex.options(concurrency=AT_ONCE, rate=f"{IN_A_SECOND}/s")
    return list(limited.array(call, range(count), port=port).results())


def by_a_new_executor(count, port, *, has_journal):
    with executor(has_journal=has_journal) as ex:
        return by_farcall(ex, count, port)


def run(table):
    from support import web_service

    count = table.size(2000)
    squares = [number**2 for number in range(count)]
    with web_service.running(seconds=min(0.5, 50 * table.scale), most_at_once=AT_ONCE) as port:
        peers = {"plain `asyncio`": Contender(lambda: asyncio.run(by_asyncio(count, port)), squares)}
        for has_journal, ending in (False, ""), (True, ", with a journal"):
            workload = f"2,000 web calls of 0.5 s, 200 at once{ending}"
            with executor(has_journal=has_journal) as ex:
                ours = Contender(functools.partial(by_farcall, ex, count, port), squares)
                table.compare(workload, ours, peers, rates=False)
            ours = Contender(functools.partial(by_a_new_executor, count, port, has_journal=has_journal), squares)
            table.compare(f"{workload}, and the executor's start and close", ours, peers, rates=False)
