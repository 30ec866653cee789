"""One key's latency while another sends the largest requests that the limits allow.

    python -m benchmarks.speed.fairness [--seconds 30] [--senders 4] [--megabytes 1536] [SHAPE ...]

The web process runs under a cap on its memory. Small requests start on a fixed schedule, so a stall
counts against every request that it delays. The large ones go to an upstream of their own.
"""

import argparse
import asyncio
import re
import statistics
import threading
from collections import Counter
from pathlib import Path
from time import monotonic, time_ns

import aiohttp
import orjson
import psutil
import uvloop

from benchmarks.speed.calls import Call
from benchmarks.speed.servers import Bench, Server
from benchmarks.speed.upstream import DELAYED
from tests.support.client import Client, user
from tests.support.servers import KEY

SMALL_PER_SECOND = 50
SENTENCE = "The quick brown fox jumped over the lazy dog. "
STAMP = "STAMP"  # replaced in each request, or its messages would be stored only once


def make_text(size: int) -> str:
    return STAMP + SENTENCE * (size // len(SENTENCE))


SHAPES = {
    "prompt": lambda: {"messages": [user(make_text(30 * 2**20))]},
    # One emoji makes Python keep four bytes for each of a text's characters.
    "emoji": lambda: {"messages": [user(make_text(30 * 2**20) + "\N{SLIGHTLY SMILING FACE}")]},
    "messages": lambda: {"messages": [user(make_text(3000))] * 10_000},
    "values": lambda: {"messages": [user(STAMP)], "unknown": [[]] * 490_000},
}


def send_large(server: Server, key: str, body: bytes, stop: threading.Event, seen: list) -> None:
    with Client(server.url, key) as client:
        while not stop.is_set():
            content = body.replace(STAMP.encode(), b"%d" % time_ns(), 1)
            seen.append(client.post("/v1/chat/completions", content=content).status_code)


async def measure_p95(server: Server, seconds: float) -> float:
    """Return the milliseconds from when a small request was due until its checked reply."""

    async def make_call(due: float) -> float:
        await asyncio.sleep(due - monotonic())
        await Call().make(session)
        return monotonic() - due

    headers = {"Authorization": f"Bearer {KEY}"}
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(server.url, connector=connector, headers=headers) as session:
        began, count = monotonic(), int(seconds * SMALL_PER_SECOND)
        calls = (make_call(began + number / SMALL_PER_SECOND) for number in range(count))
        return 1000 * statistics.quantiles(await asyncio.gather(*calls), n=20)[-1]


def measure(shape: str, seconds: float, senders: int, megabytes: int) -> None:
    with Bench() as bench, Bench() as other:
        server = bench.sotto()
        server.process.rlimit(psutil.RLIMIT_DATA, (megabytes * 2**20,) * 2)
        with server.client() as client:
            upstream = {"name": "other", "base_url": f"{other.upstream.url}/v1"}
            model = {"name": DELAYED.model, "routes": [{"upstream": "other"}]}
            client.post("/api/upstreams/", json=upstream).raise_for_status()
            client.post("/api/models/", json=model).raise_for_status()
            key = client.post("/api/keys/", json={"name": "large"}).json()["key"]
        body = orjson.dumps({"model": DELAYED.model, **SHAPES[shape]()})
        uvloop.run(measure_p95(server, 1))
        quiet = uvloop.run(measure_p95(server, seconds))
        stop, seen = threading.Event(), []
        arguments = (server, key, body, stop, seen)
        threads = [threading.Thread(target=send_large, args=arguments) for _ in range(senders)]
        for thread in threads:
            thread.start()
        try:
            loaded = uvloop.run(measure_p95(server, seconds))
        finally:
            stop.set()
            for thread in threads:
                thread.join()
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())
    print(
        f"{shape:9} p95 {quiet:.1f} ms quiet, {loaded:.1f} ms loaded: {loaded / quiet:.1f}x. "
        f"Peak {int(peak[1]) / 1024:.0f} MB. Large requests by status: {dict(Counter(seen))}"
    )
    if 200 not in seen or set(seen) - {200, 503}:
        raise SystemExit("The large requests were not served, or failed.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=", ".join(SHAPES))
    parser.add_argument("--seconds", type=float, default=30, help="for each of quiet and loaded")
    parser.add_argument("--senders", type=int, default=4, help="large requests at a time")
    parser.add_argument("--megabytes", type=int, default=1536, help="the cap on memory")
    options = parser.parse_args()
    for name in options.shapes or SHAPES:
        measure(name, options.seconds, options.senders, options.megabytes)
