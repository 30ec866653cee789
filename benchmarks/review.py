"""Compare the review pages' speed with many runs and with 1,000, and measure an export's memory.

    python -m benchmarks.review sqlite        # 100,000 runs
    python -m benchmarks.review postgresql    # 1,000,000 runs, on a server that it starts

Two real servers run side by side and are asked in turn. It exits with 1 if a limit is exceeded.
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
MAX_RATIO = 3
MAX_SESSION_RATIO = 2
MAX_SECONDS = 1
MAX_GROWTH_MB = 30
LIST = "/admin/sotto_app/run/"
SESSIONS = "/admin/sessions/"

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
    **{
        f"sessions {query}": f"{SESSIONS}?{query}"
        for query in (
            *("", "order=cost", "order=tokens", "order=cache_percent", "flag=cut_off_answers"),
            *("flag=repeated_calls", "min_cost=1", "flag=errors&order=duration_ms"),
        )
    },
    "a session's runs": f"{LIST}?session=session-1",
    "search, common word": f"{LIST}?q={WORDS[0]}",
    "search, word in 7% of runs": f"{LIST}?q={WORDS[70]}",
    "search, rare word": f"{LIST}?q=quokka",
    "search, rare and common word": f"{LIST}?q=quokka+{WORDS[0]}",
    "search, absent word": f"{LIST}?q=absent",
    "search, phrase": f'{LIST}?q="{WORDS[0]}+{WORDS[0]}"',
    "search and filter": f"{LIST}?q={WORDS[0]}&model=qwen3",
}

LONG_RUN = """
import asyncio
from sotto_app.core.steps import ModelCallStep, ThinkingStep, Usage
from sotto_app.core.steps import ToolCallStep, ToolResultStep, ToolStartedStep
from sotto_app.services.access.keys import Caller
from sotto_app.services.traces.storage import Change, write
from sotto_app.core.plan import RunRequest
from sotto_app.services.runs.planning import plan_run
request = RunRequest("chat", "demo", [{"role": "user", "content": "Go"}], skills=())
run, steps = asyncio.run(plan_run(request, Caller())), []
called = {"purpose": "reply", "usage": Usage(900, 60, 25), "seconds": 1, "finish": "stop"}
called |= {"upstream": "default", "model": "demo", "provider": "generic", "started": 0}
for n in range(200):
    call = {"name": "look", "call_id": str(n)}
    steps += [
        ModelCallStep(**called, produced=2),
        ThinkingStep(text="I should **look** again. " * 20),
        ToolCallStep(text='{"page": 1}', **call),
        ToolStartedStep(**call),
        ToolResultStep(text="A line. " * 275, failed=False, started=0, seconds=1, **call),
    ]
write([Change(run, steps, status="completed")])
"""


def start_server(stack, runs, postgres):
    """Start a server with this many runs, and a client that is signed in to its admin."""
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


def time_page(server, path):
    began = perf_counter()
    server.admin.get(path).raise_for_status()
    return perf_counter() - began


def find_session_page(server):
    return re.search(r'href="([^"]+)" data-row', server.admin.get(SESSIONS).text)[1]


def compare_pages(small, large, repeats):
    print("\n| Page | 1,000 runs, ms | Many runs, ms | Ratio |\n|---|---|---|---|")
    held = True
    pages = {name: (path, path) for name, path in PAGES.items()}
    pages["a session's page"] = (find_session_page(small), find_session_page(large))
    for name, (first, second) in pages.items():
        pairs = [(time_page(small, first), time_page(large, second)) for _ in range(repeats + 1)]
        few, many = map(median, zip(*pairs[1:], strict=True))
        held &= many / few <= (MAX_SESSION_RATIO if "session" in name else MAX_RATIO)
        print(f"| {name} | {few * 1000:.0f} | {many * 1000:.0f} | {many / few:.2f} |", flush=True)
    return held


def open_long_run(server, repeats):
    newest = re.search(r'href="([0-9a-f-]{36}/)', server.admin.get(LIST).text)[1]
    assert 'id="step-999"' in server.admin.get(LIST + newest).text
    seconds = median(time_page(server, LIST + newest) for _ in range(repeats))
    print(f"\nThe page of a 1,000-step run is served in {seconds * 1000:.0f} ms.")
    return seconds <= MAX_SECONDS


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
    return growth <= MAX_GROWTH_MB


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
        small, large = start_server(stack, FEW, postgres), start_server(stack, runs, postgres)
        within_limits = [
            compare_pages(small, large, options.repeats),
            open_long_run(large, options.repeats),
        ]
        if not options.no_export:
            within_limits += [export_everything(small, FEW), export_everything(large, runs)]
    return 0 if all(within_limits) else 1


if __name__ == "__main__":
    sys.exit(main())
