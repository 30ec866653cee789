"""Measure what a key's limits add to a request: `python -m benchmarks.limits`

Keys of each kind take turns against one server, whose model answers at once.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import psutil

from tests.support.client import Client
from tests.support.servers import Site
from tests.support.upstream import Upstream

KINDS = {
    "no limit": {},
    "ample budget": {"monthly_budget": 100_000},
    "requests a minute": {"requests_per_minute": 1_000_000},
}


def time_request(client: Client) -> float:
    began = perf_counter()
    assert client.chat(skills=[]).status == 200
    return (perf_counter() - began) * 1000


def measure(site: Site, rounds: int, requests: int, concurrency: int) -> None:
    server = site.serve("--no-worker")
    process = psutil.Process(server.pid)
    server.client.post(
        "/api/models/", json={"name": "scripted", "input_price": 1, "output_price": 4}
    )
    clients = {}
    for kind, limits in KINDS.items():
        made = server.client.post("/api/keys/", json={"name": kind, **limits}).json()
        clients[kind] = Client(server.url, made["key"])
    latencies = {kind: [] for kind in KINDS}
    cpu = {kind: [] for kind in KINDS}
    with ThreadPoolExecutor(concurrency) as pool:
        for _ in range(rounds):
            for kind, client in clients.items():
                before = sum(process.cpu_times()[:2])
                latencies[kind] += pool.map(time_request, [client] * requests)
                cpu[kind].append((sum(process.cpu_times()[:2]) - before) * 1000 / requests)
    for kind in KINDS:
        print(f"{kind:<18} p50 {median(latencies[kind]):5.1f} ms, CPU {median(cpu[kind]):4.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--requests", type=int, default=150, help="for each key in each round")
    parser.add_argument("--concurrency", type=int, default=1)
    options = parser.parse_args()
    with TemporaryDirectory(prefix="sotto-bench-") as folder:
        site, upstream = Site(Path(folder)), Upstream()
        site.variables |= {"UPSTREAM_BASE_URL": upstream.url, "SOTTO_EMBEDDING_MODEL": "off"}
        try:
            measure(site, **vars(options))
        finally:
            site.close()
            upstream.stop()


if __name__ == "__main__":
    main()
