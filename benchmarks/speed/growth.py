"""How Sotto's costs grow with the request, the conversation, the database and the skills.

    python -m benchmarks.speed.growth [PART ...]

Servers that are compared are up together, and take short loads in turn.
"""

import argparse
import random
import sqlite3
import string
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import psycopg

from benchmarks.speed.calls import Call, make_history
from benchmarks.speed.loads import Cost, repeat
from benchmarks.speed.servers import Bench, Server
from benchmarks.speed.upstream import FAST_STREAM, INSTANT
from tests.support.client import user
from tests.support.environment import clean_environment

ROUNDS = 7
TURNS = 200


def run_rounds(loads: dict[str, tuple[Server, Call]], at_once: int = 1) -> dict[str, Cost]:
    """Run the loads in turn, and return each load's round with the median CPU time."""
    rounds = [
        {name: repeat(server, call, 1, at_once) for name, (server, call) in loads.items()}
        for _ in range(ROUNDS + 1)
    ]
    by_cpu = {name: sorted((each[name] for each in rounds[1:]), key=get_cpu_ms) for name in loads}
    return {name: costs[ROUNDS // 2] for name, costs in by_cpu.items()}


def get_cpu_ms(cost: Cost) -> float:
    return cost.cpu_ms


def print_costs(title: str, costs: dict[str, Cost]) -> None:
    first = next(iter(costs.values()))
    print(f"\n{title}")
    for name, cost in costs.items():
        figures = f"{cost.cpu_ms:7.2f} ms of CPU {cost.cpu_ms / first.cpu_ms:6.2f}x"
        print(f"  {name:42}{figures}{cost.per_second:7.0f} a second")


def size(bench: Bench) -> None:
    server, spent = bench.sotto(), dict.fromkeys((20, 200, 2000), 0.0)
    repeat(server, Call(), max_calls=20)
    for kilobytes in [*spent] * 3:
        cost = repeat(server, Call(earlier=make_history(kilobytes)), max_calls=50)
        spent[kilobytes] += cost.cpu_ms / 3
    print("\nA request, by its size")
    for kilobytes, milliseconds in spent.items():
        print(f"  {kilobytes:5,} KB {milliseconds:7.2f} ms of CPU")


def disk(bench: Bench) -> None:
    """Measure the disk space of a small run and of a long conversation, with the search index."""
    for database, variables in (("SQLite", dict), ("PostgreSQL", bench.postgres_and_redis)):
        server = bench.sotto(**variables())
        empty = measure_database_bytes(server)
        repeat(server, Call(), at_once=8, max_calls=2000)
        start = measure_database_bytes(server)
        fixed, text = (start - empty) / 2000, send_conversation(server, TURNS)
        grown = measure_database_bytes(server) - start
        print(f"\nOn {database}, a small run takes {fixed:,.0f} bytes.")
        print(f"{TURNS} turns of {text:,} bytes of text take {grown:,}: {grown / text:.2f} times,")
        print(f"or {(grown - TURNS * fixed) / text:.2f} times plus that cost for each run.")


def send_conversation(server: Server, turns: int) -> int:
    """Send a conversation and return its text's size. Few words repeat, which grows the index."""
    rng, messages, text = random.Random(0), [], 0
    words = ["".join(rng.choices(string.ascii_lowercase, k=n % 9 + 2)) for n in range(3000)]
    with server.client() as client:
        for _ in range(turns):
            messages.append(user(" ".join(rng.choices(words, k=300))))
            answer = client.chat(messages, model=INSTANT.model)
            text += len(messages[-1]["content"] + answer.reasoning + answer.content)
            messages.append(answer.message)
    return text


def measure_database_bytes(server: Server) -> int:
    """Return the database's size, with its index up to date."""
    server.finish_indexing()
    assert server.site
    if url := server.site.variables.get("DATABASE_URL"):
        database = psycopg.connect(url)
        query = "SELECT pg_database_size(current_database())"
    else:
        database = sqlite3.connect(server.site.folder / "data" / "sotto.sqlite3")
        query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
    with closing(database):
        return database.execute(query).fetchone()[0]


def memory(bench: Bench) -> None:
    server, readings = bench.sotto(), []
    for _ in range(10):
        repeat(server, Call(), at_once=32, max_calls=9500)
        repeat(server, Call(FAST_STREAM), at_once=32, max_calls=500)
        readings.append(f"{server.megabytes():.0f}")
    print(f"\nMB in the web process after each 10,000 requests: {', '.join(readings)}")


def stored(bench: Bench) -> None:
    variables = {"SOTTO_DATA_DIR": str(bench.folder())}
    command = [sys.executable, "-m", "benchmarks.seeding", "1000000"]
    subprocess.run(command, env=clean_environment(**variables), check=True)
    servers = {"no stored runs": bench.sotto(), "1,000,000 stored runs": bench.sotto(**variables)}
    for title, call in [("A small request", Call()), ("20 KB", Call(earlier=make_history(20)))]:
        print_costs(title, run_rounds({name: (server, call) for name, server in servers.items()}))


def databases(bench: Bench) -> None:
    servers = {"SQLite": bench.sotto(), "PostgreSQL": bench.sotto(**bench.postgres_and_redis())}
    for title, call, at_once in [
        ("A small request", Call(), 1),
        ("32 at a time", Call(), 32),
        ("A 200 KB conversation", Call(earlier=make_history(200)), 1),
        ("A stream of 200 chunks", Call(FAST_STREAM), 1),
    ]:
        print_costs(
            title, run_rounds({name: (server, call) for name, server in servers.items()}, at_once)
        )


def dialects(bench: Bench) -> None:
    server = bench.sotto()
    for title, call in [
        ("A small request", Call()),
        ("A 200 KB conversation", Call(earlier=make_history(200))),
        ("A stream of 200 chunks", Call(FAST_STREAM)),
    ]:
        calls = {
            "chat completions": call,
            "Responses": replace(call, responses=True),
            "Messages": replace(call, anthropic=True),
        }
        print_costs(title, run_rounds({name: (server, each) for name, each in calls.items()}))


def skills(bench: Bench) -> None:
    question = "Can you help me plan the agenda for our team's offsite"
    new, seen = Call(question=question + " on day {}?"), Call(question=question + "?")
    for database, variables in (("SQLite", dict), ("PostgreSQL", bench.postgres_and_redis)):
        loads = {"no skills": (bench.sotto(**variables()), new)}
        for count in (100, 5000):
            server = bench.sotto(SKILLS_DIR=generate_skills(bench, count), **variables())
            server.wait_for_matching()
            loads[f"{count:,} skills, a new message"] = (server, new)
            loads[f"{count:,} skills, one seen before"] = (server, seen)
        print_costs(f"Matching, on {database}", run_rounds(loads))


def generate_skills(bench: Bench, count: int) -> str:
    folder, rng = bench.folder(), random.Random(0)
    verbs = ["Plan", "Review", "Draft", "Summarise", "Audit", "Translate", "Estimate", "Debug"]
    things = ["invoices", "contracts", "agendas", "releases", "queries", "surveys", "budgets"]
    for number in range(count):
        team = "".join(rng.choices(string.ascii_lowercase, k=7))
        task = f"{rng.choice(verbs)} {rng.choice(things)} for the {team} team"
        text = f"---\nname: skill-{number}\ndescription: {task}.\n---\nWork step by step.\n"
        (folder / f"skill-{number}").mkdir()
        (folder / f"skill-{number}" / "SKILL.md").write_text(text)
    return str(folder)


PARTS = {part.__name__: part for part in (size, disk, memory, stored, databases, dialects, skills)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    for name in parser.parse_args().parts or PARTS:
        with Bench() as started:
            PARTS[name](started)
