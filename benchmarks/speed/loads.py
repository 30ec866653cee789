"""Loads of checked calls, and what they cost the server. One wrong reply stops the benchmark."""

import asyncio
import math
import statistics
from dataclasses import dataclass
from time import monotonic

import aiohttp
import uvloop

from benchmarks.speed.calls import Call
from benchmarks.speed.servers import Server


@dataclass(frozen=True)
class Cost:
    calls: int
    seconds: float
    cpu_ms: float  # for one call, over all of the server's processes
    first_text_ms: float

    @property
    def per_second(self) -> float:
        return self.calls / self.seconds


def repeat(
    server: Server, call: Call, seconds: float = math.inf, at_once: int = 1, max_calls: int = 20_000
) -> Cost:
    """Keep `at_once` calls in flight, for `seconds` or until `max_calls` have been made."""
    return uvloop.run(_repeat(server, call, seconds, at_once, max_calls))


def burst(server: Server, call: Call, count: int) -> Cost:
    return repeat(server, call, at_once=count, max_calls=count)


async def _repeat(server: Server, call: Call, seconds: float, at_once: int, max_calls: int) -> Cost:
    headers = server.headers | {"Content-Type": "application/json"}
    connector, turns, waits = aiohttp.TCPConnector(limit=0), iter(range(max_calls)), []

    async def keep_calling() -> None:
        for _ in turns:
            reply = await call.make(session)
            waits.append(reply.first_text_seconds)
            if monotonic() - began > seconds:
                return

    async with aiohttp.ClientSession(server.url, connector=connector, headers=headers) as session:
        cpu, began = server.cpu_seconds(), monotonic()
        await asyncio.gather(*(keep_calling() for _ in range(at_once)))
        elapsed = monotonic() - began
    await asyncio.sleep(0.1)  # What a server does after it has replied counts too.
    server.finish_indexing()
    indexed = server.cpu_seconds()
    server.finish_indexing()  # With nothing left to index, this shows the search's own cost.
    cpu_ms = 1000 * (indexed - cpu - (server.cpu_seconds() - indexed)) / len(waits)
    return Cost(len(waits), elapsed, cpu_ms, 1000 * statistics.median(waits))
