"""Break workers, Redis and PostgreSQL under background runs: `python -m benchmarks.crash_drill`

Each run calls a tool ten times, by turns one that is `retry_safe` and one that is not, and answers
with all that they said. The verdict comes from those answers and the tool server's own log.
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

from tests.support.databases import Postgres, Redis
from tests.support.environment import eventually
from tests.support.servers import Process, Site
from tests.support.tools import add_tool, results
from tests.support.upstream import Raw, Say, Upstream, call

STEPS = 10
SAFE, UNSAFE = "look", "charge"
UNKNOWN = "unknown"
PATIENCE = 120
HOLDS_LOCKS = """
    SELECT 1 FROM pg_stat_activity
    WHERE state = 'idle in transaction' AND backend_xid IS NOT NULL AND client_port = ANY(%s)
"""


def tool_at(step: int) -> str:
    return UNSAFE if step % 2 else SAFE


def model_script(body: dict) -> Say:
    """It keeps no state, so a call that is made again gets the same reply."""
    run = int(re.findall(r"Run (\d+)\.", str(body["messages"]))[0])
    said = [UNKNOWN if "outcome unknown" in text else text for text in results(body)]
    if (step := len(said)) < STEPS:
        return Say(tool_calls=[call(tool_at(step), f"call_{step}", run=run, step=step)])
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
        model.script = model_script
        tools.script = lambda body: Raw(
            f"{body['run']}.{body['step']}".encode(), delay=tool_seconds
        )

    def register(self, client) -> None:
        add_tool(client, self.tools, SAFE, retry_safe=True)
        add_tool(client, self.tools, UNSAFE)

    def queue(self, sdk: openai.OpenAI, count: int) -> None:
        fields = {"server_tools": [SAFE, UNSAFE], "thinking": {"max_tool_iterations": STEPS + 1}}
        for _ in range(count):
            text = f"Run {len(self.ids)}."
            response = sdk.responses.create(
                model="scripted",
                input=text,
                background=True,
                extra_body=fields,
                extra_headers={"Idempotency-Key": text},
            )
            self.ids.append(response.id)

    def judge(self, client) -> Verdict:
        verdict, sdk = Verdict(), client.sdk()
        for id in self.ids:
            eventually(lambda id=id: _has_ended(sdk, id), PATIENCE)
        keys = defaultdict(list)
        for seen in self.tools.seen:
            keys[seen.body["run"], seen.body["step"]].append(seen.headers["Idempotency-Key"])
        for run, id in enumerate(self.ids):
            response = sdk.responses.retrieve(id)
            said = response.output_text.split()
            if response.status != "completed" or len(said) != STEPS:
                verdict.faults.append(f"Run {run} is {response.status}: {response.error or said}")
            for step, result in enumerate(said):
                self._judge_call(verdict, run, step, result, keys[run, step])
            trace = client.get(f"/api/runs/{_run_id(id)}/").json()["steps"]
            verdict.resumed_runs += any(step["data"].get("kind") == "resumed" for step in trace)
        return verdict

    def _judge_call(self, verdict: Verdict, run: int, step: int, result: str, keys: list) -> None:
        if tool_at(step) == SAFE:
            verdict.safe_repeats += len(keys) > 1
            is_right = result == f"{run}.{step}" and len(set(keys)) == 1
        elif result == UNKNOWN:
            verdict.unknown_outcomes += 1
            is_right = len(keys) <= 1
        else:
            is_right = result == f"{run}.{step}" and len(keys) == 1
        if not is_right:
            verdict.faults.append(f"Run {run}, {tool_at(step)} {step}: {result!r} after {keys}")


def _has_ended(sdk: openai.OpenAI, id: str) -> bool:
    if sdk.responses.retrieve(id).status in ("queued", "in_progress"):
        time.sleep(0.2)
        return False
    return True


def _run_id(response_id: str) -> str:
    return "-".join(re.findall("resp_(.{8})(.{4})(.{4})(.{4})(.{12})", response_id)[0])


class Drill:
    def __init__(self, site: Site, postgres: Postgres, redis: Redis, work: Workload, lease: float):
        self.site, self.postgres, self.redis, self.work = site, postgres, redis, work
        self.lease, self.database_url = lease, postgres.new_database()
        site.variables |= {
            "DATABASE_URL": self.database_url,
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
        for place, fault in enumerate([self.freeze, self.restart_redis, self.restart_postgres], 1):
            faults.insert(len(faults) * place // 4, fault)
        sdk = self.client.sdk().with_options(max_retries=8)
        with ThreadPoolExecutor(len(faults)) as pool:
            streams = {}
            for done, fault in enumerate(faults, 1):
                self.work.queue(sdk, runs * done // len(faults) - len(self.work.ids))
                streams[self.work.ids[-1]] = pool.submit(_events, sdk, self.work.ids[-1])
                fault()
            verdict = self.work.judge(self.client)
            for id, live in streams.items():
                if live.result() != _events(sdk, id):
                    verdict.faults.append(f"{id} was streamed otherwise than it is replayed")
        return verdict

    def kill(self) -> None:
        victim = eventually(self._worker_in_a_tool, PATIENCE)
        victim.kill()
        self.workers[self.workers.index(victim)] = self.site.start("worker")

    def freeze(self) -> None:
        """At the worst moment if that can be caught: while it holds locks in the database."""
        victim = eventually(self._worker_in_a_tool, PATIENCE).popen
        ports = [link.laddr.port for link in psutil.Process(victim.pid).net_connections()]
        with psycopg.connect(self.database_url, autocommit=True) as database:
            deadline = time.monotonic() + 1
            while not self.froze_in_transaction and time.monotonic() < deadline:
                victim.send_signal(signal.SIGCONT)
                time.sleep(0.002)
                victim.send_signal(signal.SIGSTOP)
                self.froze_in_transaction = bool(database.execute(HOLDS_LOCKS, [ports]).fetchone())
        time.sleep(self.lease * 2)
        victim.send_signal(signal.SIGCONT)

    def restart_redis(self) -> None:
        self.redis.stop()
        time.sleep(1)
        self.redis.start()

    def restart_postgres(self) -> None:
        eventually(self._worker_in_a_tool, PATIENCE)
        self.postgres.stop()
        time.sleep(1)
        self.postgres.start()
        eventually(lambda: self.client.get("/api/tools/").is_success, PATIENCE)

    def _worker_in_a_tool(self) -> Process | None:
        port = int(self.work.tools.origin.rpartition(":")[2])
        for worker in sorted(self.workers, key=lambda worker: worker.pid):
            assert worker.popen.poll() is None, worker.output
            with suppress(psutil.Error):
                links = psutil.Process(worker.pid).net_connections()
                if any(link.raddr and link.raddr.port == port for link in links):
                    return worker
        return None


def _events(sdk: openai.OpenAI, id: str) -> list[tuple]:
    """A run's whole stream, taken up again wherever it breaks."""
    events, deadline = [], time.monotonic() + PATIENCE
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
    if options.runs < options.kills + 3:
        parser.error("Each fault needs a run, so give at least 3 more runs than kills.")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="sotto-drill-")))
        stack.callback((postgres := Postgres()).close)
        stack.callback((redis := Redis(folder)).stop)
        stack.callback((site := Site(folder)).close)
        work = Workload(Upstream(), Upstream(), tool_seconds=0.3)
        drill, began = Drill(site, postgres, redis, work, options.lease), time.monotonic()
        verdict = drill.run(options.runs, options.kills)
    print(f"{options.runs} runs of {STEPS} tool steps in {time.monotonic() - began:.0f} s")
    where = "inside" if drill.froze_in_transaction else "outside"
    print(f"{options.kills} SIGKILLs, one SIGSTOP {where} a transaction, Redis and PostgreSQL lost")
    print(f"Runs resumed after a crash: {verdict.resumed_runs}")
    print(f"Safe calls made again with the same key: {verdict.safe_repeats}")
    print(f"Unsafe calls reported as 'outcome unknown': {verdict.unknown_outcomes}")
    print(f"Faults: {len(verdict.faults)}", *verdict.faults, sep="\n")
    sys.exit(bool(verdict.faults))


if __name__ == "__main__":
    main()
