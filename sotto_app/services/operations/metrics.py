"""Telling the operator of each reply and each run that ends, in totals and in the log."""

import logging
from bisect import bisect_left
from collections.abc import Iterator, Sequence

from django.utils import timezone

from sotto_app.core.steps import Step
from sotto_app.core.turns import cost_of, usage_of
from sotto_app.models import Run
from sotto_app.models.fields import storable
from sotto_app.services.operations import totals
from sotto_app.services.operations.totals import Series
from sotto_app.services.runs.planned import PlannedRun

logger = logging.getLogger(__name__)

BUCKETS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 3600)
MOST_MODELS = 200

_models: set[str] = set()


def request_answered(status: int) -> None:
    totals.add([(("requests", str(status)), 1)])


def run_ended(run: PlannedRun | Run, name: str, steps: Sequence[Step], status: str) -> None:
    seconds = (timezone.now() - run.created_at).total_seconds()
    usage, model = usage_of(steps), _model_label(storable(name), steps)
    totals.add(
        [
            (("runs", model, str(status)), 1),
            (("tokens", model, "prompt"), usage.prompt),
            (("tokens", model, "completion"), usage.completion),
            (("tokens", model, "reasoning"), usage.reasoning),
            (("tokens", model, "cached"), usage.cached),
            (("cost_dollars", model), cost_of(steps) or 0),
            (("seconds", model), seconds),
            (("bucket", model, str(bisect_left(BUCKETS, seconds))), 1),
            *((series, 1) for series in _calls(steps)),
        ]
    )
    fields = {"status": status, "model": model, "key": run.key_id, "tokens": usage.total}
    fields["duration_ms"] = round(seconds * 1000)
    logger.info("A run ended", extra={"run_id": run.id, "fields": fields})


def _model_label(name: str, steps: Sequence[Step]) -> str:
    """A client may send any name, so one becomes a label only once an upstream has served it."""
    if name not in _models and len(_models) < MOST_MODELS:
        _models.update(name for step in steps if step.type == "model_call")
    return name if name in _models else "other"


def _calls(steps: Sequence[Step]) -> Iterator[Series]:
    started = {step.name for step in steps if step.type == "tool_started"}  # no invented name
    for step in steps:
        if step.type == "error" and "upstream" in step.data:
            yield "upstream_errors", step.data["upstream"], str(step.data.get("status"))
        elif step.type == "tool_result" and step.name in started:
            yield "tool_calls", step.name, "failed" if step.data.get("failed") else "ok"
