"""Do the review pages stay as quick with many runs as with 1,000, and does an export stay flat?

    python -m benchmarks.review sqlite        # 100,000 runs
    python -m benchmarks.review postgresql    # 1,000,000 runs, on a server that it starts

Two real servers run side by side and are asked in turn. It exits with 1 if a limit is passed.
"""

import argparse
import re
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from time import perf_counter

import httpx2
import psutil

from benchmarks.seeding import WORDS
from tests.support.databases import Postgres
from tests.support.environment import ROOT
from tests.support.servers import PASSWORD, Site

FEW = 1000
MANY = {"sqlite": 100_000, "postgresql": 1_000_000}
MOST_RATIO = 3
MOST_SECONDS = 1
MOST_GROWTH_MB = 30
LIST = "/admin/sotto_app/run/"

PAGES = {
    "list": LIST,
    "home, 24 hours": "/admin/",
    "home, 30 days": "/admin/?period=month",
    **{
        f"filter {query}": f"{LIST}?{query}"
        for query in (
            *("status=failed", "model=rare", "skill=rare", "skill=debugging@1", "tool=rare"),
            *("tool=find_order", "end_user=rare", "metadata=plan=rare", "metadata=plan=pro"),
            *("score=low", "score=unrated", "min_seconds=400", "min_seconds=1&max_seconds=9"),
            *("min_cost=1", "until=2000-01-01", "model=qwen3&skill=debugging&min_seconds=1"),
        )
    },
    "search, common word": f"{LIST}?q={WORDS[0]}",
    "search, word in 7% of runs": f"{LIST}?q={WORDS[70]}",
    "search, rare word": f"{LIST}?q=quokka",
    "search, rare and common word": f"{LIST}?q=quokka+{WORDS[0]}",
    "search, absent word": f"{LIST}?q=absent",
    "search and filter": f"{LIST}?q={WORDS[0]}&model=qwen3",
}

LONG_RUN = """
import asyncio
from sotto_app.core.steps import Step
from sotto_app.services.gateway.keys import Caller
from sotto_app.services.runs.storage import store
from sotto_app.services.runs.storage.change import Change
from sotto_app.services.runs.planned import RunRequest
from sotto_app.services.runs.planning import plan_run
request = RunRequest("chat", "demo", [{"role": "user", "content": "Go"}], skills=())
run, steps = asyncio.run(plan_run(request, Caller())), []
called = {"purpose": "reply", "usage": [900, 60, 25, 0], "seconds": 1, "finish": "stop"}
for n in range(200):
    steps += [
        Step("model_call", data=called | {"produced": 2}),
        Step("thinking", text="I should **look** again. " * 20),
        Step("tool_call", 0, '{"page": 1}', "look", str(n)),
        Step("tool_started", 0, "", "look", str(n)),
        Step("tool_result", 0, "A line of the result. " * 100, "look", str(n), {"seconds": 1}),
    ]
store.write([Change(run, steps, status="completed")])
"""


def start(stack, runs, postgres):
    """A server with this many runs, and a client that is signed in to its admin."""
    site = Site(Path(stack.enter_context(tempfile.TemporaryDirectory())))
    stack.callback(site.close)
    site.variables |= {"PYTHONPATH": ROOT}
    if postgres:
        site.variables["DATABASE_URL"] = postgres.new_database()
    began = perf_counter()
    seeding = f"from benchmarks import seeding; seeding.set_up(); seeding.seed_runs({runs})"
    process = site.start("shell", "--no-imports", "-c", seeding + LONG_RUN)
    assert process.popen.wait() == 0, process.output
    print(f"Stored and indexed {runs:,} runs in {perf_counter() - began:.0f} s", flush=True)
    server = site.serve("--no-worker")
    server.admin = httpx2.Client(base_url=server.url, timeout=600, trust_env=False)
    server.admin.get("/admin/login/")
    form = {"username": "admin", "password": PASSWORD}
    form["csrfmiddlewaretoken"] = server.admin.cookies["csrftoken"]
    server.admin.post("/admin/login/", data=form)
    return server


def seconds_for(server, path):
    began = perf_counter()
    server.admin.get(path).raise_for_status()
    return perf_counter() - began


def compare_pages(small, large, repeats):
    print("\n| Page | 1,000 runs, ms | Many runs, ms | Ratio |\n|---|---|---|---|")
    ratios = []
    for name, path in PAGES.items():
        pairs = [(seconds_for(small, path), seconds_for(large, path)) for _ in range(repeats + 1)]
        few, many = map(median, zip(*pairs[1:], strict=True))
        ratios.append(many / few)
        print(f"| {name} | {few * 1000:.0f} | {many * 1000:.0f} | {many / few:.2f} |", flush=True)
    return max(ratios) <= MOST_RATIO


def open_long_run(server, repeats):
    newest = re.search(r'href="([0-9a-f-]{36}/)', server.admin.get(LIST).text)[1]
    assert 'id="step-999"' in server.admin.get(LIST + newest).text
    seconds = median(seconds_for(server, LIST + newest) for _ in range(repeats))
    print(f"\nThe page of a 1,000-step run is served in {seconds * 1000:.0f} ms.")
    return seconds <= MOST_SECONDS


def export_everything(server, runs):
    process = psutil.Process(server.pid)
    before = peak = process.memory_info().rss
    began, size, lines = perf_counter(), 0, 0
    with server.admin.stream("GET", f"{LIST}export/?format=jsonl") as response:
        for chunk in response.iter_bytes():
            size, lines = size + len(chunk), lines + chunk.count(b"\n")
            peak = max(peak, process.memory_info().rss)
    assert lines == runs + 1, lines
    growth = (peak - before) / 2**20
    print(
        f"Exporting {lines:,} runs ({size / 2**20:,.0f} MB) took {perf_counter() - began:.0f} s, "
        f"and the server's memory grew by {growth:.1f} MB."
    )
    return growth <= MOST_GROWTH_MB


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("database", choices=MANY)
    parser.add_argument("--runs", type=int, help="instead of the full size")
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--no-export", action="store_true")
    options = parser.parse_args()
    runs = options.runs or MANY[options.database]
    with ExitStack() as stack:
        postgres = Postgres() if options.database == "postgresql" else None
        if postgres:
            stack.callback(postgres.close)
        small, large = start(stack, FEW, postgres), start(stack, runs, postgres)
        held = [compare_pages(small, large, options.repeats), open_long_run(large, options.repeats)]
        if not options.no_export:
            held += [export_everything(small, FEW), export_everything(large, runs)]
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
