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
from tests.support.servers import KEY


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
    server: Server, call: Call, seconds: float = math.inf, at_once: int = 1, most: int = 20_000
) -> Cost:
    """Keep `at_once` calls in flight, for `seconds` or until `most` have been made."""
    return uvloop.run(_repeat(server, call, seconds, at_once, most))


def burst(server: Server, call: Call, count: int) -> Cost:
    return repeat(server, call, at_once=count, most=count)


async def _repeat(server: Server, call: Call, seconds: float, at_once: int, most: int) -> Cost:
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
    connector, turns, waits = aiohttp.TCPConnector(limit=0), iter(range(most)), []

    async def caller() -> None:
        for _ in turns:
            reply = await call.make(session)
            waits.append(reply.first_text_seconds)
            if monotonic() - began > seconds:
                return

    async with aiohttp.ClientSession(server.url, connector=connector, headers=headers) as session:
        cpu, began = server.cpu_seconds(), monotonic()
        await asyncio.gather(*(caller() for _ in range(at_once)))
        elapsed = monotonic() - began
    await asyncio.sleep(0.1)  # What a server does after it has replied counts too.
    cpu_ms = 1000 * (server.cpu_seconds() - cpu) / len(waits)
    return Cost(len(waits), elapsed, cpu_ms, 1000 * statistics.median(waits))
