"""Mixed load under faults, with every client's record checked: `python -m benchmarks.chaos 600`

Two web processes and two workers run on a PostgreSQL and a Redis that are started for the run. The
faults take turns for that many seconds, each at least once. It exits with 1 on any discrepancy.
"""

import argparse
import itertools
import sys
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.client import Client
from tests.support.databases import Postgres, Redis
from tests.support.environment import free_port
from tests.support.servers import KEY, Site
from tests.support.tools import add_tool
from tests.support.traffic import Traffic, echo
from tests.support.upstream import Raw, Say, Upstream

FAULT_SECONDS = 3
CALM_SECONDS = 3
TIMEOUT_SECONDS = 2
UPSTREAM_FAULTS = (
    Say("Too late.", delay=60),
    Raw(events=[b"data: {", *[b" "] * 600], pause=0.1),
    Raw(bytes(range(256))),
)


def healthy(body):
    return echo(body, delay=0.05, pause=0.02)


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
        self.upstream.script = healthy
        self.site.variables |= {
            "DATABASE_URL": self.postgres.new_database(),
            "REDIS_URL": self.redis.url,
            "UPSTREAM_BASE_URL": self.upstream.url,
            "UPSTREAM_TIMEOUT_SECONDS": TIMEOUT_SECONDS,
            "SOTTO_LEASE_SECONDS": 5,
        }
        self.ports = [free_port(), free_port()]
        self.urls = [f"http://127.0.0.1:{port}" for port in self.ports]
        self.webs = [self._web(port) for port in self.ports]
        self.workers = [self.site.start("worker") for _ in range(2)]
        for web, url in zip(self.webs, self.urls, strict=True):
            web.wait_for(f"{url}/ready")
        self.client = Client(self.urls[0], KEY)
        add_tool(self.client, self.upstream, retry_safe=True)

    def _web(self, port):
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

    @contextmanager
    def redis_stops(self, turn):
        self.redis.stop()
        yield
        self.redis.start()

    @contextmanager
    def web_process_is_killed(self, turn):
        self.webs[turn].kill()
        self.webs[turn] = self._web(self.ports[turn])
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
        self.upstream.script = lambda body: next(faults) if body else healthy(body)
        yield
        self.upstream.script = healthy


FAULTS = (
    Cluster.database_stops,
    Cluster.redis_stops,
    Cluster.web_process_is_killed,
    Cluster.worker_is_killed,
    Cluster.database_refuses_writes,
    Cluster.upstream_hangs_trickles_and_sends_garbage,
)


def inject(cluster, traffic, seconds):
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
        time.sleep(CALM_SECONDS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", type=float)
    parser.add_argument("--clients", type=int, default=12)
    options = parser.parse_args()
    with ExitStack() as stack:
        cluster = Cluster(stack)
        with Traffic(cluster.urls, options.clients, pause=0.3) as traffic:
            traffic.flows()
            inject(cluster, traffic, options.seconds)
        wrong = traffic.discrepancies(cluster.client, seconds=180)
        ended = [each for each in cluster.webs + cluster.workers if each.popen.poll() is not None]
        wrong += [f"A process ended by itself:\n{each.output[-2000:]}" for each in ended]
    records = traffic.records
    statuses = Counter(record.status or "connection lost" for record in records)
    print(f"{len(records):,} requests: {dict(statuses.most_common())}")
    whole = sum(record.answer is not None for record in records)
    queued = sum(record.kind == "background" and record.status == 200 for record in records)
    print(f"{whole:,} whole replies and {queued:,} background runs were checked against traces.")
    print(*wrong[:20], f"{len(wrong)} discrepancies, and no run is unfinished.", sep="\n")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
