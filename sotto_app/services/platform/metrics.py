"""Counters that every process on every machine adds to, and the log line for each run that ends.

Adding touches only memory. A timer moves the sums to the database a second later.
"""

import atexit
import json
import logging
import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from django.db import transaction
from django.utils import timezone

from sotto_app.core.codec import make_storable
from sotto_app.core.steps import ErrorStep, Step, ToolResultStep, ToolStartedStep
from sotto_app.core.turns import sum_cost, sum_usage
from sotto_app.models import Total
from sotto_app.models.runs import EndedRun
from sotto_app.services.platform import database
from sotto_app.services.platform.process import PeriodicTimer

logger = logging.getLogger("sotto_app.services.operations.metrics")  # as the manual shows it

FLUSH_SECONDS = 1
BUCKETS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 3600)
MAX_MODELS = 200
_ADD = "ON CONFLICT (name, labels) DO UPDATE SET value = sotto_app_total.value + excluded.value"

Series: TypeAlias = tuple[str, ...]  # a counter's name, then its labels' values

_pending: defaultdict[Series, float] = defaultdict(float)
_adding, _flushing = threading.Lock(), threading.Lock()
_models: set[str] = set()


def add_totals(amounts: Iterable[tuple[Series, float]]) -> None:
    with _adding:
        for series, amount in amounts:
            _pending[series] += amount


def read_totals(name: str = "") -> dict[Series, float]:
    """Return every series of one counter, or of all counters."""
    flush_totals()
    rows = Total.objects.filter(name=name) if name else Total.objects.all()
    return {(row.name, *json.loads(row.labels)): row.value for row in rows}


@atexit.register
def flush_totals() -> None:
    """Store the pending sums. If that fails, keep them for the next time."""
    with _flushing:
        with _adding:
            taken = sorted(_pending.items())  # One order everywhere prevents deadlocks.
            _pending.clear()
        if not taken:
            return
        rows = [{"name": key[0], "labels": json.dumps(key[1:]), "value": n} for key, n in taken]
        try:
            with transaction.atomic():
                database.insert_rows(Total, rows, _ADD)
        except Exception as error:
            add_totals(taken)
            logger.debug("The metrics could not be stored", exc_info=error)
            database.disconnect()


def flush_periodically() -> PeriodicTimer:
    async def flush() -> None:
        if _pending:
            await database.in_thread(flush_totals)

    return PeriodicTimer("Storing metrics", flush, FLUSH_SECONDS)


def count_request(status: int) -> None:
    add_totals([(("requests", str(status)), 1)])


def count_runs(runs: Sequence[EndedRun], **_: object) -> None:
    """Receive `run_ended`: count and log each run once its end is committed."""

    def count() -> None:
        for run in runs:
            _count_run(run)

    transaction.on_commit(count, robust=True)


def _count_run(run: EndedRun) -> None:
    name, steps, status = run.model, run.steps, run.status
    seconds = (timezone.now() - run.created_at).total_seconds()
    usage, model = sum_usage(steps), _choose_model_label(make_storable(name), steps)
    add_totals(
        [
            (("runs", model, str(status)), 1),
            (("tokens", model, "prompt"), usage.prompt),
            (("tokens", model, "completion"), usage.completion),
            (("tokens", model, "reasoning"), usage.reasoning),
            (("tokens", model, "cached"), usage.cached),
            (("cost_dollars", model), sum_cost(steps) or 0),
            (("seconds", model), seconds),
            (("bucket", model, str(bisect_left(BUCKETS, seconds))), 1),
            *((series, 1) for series in _list_call_series(steps)),
        ]
    )
    fields = {"status": status, "model": model, "key": run.key_id, "tokens": usage.total}
    fields["duration_ms"] = round(seconds * 1000)
    logger.info("A run ended", extra={"run_id": run.id, "fields": fields})


def _choose_model_label(name: str, steps: Sequence[Step]) -> str:
    """Return the name once an upstream has served it, or "other": a client may send any name."""
    if name not in _models and len(_models) < MAX_MODELS:
        _models.update(name for step in steps if step.type == "model_call")
    return name if name in _models else "other"


def _list_call_series(steps: Sequence[Step]) -> Iterator[Series]:
    started = {s.name for s in steps if isinstance(s, ToolStartedStep)}  # no invented name
    for step in steps:
        if isinstance(step, ErrorStep) and step.upstream:
            yield "upstream_errors", step.upstream, str(step.status)
        elif isinstance(step, ToolResultStep) and step.name in started:
            yield "tool_calls", step.name, "failed" if step.failed else "ok"
