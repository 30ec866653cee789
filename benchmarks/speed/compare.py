"""Sotto beside the LiteLLM proxy and the upstream alone. Writes a table and a plot to build/bench.

The servers all stay up, and take short loads in a shuffled order, round after round, so that a
change in the machine's speed meets them all.
"""

import argparse
import random
import resource
import statistics
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from time import sleep

import psutil

from benchmarks.speed.calls import Call, history
from benchmarks.speed.loads import Cost, burst, repeat
from benchmarks.speed.report import FLOOR, PEER, SOTTO, Row, hardware, plot, table
from benchmarks.speed.servers import OUTPUT, Bench, Server
from benchmarks.speed.upstream import DELAYED, FAST_STREAM, INSTANT, LONG_STREAM

OPEN_STREAMS = 2000
LOADS = {
    "small": (Call(), 1),
    "busy": (Call(), 32),
    "large": (Call(earlier=history(200)), 1),
    "stream": (Call(FAST_STREAM), 1),
}
RESPONSES = "Sotto, /v1/responses"

Costs = dict[tuple[str, str], list[Cost]]


def take_turns(servers: dict[str, Server], rounds: int, seconds: float) -> Costs:
    turns = [(name, load) for name in (*servers, RESPONSES) for load in LOADS]
    costs: Costs = defaultdict(list)
    for number in range(rounds + 1):
        random.Random(number).shuffle(turns)
        for name, load in turns:
            call, at_once = LOADS[load]
            call = replace(call, responses=name == RESPONSES)
            cost = repeat(servers.get(name, servers[SOTTO]), call, seconds, at_once)
            if number:  # The first round only warms the servers up.
                costs[name, load].append(cost)
    return costs


def rows_of(costs: Costs, names: list[str]) -> list[Row]:
    def row(title: str, load: str, figure: str, target: float, scale: float = 1) -> Row:
        values = {n: [getattr(cost, figure) * scale for cost in costs[n, load]] for n in names}
        return Row(title, values, target, higher_is_better=figure == "per_second")

    return [
        row("CPU for a small request, ms", "small", "cpu_ms", 0.25),
        row("Requests a second, 32 at a time", "busy", "per_second", 6),
        row("CPU for a 200 KB conversation, ms", "large", "cpu_ms", 0.35),
        row(
            "CPU for a streamed chunk, µs", "stream", "cpu_ms", 0.06, 1000 / FAST_STREAM.piece_count
        ),
        row("Time to the first chunk, ms", "stream", "first_text_ms", 0.30),
    ]


def responses_line(costs: Costs) -> str:
    def ratio(load: str) -> str:
        pairs = zip(costs[RESPONSES, load], costs[SOTTO, load], strict=True)
        return f"{load} {statistics.median(a.cpu_ms / b.cpu_ms for a, b in pairs):.2f}"

    return f"CPU of /v1/responses ÷ chat completions: {', '.join(map(ratio, LOADS))}."


def with_starter_skills(bench: Bench) -> Server:
    server = bench.sotto(SKILLS_DIR="")
    server.wait_for_matching()
    repeat(server, Call(question="Please review my pull request {}"), most=200)
    with server.client() as client:  # The worker is at its full size only after its first run.
        asked = {"model": INSTANT.model, "input": "Hello", "background": True, "stream": True}
        assert "response.completed" in client.post("/v1/responses", json=asked).text
    return server


def burst_line(servers: dict[str, Server]) -> str:
    def seconds(name: str) -> float:
        return statistics.median(burst(servers[name], Call(DELAYED), 200).seconds for _ in range(3))

    alone, sotto = seconds(FLOOR), seconds(SOTTO)
    return (
        f"200 one-second calls at once: {sotto:.2f} s, {sotto / alone:.2f} of the upstream alone."
    )


def open_streams_line(server: Server) -> str:
    """Each stream lasts 20 s, so all are open together."""
    peak = [0, 0, 0.0]
    with ThreadPoolExecutor(1) as pool:
        load = pool.submit(burst, server, Call(LONG_STREAM), OPEN_STREAMS)
        while not load.done():
            with suppress(psutil.Error):
                now = [server.process.num_threads(), server.connections(), server.megabytes()]
                peak = list(map(max, peak, now))
            sleep(0.5)
    return (
        f"{load.result().calls:,} streams open at once, all correct, in {load.result().seconds:.1f}"
        f" s: at most {peak[0]} threads, {peak[1]} database connections and {peak[2]:.0f} MB."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=1, help="how long each load lasts")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    OUTPUT.mkdir(parents=True, exist_ok=True)
    with Bench() as bench:
        servers = {FLOOR: bench.upstream, PEER: bench.litellm(), SOTTO: bench.sotto()}
        costs = take_turns(servers, options.rounds, options.seconds)
        memory = {name: [server.megabytes()] for name, server in servers.items()}
        whole = {PEER: memory[PEER], SOTTO: [with_starter_skills(bench).megabytes(whole_tree=True)]}
        rows = [
            *rows_of(costs, list(servers)),
            Row("Memory of the web process, MB", memory, 0.40),
            Row("Memory of all processes, with skills, MB", whole, 1),
        ]
        lines = [responses_line(costs), burst_line(servers), open_streams_line(servers[SOTTO])]
    text = "\n\n".join([table(rows), "\n".join(f"- {line}" for line in lines), hardware()])
    (OUTPUT / "speed.md").write_text(text + "\n")
    plot(rows, OUTPUT / "speed.png")
    print(text)


if __name__ == "__main__":
    main()
