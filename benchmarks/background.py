"""Measure background runs: `python -m benchmarks.background`

The model and the tools answer at once, so the figures are Sotto's own cost. They share the machine
with the workers and the database.
"""

import argparse
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory

import psutil

from benchmarks.crash_drill import MAX_WAIT_SECONDS, STEPS, Workload
from tests.support.databases import Postgres, Redis
from tests.support.environment import eventually
from tests.support.servers import Process, Site
from tests.support.upstream import Say, Upstream


class Installation(ExitStack):
    def __init__(self, with_services: bool, command: Sequence[str] = ()) -> None:
        super().__init__()
        folder = Path(self.enter_context(TemporaryDirectory(prefix="sotto-bench-")))
        self.site, self.work = Site(folder), Workload(Upstream(), Upstream(), tool_seconds=0)
        self.site.command = list(command or self.site.command)
        self.site.variables["UPSTREAM_BASE_URL"] = self.work.model.url
        if with_services:
            self.callback((postgres := Postgres()).close)
            self.callback((redis := Redis(folder)).stop)
            self.site.variables |= {"DATABASE_URL": postgres.new_database(), "REDIS_URL": redis.url}
        self.callback(self.site.close)
        self.client = self.site.serve("--no-worker").client
        self.work.register(self.client)

    def start_workers(self, count: int) -> list[Process]:
        workers = [self.site.start("worker") for _ in range(count)]
        eventually(lambda: all("is ready" in worker.output for worker in workers), MAX_WAIT_SECONDS)
        return workers

    def measure_throughput(self, workers: int, runs: int) -> tuple[float, float]:
        """Return tool steps a second, and the workers' CPU milliseconds for each step."""
        started = self.start_workers(workers)
        processes = [psutil.Process(worker.pid) for worker in started]
        model, sdk = self.work.model, self.client.sdk()
        for process in processes:  # so that queueing is not what is measured
            process.suspend()
        self.work.queue(sdk, runs)
        calls = len(model.seen) + runs * (STEPS + 1)
        cpu, began = _sum_cpu_seconds(processes), time.monotonic()
        for process in processes:
            process.resume()
        eventually(lambda: len(model.seen) >= calls, 10 * MAX_WAIT_SECONDS)
        seconds, cpu = time.monotonic() - began, _sum_cpu_seconds(processes) - cpu
        if faults := self.work.check(self.client).faults:
            raise SystemExit("\n".join(faults))
        for worker in started:
            worker.kill()
        return runs * STEPS / seconds, cpu * 1000 / (runs * STEPS)

    def measure_start_delays(self, runs: int) -> list[float]:
        """Return the milliseconds from each request to its first model call, on an idle worker."""
        (worker,), script = self.start_workers(1), self.work.model.script
        arrivals, delays, sdk = [], [], self.client.sdk()
        self.work.model.script = lambda body: arrivals.append(time.monotonic()) or Say("Done.")
        for number in range(runs + 1):
            time.sleep(0.05 + number % 10 / 100)  # out of step with any polling
            began = time.monotonic()
            last = sdk.responses.create(model="scripted", input="Go.", background=True)
            eventually(lambda: arrivals)
            delays.append((arrivals.pop() - began) * 1000)
        eventually(lambda: sdk.responses.retrieve(last.id).status == "completed")
        worker.kill()
        self.work.model.script = script
        return delays[1:]


def _sum_cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--starts", type=int, default=50)
    options = parser.parse_args()
    for name, with_services in (
        ("SQLite and the filesystem", False),
        ("PostgreSQL and Redis", True),
    ):
        print(name, flush=True)
        with Installation(with_services) as installation:
            for workers in (1, 2):
                rate, cpu = installation.measure_throughput(workers, options.runs)
                print(f"  {workers} worker(s): {rate:.0f} tool steps/s, {cpu:.1f} ms of CPU each")
            delays = installation.measure_start_delays(options.starts)
            p95 = quantiles(delays, n=20, method="inclusive")[-1]
            print(
                f"  Request to first model call: median {median(delays):.0f} ms, p95 {p95:.0f} ms"
            )


if __name__ == "__main__":
    main()
