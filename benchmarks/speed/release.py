"""This working tree beside other checkouts of Sotto, such as the last release's.

    python -m benchmarks.speed.release PYTHON CHECKOUT [PYTHON CHECKOUT ...]

Each figure is a median over the rounds of the ratio to the first checkout.
"""

import argparse
import random
import statistics
from collections import defaultdict
from pathlib import Path

from benchmarks.speed.compare import LOADS
from benchmarks.speed.loads import repeat
from benchmarks.speed.servers import Bench

FIGURES = {
    "CPU for a small request": ("small", "cpu_ms"),
    "Requests a second, 32 at a time": ("busy", "per_second"),
    "CPU for a 200 KB conversation": ("large", "cpu_ms"),
    "CPU for a stream": ("stream", "cpu_ms"),
    "Time to the first chunk": ("stream", "first_text_ms"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", nargs="+", metavar="PYTHON CHECKOUT")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    pairs = zip(options.checkouts[::2], options.checkouts[1::2], strict=True)
    with Bench() as bench:
        servers = {
            folder: bench.sotto(
                [python, str(Path(folder, "manage.py").resolve())], PYTHONPATH=folder
            )
            for python, folder in pairs
        }
        servers["this tree"] = bench.sotto()
        turns, costs = [(name, load) for name in servers for load in LOADS], defaultdict(list)
        for number in range(options.rounds + 1):
            random.Random(number).shuffle(turns)
            for name, load in turns:
                call, at_once = LOADS[load]
                costs[name, load].append(repeat(servers[name], call, 1, at_once))
        first, *others = servers
        for name in others:
            print(f"{name} ÷ {first}")
            for title, (load, figure) in FIGURES.items():
                rounds = list(zip(costs[name, load], costs[first, load], strict=True))[1:]
                ratios = [getattr(own, figure) / getattr(base, figure) for own, base in rounds]
                spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
                print(f"  {title}: {statistics.median(ratios):.2f} ({spread})")
            memory = servers[name].megabytes() / servers[first].megabytes()
            print(f"  Memory of the web process: {memory:.2f}")


if __name__ == "__main__":
    main()
