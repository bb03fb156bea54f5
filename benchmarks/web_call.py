"""One call to the web service. It has a module of its own, so that the benchmark's harness does not travel with it."""

import asyncio
import contextlib


async def call(number, port):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        writer.write(f"GET /{number} HTTP/1.0\r\n\r\n".encode())
        return int((await reader.read()).partition(b"\r\n\r\n")[2])
