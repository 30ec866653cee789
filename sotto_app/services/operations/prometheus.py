"""The totals that `metrics` counts, as Prometheus reads them. The first scrape imports this."""

from collections.abc import Iterator
from itertools import accumulate

from django.db.models import Count
from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from sotto_app.models import Run
from sotto_app.services.operations import totals
from sotto_app.services.operations.metrics import BUCKETS
from sotto_app.services.operations.totals import Series

COUNTERS = {
    "requests": ("Replies of /v1, by HTTP status.", "status"),
    "runs": ("Runs that have ended.", "model", "status"),
    "tokens": ("Tokens. Reasoning is part of completion, and cached of prompt.", "model", "kind"),
    "cost_dollars": ("The cost of runs on models that have prices.", "model"),
    "upstream_errors": ("Model calls that failed, retried or not.", "upstream", "status"),
    "tool_calls": ("Calls of server-side tools.", "tool", "outcome"),
}


def exposition() -> bytes:
    return generate_latest(_Collector())


class _Collector:
    def collect(self) -> Iterator[Metric]:
        sums = totals.read()
        for name, (meaning, *labels) in COUNTERS.items():
            counter = CounterMetricFamily(f"sotto_{name}", meaning, labels=labels)
            for series in sorted(series for series in sums if series[0] == name):
                counter.add_metric(series[1:], sums[series])
            yield counter
        yield _durations(sums)
        yield _unfinished()


def _durations(sums: dict[Series, float]) -> Metric:
    meaning = "From a run's request to its end."
    histogram = HistogramMetricFamily("sotto_run_duration_seconds", meaning, labels=["model"])
    bounds = [*map(str, map(float, BUCKETS)), "+Inf"]
    for model in sorted(series[1] for series in sums if series[0] == "seconds"):
        counts = accumulate(sums.get(("bucket", model, str(n)), 0) for n in range(len(bounds)))
        histogram.add_metric([model], [*zip(bounds, counts, strict=True)], sums["seconds", model])
    return histogram


def _unfinished() -> Metric:
    gauge = GaugeMetricFamily("sotto_unfinished_runs", "Runs under way now.", labels=["status"])
    unfinished = Run.objects.filter(status__in=Run.UNFINISHED).order_by()
    counts = dict(unfinished.values_list("status").annotate(Count("id")))
    for status in Run.UNFINISHED:
        gauge.add_metric([str(status)], counts.get(status, 0))
    return gauge
