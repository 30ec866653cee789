"""Break workers, Redis and PostgreSQL under background runs: `python -m benchmarks.crash_drill`

Each run makes ten tool calls, alternating between a `retry_safe` tool and an unsafe tool, and
answers with all their results. The drill checks those answers against the tool server's log.
"""

import argparse
import re
import signal
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import openai
import psutil
import psycopg

from tests.support.databases import LossyProxy, Postgres, Redis
from tests.support.environment import eventually
from tests.support.servers import Process, Site
from tests.support.tools import add_tool, results
from tests.support.upstream import Raw, Say, Upstream, call

STEPS = 10
SAFE, UNSAFE = "look", "charge"
UNKNOWN = "unknown"
MAX_WAIT_SECONDS = 120
FIND_LOCK_HOLDER = """
    SELECT 1 FROM pg_stat_activity
    WHERE state = 'idle in transaction' AND backend_xid IS NOT NULL AND client_port = ANY(%s)
"""


def choose_tool(step: int) -> str:
    return UNSAFE if step % 2 else SAFE


def reply_as_model(body: dict) -> Say:
    """Reply from the request alone, so that a repeated call gets the same reply."""
    run = int(re.findall(r"Run (\d+)\.", str(body["messages"]))[0])
    said = [UNKNOWN if "outcome unknown" in text else text for text in results(body)]
    if (step := len(said)) < STEPS:
        return Say(tool_calls=[call(choose_tool(step), f"call_{step}", run=run, step=step)])
    return Say(" ".join(said))


@dataclass
class Verdict:
    faults: list[str] = field(default_factory=list)
    resumed_runs: int = 0
    unknown_outcomes: int = 0
    safe_repeats: int = 0


class Workload:
    """The runs, with the model and the tools that they use."""

    def __init__(self, model: Upstream, tools: Upstream, tool_seconds: float) -> None:
        self.model, self.tools, self.ids = model, tools, []
        model.script = reply_as_model
        tools.script = lambda body: Raw(
            f"{body['run']}.{body['step']}".encode(), delay=tool_seconds
        )

    def register(self, client) -> None:
        add_tool(client, self.tools, SAFE, retry_safe=True)
        add_tool(client, self.tools, UNSAFE)

    def queue(self, sdk: openai.OpenAI, count: int, background: bool = True) -> None:
        fields = {"server_tools": [SAFE, UNSAFE], "thinking": {"max_tool_iterations": STEPS + 1}}
        for _ in range(count):
            text = f"Run {len(self.ids)}."
            response = sdk.responses.create(
                model="scripted",
                input=text,
                background=background,
                extra_body=fields,
                extra_headers={"Idempotency-Key": text},
            )
            self.ids.append(response.id)

    def check(self, client) -> Verdict:
        verdict, sdk = Verdict(), client.sdk()
        for id in self.ids:
            eventually(lambda id=id: _has_ended(sdk, id), MAX_WAIT_SECONDS)
        keys = defaultdict(list)
        for seen in self.tools.seen:
            keys[seen.body["run"], seen.body["step"]].append(seen.headers["Idempotency-Key"])
        for run, id in enumerate(self.ids):
            response = sdk.responses.retrieve(id)
            said = response.output_text.split()
            if response.status != "completed" or len(said) != STEPS:
                verdict.faults.append(f"Run {run} is {response.status}: {response.error or said}")
            for step, result in enumerate(said):
                self._check_call(verdict, run, step, result, keys[run, step])
            trace = client.get(f"/api/runs/{_parse_run_id(id)}/").json()["steps"]
            verdict.resumed_runs += any(step["data"].get("kind") == "resumed" for step in trace)
        return verdict

    def _check_call(self, verdict: Verdict, run: int, step: int, result: str, keys: list) -> None:
        if choose_tool(step) == SAFE:
            verdict.safe_repeats += len(keys) > 1
            is_right = result == f"{run}.{step}" and len(set(keys)) == 1
        elif result == UNKNOWN:
            verdict.unknown_outcomes += 1
            is_right = len(keys) <= 1
        else:
            is_right = result == f"{run}.{step}" and len(keys) == 1
        if not is_right:
            verdict.faults.append(f"Run {run}, {choose_tool(step)} {step}: {result!r} after {keys}")


def _has_ended(sdk: openai.OpenAI, id: str) -> bool:
    if sdk.responses.retrieve(id).status in ("queued", "in_progress"):
        time.sleep(0.2)
        return False
    return True


def _parse_run_id(response_id: str) -> str:
    return "-".join(re.findall("resp_(.{8})(.{4})(.{4})(.{4})(.{12})", response_id)[0])


class Drill:
    def __init__(self, site: Site, postgres: Postgres, redis: Redis, work: Workload, lease: float):
        self.site, self.postgres, self.redis, self.work = site, postgres, redis, work
        self.lease, self.database_url = lease, postgres.new_database()
        self.proxy = LossyProxy(postgres)
        site.variables |= {
            "DATABASE_URL": self.proxy.redirect(self.database_url),
            "REDIS_URL": redis.url,
            "UPSTREAM_BASE_URL": work.model.url,
            "SOTTO_LEASE_SECONDS": lease,
        }
        self.workers = [site.start("worker"), site.start("worker")]  # before there is a schema
        self.client = site.serve("--no-worker").client
        self.froze_in_transaction = False
        work.register(self.client)

    def run(self, runs: int, kills: int) -> Verdict:
        faults = [self.kill] * kills
        others = [self.lose_commits, self.freeze, self.restart_redis, self.restart_postgres]
        for place, fault in enumerate(others, 1):
            faults.insert(len(faults) * place // 5, fault)
        sdk = self.client.sdk().with_options(max_retries=8)
        with ThreadPoolExecutor(len(faults)) as pool:
            streams = {}
            for done, fault in enumerate(faults, 1):
                self.work.queue(sdk, runs * done // len(faults) - len(self.work.ids))
                streams[self.work.ids[-1]] = pool.submit(_read_events, sdk, self.work.ids[-1])
                fault()
            verdict = self.work.check(self.client)
            for id, live in streams.items():
                if live.result() != _read_events(sdk, id):
                    verdict.faults.append(f"{id} has a live stream that differs from its replay")
        return verdict

    def kill(self) -> None:
        victim = eventually(self._find_worker_in_tool_call, MAX_WAIT_SECONDS)
        victim.kill()
        self.workers[self.workers.index(victim)] = self.site.start("worker")

    def freeze(self) -> None:
        """Suspend a worker for two leases, if possible while it holds locks in the database."""
        victim = eventually(self._find_worker_in_tool_call, MAX_WAIT_SECONDS).popen
        links = psutil.Process(victim.pid).net_connections()
        ports = [self.proxy.ports.get(link.laddr.port, 0) for link in links]
        with psycopg.connect(self.database_url, autocommit=True) as database:
            deadline = time.monotonic() + 1
            while not self.froze_in_transaction and time.monotonic() < deadline:
                victim.send_signal(signal.SIGCONT)
                time.sleep(0.002)
                victim.send_signal(signal.SIGSTOP)
                self.froze_in_transaction = bool(
                    database.execute(FIND_LOCK_HOLDER, [ports]).fetchone()
                )
        time.sleep(self.lease * 2)
        victim.send_signal(signal.SIGCONT)

    def lose_commits(self) -> None:
        """Lose acknowledgements while a foreground run lasts. Any error stops the drill."""
        sdk = self.client.sdk().with_options(max_retries=0)
        with self.proxy.losing_acknowledgements():
            self.work.queue(sdk, 1, background=False)
            self.work.queue(sdk, 1)

    def restart_redis(self) -> None:
        self.redis.stop()
        time.sleep(1)
        self.redis.start()

    def restart_postgres(self) -> None:
        eventually(self._find_worker_in_tool_call, MAX_WAIT_SECONDS)
        self.postgres.stop()
        time.sleep(1)
        self.postgres.start()
        eventually(lambda: self.client.get("/api/tools/").is_success, MAX_WAIT_SECONDS)

    def _find_worker_in_tool_call(self) -> Process | None:
        port = int(self.work.tools.origin.rpartition(":")[2])
        for worker in sorted(self.workers, key=lambda worker: worker.pid):
            assert worker.popen.poll() is None, worker.output
            with suppress(psutil.Error):
                links = psutil.Process(worker.pid).net_connections()
                if any(link.raddr and link.raddr.port == port for link in links):
                    return worker
        return None


def _read_events(sdk: openai.OpenAI, id: str) -> list[tuple]:
    """Return a run's stream events, reconnecting whenever the stream breaks."""
    events, deadline = [], time.monotonic() + MAX_WAIT_SECONDS
    while not events or events[-1].type not in ("response.completed", "response.failed"):
        assert time.monotonic() < deadline, f"{id} did not end"
        with suppress(openai.APIError):
            after = events[-1].sequence_number if events else -1
            stream = sdk.responses.retrieve(id, stream=True, starting_after=after)
            events.extend(event for event in stream if event.type != "error")
    return [(event.sequence_number, event.type, getattr(event, "item", None)) for event in events]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--lease", type=float, default=3, help="SOTTO_LEASE_SECONDS")
    options = parser.parse_args()
    if options.runs < options.kills + 6:
        parser.error("Each fault needs a run, so give at least 6 more runs than kills.")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="sotto-drill-")))
        stack.callback((postgres := Postgres()).close)
        stack.callback((redis := Redis(folder)).stop)
        stack.callback((site := Site(folder)).close)
        work = Workload(Upstream(), Upstream(), tool_seconds=0.3)
        drill, began = Drill(site, postgres, redis, work, options.lease), time.monotonic()
        verdict = drill.run(options.runs, options.kills)
    print(f"{len(work.ids)} runs of {STEPS} tool steps in {time.monotonic() - began:.0f} s")
    where = "inside" if drill.froze_in_transaction else "outside"
    print(f"{options.kills} SIGKILLs, one SIGSTOP {where} a transaction, Redis and PostgreSQL lost")
    print(f"Acknowledgements of a COMMIT lost: {drill.proxy.lost}")
    print(f"Runs resumed after a crash: {verdict.resumed_runs}")
    print(f"Safe calls made again with the same key: {verdict.safe_repeats}")
    print(f"Unsafe calls reported as 'outcome unknown': {verdict.unknown_outcomes}")
    print(f"Faults: {len(verdict.faults)}", *verdict.faults, sep="\n")
    sys.exit(bool(verdict.faults))


if __name__ == "__main__":
    main()
