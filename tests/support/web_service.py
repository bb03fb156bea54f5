"""A web service that takes its time to answer, and answers 429 above its limits. It runs in a process of its own."""

import asyncio
import collections
import contextlib
import json
import math
import subprocess
import sys
import time
import urllib.request


class Service:
    """`GET /7` gives the square of 7, and `GET /report` what the service has seen.

    The calls after the first `holds_after` get no answer until `GET /release`.
    """

    def __init__(self, seconds, most_at_once, most_in_a_second, holds_after):
        self._holds_after, self._is_released = holds_after, asyncio.Event()
        self._seconds, self._most_at_once, self._most_in_a_second = seconds, most_at_once, most_in_a_second
        self._arrivals = collections.deque()
        self._report = {"calls": 0, "refused": 0, "at_once": 0, "most_at_once": 0}

    async def serve(self):
        server = await asyncio.start_server(self._attend, "127.0.0.1", 0, backlog=1024)
        print(server.sockets[0].getsockname()[1], flush=True)
        await server.serve_forever()

    async def _attend(self, reader, writer):
        with contextlib.suppress(ConnectionError, asyncio.IncompleteReadError), contextlib.closing(writer):
            path = (await reader.readuntil(b"\r\n\r\n")).split()[1].decode().removeprefix("/")
            status, body = await self._answer(path)
            writer.write(f"HTTP/1.0 {status}\r\nRetry-After: 1\r\n\r\n{json.dumps(body)}".encode())

    async def _answer(self, path):
        report, now = self._report, time.monotonic()
        if path == "release":
            self._is_released.set()
        if path in ("report", "release"):
            return "200 OK", report
        while self._arrivals and self._arrivals[0] <= now - 1:
            self._arrivals.popleft()
        if report["at_once"] >= self._most_at_once or len(self._arrivals) >= self._most_in_a_second:
            report["refused"] += 1
            return "429 Too Many Requests", None
        self._arrivals.append(now)
        report["calls"] += 1
        report["at_once"] += 1
        report["most_at_once"] = max(report["most_at_once"], report["at_once"])
        if report["calls"] > self._holds_after:
            await self._is_released.wait()
        await asyncio.sleep(self._seconds)
        report["at_once"] -= 1
        return "200 OK", int(path) ** 2


@contextlib.contextmanager
def running(seconds, most_at_once=math.inf, most_in_a_second=math.inf, holds_after=math.inf):
    """Yield the port of a new service."""
    command = [sys.executable, "-P", __file__, *map(str, (seconds, most_at_once, most_in_a_second, holds_after))]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield int(process.stdout.readline())
        finally:
            process.kill()


def report_of(port, path="report"):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/{path}") as reply:
        return json.load(reply)


if __name__ == "__main__":
    asyncio.run(Service(*map(float, sys.argv[1:])).serve())
