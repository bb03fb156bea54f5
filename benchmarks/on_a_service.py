"""Calls to a web service that takes half a second for each, beside a program that uses only `asyncio`."""

import asyncio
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


def by_farcall(count, port, *, has_journal):
    with (
        tempfile.TemporaryDirectory() as folder,
        farcall.Executor(workers=2, journal=f"{folder}/run.farcall" if has_journal else None, progress=False) as ex,
    ):
        limited = ex.options(concurrency=AT_ONCE, rate=f"{IN_A_SECOND}/s")
        return list(limited.array(call, range(count), port=port).results())


def run(table):
    from support import web_service

    count = table.size(2000)
    squares = [number**2 for number in range(count)]
    with web_service.running(seconds=min(0.5, 50 * table.scale), most_at_once=AT_ONCE) as port:
        peer = Contender(lambda: asyncio.run(by_asyncio(count, port)), squares)
        for has_journal, ending in (False, ""), (True, ", with a journal"):
            ours = Contender(functools.partial(by_farcall, count, port, has_journal=has_journal), squares)
            workload = f"2,000 web calls of 0.5 s, 200 at once, from start to end{ending}"
            table.compare(workload, ours, {"plain `asyncio`": peer}, rates=False)
