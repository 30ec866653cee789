"""This working tree beside another checkout of Sotto, such as the last release's.

    python -m benchmarks.speed.release PYTHON CHECKOUT

A shared machine's speed drifts from second to second. So in each round the two take a load one
straight after the other, in turns first, and a figure is the geometric mean of the rounds' ratios.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from math import exp, log, sqrt
from pathlib import Path
from statistics import fmean, median, stdev
from typing import TypeVar

from benchmarks.background import Installation
from benchmarks.speed.compare import LOADS
from benchmarks.speed.loads import repeat
from benchmarks.speed.servers import Bench, Server

T = TypeVar("T")

FIGURES = {
    "small": {"CPU for a small request": "cpu_ms"},
    "busy": {"Requests a second, 32 at a time": "per_second"},
    "large": {"CPU for a 200 KB conversation": "cpu_ms"},
    "stream": {"CPU for a stream": "cpu_ms", "Time to the first chunk": "first_text_ms"},
}
LOAD_SECONDS = 0.5
BACKGROUND_RUNS = 100
BACKGROUND_STARTS = 5


def compare(measure: Callable[[T], dict[str, float]], own: T, other: T, rounds: int) -> None:
    """Print each figure as this tree's divided by the other's, with two standard errors."""
    logs = defaultdict(list)
    for number in range(rounds):
        if number % 2:
            ours, theirs = measure(own), measure(other)
        else:
            theirs, ours = measure(other), measure(own)
        for title in ours:
            logs[title].append(log(ours[title] / theirs[title]))
    for title, values in logs.items():
        mean, margin = fmean(values), 2 * stdev(values) / sqrt(rounds)
        interval = f"{exp(mean - margin):.2f} to {exp(mean + margin):.2f}"
        print(f"{title}: {exp(mean):.2f} ({interval})", flush=True)


def measure_load(load: str, server: Server) -> dict[str, float]:
    call, at_once = LOADS[load]
    cost = repeat(server, call, LOAD_SECONDS, at_once)
    return {title: getattr(cost, name) for title, name in FIGURES[load].items()}


def compare_requests(command: list[str], rounds: int) -> None:
    with Bench() as bench:
        own, other = bench.sotto(), bench.sotto(command)
        for load in FIGURES:
            for server in (own, other):  # The first calls load code and fill caches.
                measure_load(load, server)
            compare(partial(measure_load, load), own, other, rounds)
        print(f"Memory of the web process: {own.megabytes() / other.megabytes():.2f}")


def measure_background(installation: Installation) -> dict[str, float]:
    rate, _ = installation.measure_throughput(1, BACKGROUND_RUNS)
    delay = median(installation.measure_start_delays(BACKGROUND_STARTS))
    return {"  Tool steps a second": rate, "  From request to first model call": delay}


def compare_background(command: Sequence[str], rounds: int) -> None:
    for name, with_services in (("SQLite and files", False), ("PostgreSQL and Redis", True)):
        print(f"Background runs on {name}")
        with ExitStack() as stack:
            own = stack.enter_context(Installation(with_services))
            other = stack.enter_context(Installation(with_services, command))
            compare(measure_background, own, other, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter with the other checkout's dependencies")
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--background-rounds", type=int, default=8)
    options = parser.parse_args()
    command = [options.python, str(options.checkout.resolve() / "manage.py")]
    if options.rounds:
        compare_requests(command, options.rounds)
    if options.background_rounds:
        compare_background(command, options.background_rounds)


if __name__ == "__main__":
    main()
