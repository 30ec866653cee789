"""Sotto beside the LiteLLM proxy and Portkey's gateway. Writes a table and a plot to build/bench.

The servers all stay up, and take short loads in a shuffled order, round after round, so that a
change in the machine's speed affects them all.
"""

import argparse
import itertools
import random
import statistics
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from time import sleep

import orjson
import psutil

from benchmarks.speed.calls import Call, make_history
from benchmarks.speed.loads import Cost, burst, repeat
from benchmarks.speed.report import (
    DEFAULT,
    LITELLM,
    NO_SKILLS,
    PORTKEY,
    UPSTREAM,
    Row,
    describe_hardware,
    format_figures,
    format_ratios,
    save_plot,
)
from benchmarks.speed.servers import OUTPUT, Bench, Server
from benchmarks.speed.session import AGENTS, AgentSession
from benchmarks.speed.upstream import DELAYED, FAST_STREAM, HELD_STREAM, INSTANT
from sotto_site.cli import raise_open_file_limit

LOADS = {
    "small": (Call(), 1),
    "busy": (Call(), 32),
    "large": (Call(earlier=make_history(200)), 1),
    "stream": (Call(FAST_STREAM), 1),
}
DIALECT_TITLES = {"chat": "chat", "responses": "Responses", "messages": "Messages"}

# Without a file, each message is one entry of each list. Some are for a starter skill.
_OPENINGS = ("", "Hi! ", "Quick question. ", "I have a deadline tomorrow. ", "Sorry to ask again. ")
_REQUESTS = (
    *("Explain how vaccines train the immune system", "Suggest a dinner with lentils and spinach"),
    *("Plan three days in Lisbon with two children", "Write a short poem about the first snow"),
    *("Compare leasing a car with buying one", "Translate this greeting into Japanese"),
    *("Write a Python function that merges two sorted lists", "Name five films about space travel"),
    *("Add a dark theme to the settings page", "Work out the interest on a ten-year loan"),
    *("Draft a cover letter for a nursing job", "Describe why the Roman Republic ended"),
    *("Review this pull request for bugs", "Find out why my script crashes on start"),
    *("Speed up this slow SQL query", "Reply to a customer whose parcel is late"),
)
_ENDINGS = (".", ", please.", ", in plain words.", ", step by step.", ", and keep it brief.")

Costs = dict[tuple[str, str], list[Cost]]


def read_questions(files: list[Path]) -> list[str]:
    """Return the files' texts, or else messages that are made here, in a fixed random order."""
    lines = [line for file in files for line in file.read_bytes().splitlines() if line.strip()]
    texts = [orjson.loads(line)["text"] for line in lines]
    if not texts:
        texts = list(map("".join, itertools.product(_OPENINGS, _REQUESTS, _ENDINGS)))
    random.Random(0).shuffle(texts)
    return texts


def run_rounds(
    servers: dict[str, Server], questions: list[str], rounds: int, seconds: float
) -> Costs:
    turns = list(itertools.product(servers, LOADS))
    texts = {name: itertools.cycle(questions) for name in servers}
    costs: Costs = defaultdict(list)
    for number in range(rounds + 1):
        random.Random(number).shuffle(turns)
        for name, load in turns:
            call, at_once = LOADS[load]
            call = replace(call, question="{}", texts=texts[name])
            cost = repeat(servers[name], call, seconds, at_once)
            if number:  # The first round only warms the servers up.
                costs[name, load].append(cost)
    return costs


def run_sessions(servers: dict[str, Server], rounds: int) -> Costs:
    """Run an agent's session in each dialect that a server converts to chat completions."""
    turns = [(UPSTREAM, "chat"), (PORTKEY, "chat")]
    turns += itertools.product((LITELLM, DEFAULT, NO_SKILLS), AGENTS)
    costs: Costs = defaultdict(list)
    for number in range(rounds):
        random.Random(number).shuffle(turns)
        for name, dialect in turns:
            costs[name, dialect].append(repeat(servers[name], AgentSession(dialect), max_calls=1))
    return costs


def build_rows(costs: Costs) -> list[Row]:
    def row(title: str, load: str, figure: str, *targets: float, scale: float = 1) -> Row:
        values = {
            name: [getattr(cost, figure) * scale for cost in rounds]
            for (name, each_load), rounds in costs.items()
            if each_load == load
        }
        by_name = dict(zip((DEFAULT, NO_SKILLS), targets, strict=False))
        return Row(title, values, by_name, higher_is_better=figure == "per_second")

    per_chunk = 1000 / FAST_STREAM.piece_count
    return [
        row("CPU for a small request, ms", "small", "cpu_ms", 0.35, 0.25),
        row("Requests a second, 32 at a time", "busy", "per_second", 4, 6),
        row("CPU for a 200 KB conversation, ms", "large", "cpu_ms", 0.45, 0.30),
        row("CPU for a streamed chunk, µs", "stream", "cpu_ms", 0.05, 0.04, scale=per_chunk),
        row("Time to the first chunk, ms", "stream", "first_text_ms", 0.35, 0.22),
        *(
            row(f"CPU for an agent's session, {title}, ms", dialect, "cpu_ms", 0.25)
            for dialect, title in DIALECT_TITLES.items()
        ),
    ]


def measure_memory(servers: dict[str, Server]) -> list[Row]:
    web = {name: [server.megabytes()] for name, server in servers.items()}
    whole = {name: [server.megabytes(whole_tree=True)] for name, server in servers.items()}
    return [
        Row("Memory of the web process, MB", web, {NO_SKILLS: 0.35}),
        Row("Memory of all processes, MB", whole, {DEFAULT: 0.80}),
    ]


def measure_worker_growth(server: Server) -> str:
    before = server.megabytes(whole_tree=True)
    with server.client() as client:
        asked = {"model": INSTANT.model, "input": "Hello", "background": True, "stream": True}
        assert "response.completed" in client.post("/v1/responses", json=asked).text
    return f"The first background run adds {server.megabytes(whole_tree=True) - before:.0f} MB."


def measure_burst(servers: dict[str, Server]) -> str:
    def seconds(name: str) -> float:
        return statistics.median(burst(servers[name], Call(DELAYED), 200).seconds for _ in range(3))

    alone, sotto = seconds(UPSTREAM), seconds(DEFAULT)
    return (
        f"200 one-second calls at once: {sotto:.2f} s, {sotto / alone:.2f} of the upstream alone."
    )


def measure_open_streams(server: Server) -> str:
    """Describe the server's peak resources. The upstream ends no stream until all are open."""
    peak = [0, 0, 0.0]
    with ThreadPoolExecutor(1) as pool:
        load = pool.submit(burst, server, Call(HELD_STREAM), HELD_STREAM.held_until_open)
        while not load.done():
            with suppress(psutil.Error):
                now = [server.process.num_threads(), server.connections(), server.megabytes()]
                peak = list(map(max, peak, now))
            sleep(1)
    return (
        f"{load.result().calls:,} streams open at once, all correct, in {load.result().seconds:.1f}"
        f" s: at most {peak[0]} threads, {peak[1]} database connections and {peak[2]:.0f} MB."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--questions", type=Path, nargs="+", default=[], help="JSON Lines, each with a text to ask"
    )
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=1, help="how long each load lasts")
    parser.add_argument("--sessions", type=int, default=3, help="how many rounds of agent sessions")
    options = parser.parse_args()
    questions = read_questions(options.questions)
    raise_open_file_limit()
    OUTPUT.mkdir(parents=True, exist_ok=True)
    with Bench() as bench:
        servers = {
            UPSTREAM: bench.upstream,
            LITELLM: bench.litellm(),
            PORTKEY: bench.portkey(),
            DEFAULT: bench.default_sotto(),
            NO_SKILLS: bench.sotto(),
        }
        costs = run_rounds(servers, questions, options.rounds, options.seconds)
        memory = measure_memory(servers)
        rows = build_rows(costs | run_sessions(servers, options.sessions)) + memory
        tables = f"{format_figures(rows)}\n\n{format_ratios(rows)}\n"
        print(tables, flush=True)
        save_plot(rows, OUTPUT / "speed.png")
        lines = [
            measure_worker_growth(servers[DEFAULT]),
            measure_burst(servers),
            measure_open_streams(servers[DEFAULT]),
            describe_hardware(),
        ]
    notes = "".join(f"- {line}\n" for line in lines)
    (OUTPUT / "speed.md").write_text(f"{tables}\n{notes}")
    print(notes, end="")


if __name__ == "__main__":
    main()
