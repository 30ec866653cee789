"""Measure what indexing and erasing large runs cost other requests: `python -m benchmarks.erasure`

One end user's runs are full of distinct words. Small requests go on while a search indexes those
runs, and while they are erased. Give `--checkout` to measure another version of Sotto.
"""

import argparse
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter, sleep

from tests.releases.checkout import Checkout
from tests.support.client import Client
from tests.support.environment import ROOT
from tests.support.upstream import Upstream


def watch_requests(name: str, client: Client, work: Callable[[], object]) -> None:
    began, waits, failures = perf_counter(), [], 0
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(work)
        while not job.done():
            sent = perf_counter()
            failures += client.chat(skills=[]).status != 200
            waits.append(perf_counter() - sent)
            sleep(0.05)
        job.result()
    took = f"{name} took {perf_counter() - began:.1f} s"
    print(
        f"{took}. Of {len(waits)} requests {failures} failed; the slowest took {max(waits):.2f} s."
    )


def measure(client: Client, runs: int, words: int) -> None:
    chance = random.Random(1)
    for number in range(runs):
        text = " ".join(f"{chance.getrandbits(32):x}" for _ in range(words))
        assert client.chat(f"run{number} {text}", user="ann", skills=[]).status == 200

    def index() -> None:
        query = {"search": f"run{runs - 1}"}
        while not client.get("/api/runs/", params=query, timeout=900).json()["results"]:
            sleep(0.1)

    def erase() -> None:
        client.post("/api/runs/forget/", json={"end_user": "ann"}, timeout=900).raise_for_status()

    watch_requests("Indexing", client, index)
    watch_requests("Erasing", client, erase)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--words", type=int, default=40_000, help="in each run")
    parser.add_argument("--checkout", type=Path, default=ROOT)
    options = parser.parse_args()
    upstream = Upstream()
    with TemporaryDirectory() as folder:
        site = Checkout(options.checkout).make_site(Path(folder), UPSTREAM_BASE_URL=upstream.url)
        try:
            measure(site.serve("--no-worker").client, options.runs, options.words)
        finally:
            site.close()
            upstream.stop()


if __name__ == "__main__":
    main()
