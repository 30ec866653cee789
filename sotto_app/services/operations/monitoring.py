"""What `/ready` and `/metrics` report."""

import asyncio
from collections.abc import Awaitable, Iterator
from itertools import accumulate
from typing import Any

from django.db.models import Count

from sotto_app.models import Revision, Run
from sotto_app.services.platform import database, metrics
from sotto_app.services.platform.metrics import BUCKETS
from sotto_app.services.platform.process import check_broker
from sotto_app.services.traces.recorder import get_writer

PROBE_SECONDS = 2


async def check_readiness() -> dict[str, bool]:
    """Report whether this process can serve, which takes the database but not the broker."""
    stored, queued = await asyncio.gather(
        _run_probe(_probe_database()), _run_probe(_probe_broker())
    )
    return {"ok": stored, "degraded": not queued, "database": stored, "broker": queued}


async def _run_probe(probe: Awaitable[bool]) -> bool:
    try:
        return await asyncio.wait_for(probe, PROBE_SECONDS)
    except (TimeoutError, database.DatabaseDown):
        return False


async def _probe_database() -> bool:
    await get_writer().check()
    await database.in_thread(Revision.objects.exists)
    return True


async def _probe_broker() -> bool:
    return await asyncio.to_thread(check_broker) is None


COUNTERS = {
    "requests": ("Replies of /v1, by HTTP status.", "status"),
    "runs": ("Runs that have ended.", "model", "status"),
    "tokens": ("Tokens. Reasoning is part of completion, and cached of prompt.", "model", "kind"),
    "cost_dollars": ("The cost of runs on models that have prices.", "model"),
    "refusals": ("Requests refused for a key's limits.", "key", "reason"),
    "upstream_errors": ("Model calls that failed, retried or not.", "upstream", "status"),
    "tool_calls": ("Calls of server-side tools.", "tool", "outcome"),
}


def render_metrics() -> bytes:
    """Return the totals of all processes in Prometheus's text format."""
    from prometheus_client import generate_latest  # Only a process that is scraped loads it.

    return generate_latest(_Collector())


class _Collector:
    def collect(self) -> Iterator[Any]:
        from prometheus_client import core

        sums = metrics.read_totals()
        for name, (meaning, *labels) in COUNTERS.items():
            counter = core.CounterMetricFamily(f"sotto_{name}", meaning, labels=labels)
            for series in sorted(series for series in sums if series[0] == name):
                counter.add_metric(series[1:], sums[series])
            yield counter

        durations = core.HistogramMetricFamily(
            "sotto_run_duration_seconds", "From a run's request to its end.", labels=["model"]
        )
        bounds = [*map(str, map(float, BUCKETS)), "+Inf"]
        for model in sorted(series[1] for series in sums if series[0] == "seconds"):
            counts = accumulate(sums.get(("bucket", model, str(n)), 0) for n in range(len(bounds)))
            durations.add_metric(
                [model], [*zip(bounds, counts, strict=True)], sums["seconds", model]
            )
        yield durations

        gauge = core.GaugeMetricFamily(
            "sotto_unfinished_runs", "Runs under way now.", labels=["status"]
        )
        unfinished = Run.objects.filter(status__in=Run.UNFINISHED).order_by()
        by_status = dict(unfinished.values_list("status").annotate(Count("id")))
        for status in Run.UNFINISHED:
            gauge.add_metric([str(status)], by_status.get(status, 0))
        yield gauge
