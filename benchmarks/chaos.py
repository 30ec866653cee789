"""Mixed load under faults, with every client's record checked: `python -m benchmarks.chaos 600`

Two web processes and two workers run on a PostgreSQL and a Redis that are started for the run. The
faults take turns for that many seconds, each at least once. The upstream keeps its own bill, which
is compared with the key's charges. It exits with 1 on any discrepancy.
"""

import argparse
import itertools
import json
import re
import sys
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.client import Client
from tests.support.databases import LossyProxy, Postgres, Redis
from tests.support.environment import free_port
from tests.support.servers import KEY, Site
from tests.support.tools import add_tool
from tests.support.traffic import KINDS, LEAVING_KINDS, Traffic, echo
from tests.support.upstream import Raw, Say, Upstream

FAULT_SECONDS = 3
RECOVERY_SECONDS = 3
TIMEOUT_SECONDS = 2
INPUT_PRICE, OUTPUT_PRICE = 1000, 4000  # US dollars for a million tokens
MAX_BILL_ERROR = 0.1
NUMBER = re.compile(r"Question .*?(\d+)$")
UPSTREAM_FAULTS = (
    Say("Too late.", delay=60),
    Raw(events=[b"data: {", *[b" "] * 600], pause=0.1),
    Raw(bytes(range(256))),
)


def reply_normally(body):
    if "Slow." in str(body):
        return echo(body, delay=0.1 if body.get("stream") else 1, pause=0.08)
    return echo(body, delay=0.05, pause=0.02)


@dataclass
class Charge:
    question: int
    prompt_tokens: int
    completion_tokens: float = 0

    @property
    def cost(self):
        return (self.prompt_tokens * INPUT_PRICE + self.completion_tokens * OUTPUT_PRICE) / 1e6


class BilledEvents(list):
    """A stream's events, which are billed as they are sent."""

    def __init__(self, events, charge, tokens):
        super().__init__(events)
        self._charge, self._tokens = charge, tokens

    def __iter__(self):
        for number, event in enumerate(super().__iter__(), 1):
            self._charge.completion_tokens = self._tokens * number / len(self)
            yield event


class Bill:
    """A script for the upstream that records what a provider would charge for each call.

    It counts tokens its own way, not as Sotto estimates them: four characters of a prompt, or a
    word of a reply. A whole reply is billed in full even if its client leaves. Garbage is free.
    """

    def __init__(self):
        self.charges, self.script = [], reply_normally

    def __call__(self, body):
        reply = self.script(body)
        if not body or (isinstance(reply, Raw) and reply.events is None):
            return reply
        asked = next(each for each in body["messages"] if each["role"] == "user")["content"]
        size = len(json.dumps([body["messages"], body.get("tools", [])], separators=",:"))
        charge = Charge(int(NUMBER.search(asked)[1]), size // 4)
        self.charges.append(charge)
        if reply in UPSTREAM_FAULTS:
            return reply
        raw = reply.wire(body)
        usage = (raw.body or raw.events[-2])["usage"]
        tokens = usage["completion_tokens"]
        usage |= {"prompt_tokens": charge.prompt_tokens}
        usage |= {"total_tokens": charge.prompt_tokens + tokens}
        if raw.events:
            raw.events = BilledEvents(raw.events, charge, tokens)
        else:
            charge.completion_tokens = tokens
        return raw


class Cluster:
    def __init__(self, stack):
        self.site = Site(Path(stack.enter_context(TemporaryDirectory())))
        self.postgres = Postgres()
        stack.callback(self.postgres.close)
        self.redis = Redis(self.site.folder)
        stack.callback(self.redis.stop)
        self.upstream = Upstream()
        stack.callback(self.upstream.stop)
        stack.callback(self.site.close)
        self.upstream.script = self.bill = Bill()
        self.proxy = LossyProxy(self.postgres)
        stack.callback(self.proxy.close)
        self.site.variables |= {
            "DATABASE_URL": self.proxy.redirect(self.postgres.new_database()),
            "REDIS_URL": self.redis.url,
            "UPSTREAM_BASE_URL": self.upstream.url,
            "UPSTREAM_TIMEOUT_SECONDS": TIMEOUT_SECONDS,
            "SOTTO_LEASE_SECONDS": 5,
        }
        self.ports = [free_port(), free_port()]
        self.urls = [f"http://127.0.0.1:{port}" for port in self.ports]
        self.webs = [self._start_web(port) for port in self.ports]
        self.workers = [self.site.start("worker") for _ in range(2)]
        for web, url in zip(self.webs, self.urls, strict=True):
            web.wait_for(f"{url}/ready")
        self.client = Client(self.urls[0], KEY)
        add_tool(self.client, self.upstream, retry_safe=True)
        prices = {"input_price": INPUT_PRICE, "output_price": OUTPUT_PRICE}
        self.client.post("/api/models/", json={"name": "scripted", **prices}).raise_for_status()
        (key,) = self.client.get("/api/keys/").json()["results"]
        self.key_path = f"/api/keys/{key['id']}/"
        self.client.patch(self.key_path, json={"monthly_budget": 10**9}).raise_for_status()
        time.sleep(1)  # The other processes learn of the prices within a second.

    def _start_web(self, port):
        return self.site.start("serve", "--port", port, "--no-worker")

    @contextmanager
    def database_stops(self, turn):
        self.postgres.stop()
        yield
        self.postgres.start()

    @contextmanager
    def database_refuses_writes(self, turn):
        self.postgres.set_read_only(True)
        yield
        self.postgres.set_read_only(False)

    def commits_are_not_acknowledged(self, turn):
        return self.proxy.losing_acknowledgements()

    @contextmanager
    def redis_stops(self, turn):
        self.redis.stop()
        yield
        self.redis.start()

    @contextmanager
    def web_process_is_killed(self, turn):
        self.webs[turn].kill()
        self.webs[turn] = self._start_web(self.ports[turn])
        yield
        self.webs[turn].wait_for(f"{self.urls[turn]}/ready")

    @contextmanager
    def worker_is_killed(self, turn):
        self.workers[turn].kill()
        self.workers[turn] = self.site.start("worker")
        yield

    @contextmanager
    def upstream_hangs_trickles_and_sends_garbage(self, turn):
        faults = itertools.cycle(UPSTREAM_FAULTS)
        self.bill.script = lambda body: next(faults) if body else reply_normally(body)
        yield
        self.bill.script = reply_normally


FAULTS = (
    Cluster.database_stops,
    Cluster.commits_are_not_acknowledged,
    Cluster.redis_stops,
    Cluster.web_process_is_killed,
    Cluster.worker_is_killed,
    Cluster.database_refuses_writes,
    Cluster.upstream_hangs_trickles_and_sends_garbage,
)


def inject_faults(cluster, traffic, seconds):
    deadline = time.monotonic() + seconds
    for number, fault in enumerate(itertools.cycle(FAULTS)):
        if number >= len(FAULTS) and time.monotonic() > deadline:
            return
        with fault(cluster, number // len(FAULTS) % 2):
            time.sleep(FAULT_SECONDS)
        ended = time.monotonic()
        traffic.flows()
        name, took = fault.__name__.replace("_", " "), time.monotonic() - ended
        print(f"{name}: every kind of request succeeded {took:.1f} s after it ended", flush=True)
        time.sleep(RECOVERY_SECONDS)


def list_runs(client):
    path = "/api/runs/"
    while path:
        page = client.get(path).raise_for_status().json()
        yield from page["results"]
        path = page["next"]


def compare_bills(cluster):
    """Print the upstream's bill beside the key's charges, and return the discrepancies."""
    billed, wrong = defaultdict(Counter), []
    for charge in cluster.bill.charges:
        billed[charge.question][round(charge.cost, 9)] += 1
    counts, traced = Counter(), 0
    for run in list_runs(cluster.client):
        calls = [step["data"] for step in run["steps"] if step["type"] == "model_call"]
        reported = Counter(round(call["cost"], 9) for call in calls if not call.get("estimated"))
        owed = billed[int(NUMBER.search(run["summary"])[1])]
        # A run that met no fault in a call must match its bill both ways.
        is_plain = run["status"] == "completed" and reported.total() == len(calls)
        is_plain &= not any(step["type"] == "error" for step in run["steps"])
        if reported - owed or (is_plain and owed != reported):
            wrong.append(f"Run {run['id']} was charged {dict(reported)} and billed {dict(owed)}.")
        counts.update(reported=reported.total(), estimated=len(calls) - reported.total())
        traced += sum(call["cost"] for call in calls)
    bill = sum(charge.cost for charge in cluster.bill.charges)
    charged = cluster.client.get(cluster.key_path).json()["spent_this_month"]
    print(f"The upstream billed ${bill:,.2f} for {len(cluster.bill.charges):,} calls.")
    print(
        f"The key was charged ${charged:,.2f} ({charged / bill - 1:+.1%}) for"
        f" {counts['reported']:,} calls with reported usage and {counts['estimated']:,} estimates."
    )
    if abs(charged - traced) > 1e-6:
        wrong.append(f"The key's charges differ from the ${traced:,.4f} in its traces.")
    if abs(charged / bill - 1) > MAX_BILL_ERROR:
        wrong.append(f"The key's charges are more than {MAX_BILL_ERROR:.0%} from the bill.")
    return wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", type=float)
    parser.add_argument("--clients", type=int, default=12)
    options = parser.parse_args()
    with ExitStack() as stack:
        cluster = Cluster(stack)
        with Traffic(cluster.urls, options.clients, 0.3, KINDS + LEAVING_KINDS) as traffic:
            traffic.flows()
            inject_faults(cluster, traffic, options.seconds)
        wrong = traffic.discrepancies(cluster.client, seconds=180)
        wrong += compare_bills(cluster)
        ended = [each for each in cluster.webs + cluster.workers if each.popen.poll() is not None]
        wrong += [f"A process ended by itself:\n{each.output[-2000:]}" for each in ended]
    records = traffic.records
    statuses = Counter(record.status or "connection lost" for record in records)
    print(f"{len(records):,} requests: {dict(statuses.most_common())}")
    print(f"Acknowledgements of a COMMIT lost: {cluster.proxy.lost}")
    whole = sum(record.answer is not None for record in records)
    queued = sum(record.kind == "background" and record.status == 200 for record in records)
    print(f"{whole:,} whole replies and {queued:,} background runs were checked against traces.")
    print(*wrong[:20], f"{len(wrong)} discrepancies, and no run is unfinished.", sep="\n")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
