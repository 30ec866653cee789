"""Exporting ended runs to an OpenTelemetry collector.

A run's end only adds a row to a queue. Workers make its spans from the stored run and send them,
so a slow or dead collector delays no request, and an outage loses nothing for a day.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING
from uuid import UUID

from django.conf import settings
from django.db import transaction
from django.utils import timezone

from sotto_app.models import Run, UnexportedRun
from sotto_app.models.runs import EndedRun
from sotto_app.services.platform import database
from sotto_app.services.platform.process import PeriodicTimer
from sotto_app.services.traces import batches
from sotto_app.services.traces.serialization import RunDeleted

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan
    from opentelemetry.sdk.trace.export import SpanExporter

logger = logging.getLogger(__name__)

EXPORT_SECONDS = 1.0
RETRY_SECONDS = 60
MAX_AGE = timedelta(days=1)
BATCH = 100
MAX_REQUEST_CHARACTERS = 1_000_000  # Collectors take 4 MB or more by default.


def queue_runs(runs: Sequence[EndedRun], **_: object) -> None:
    """Receive `run_ended`: queue the runs for export."""
    now = timezone.now()
    rows = [{"run_id": run.id, "ended_at": now, "due_at": now} for run in runs]
    database.insert_rows(UnexportedRun, rows)


@asynccontextmanager
async def export_periodically() -> AsyncIterator[None]:
    if not settings.SOTTO_TELEMETRY:
        yield
        return
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    exporter = OTLPSpanExporter()  # It reads the OTEL_ variables itself.

    async def export_batch() -> None:
        if await _export_due(exporter):
            timer.wake()

    timer = PeriodicTimer("Exporting telemetry", export_batch, EXPORT_SECONDS)
    async with timer:
        yield
        exporter.shutdown()  # This ends its retries, which would hold up the worker's exit.


async def _export_due(exporter: "SpanExporter") -> bool:
    """Export a batch of runs, and tell whether more may be due."""
    run_ids = await database.in_thread(_claim_due)
    for group in await database.in_thread(lambda: list(batches.split_by_size(run_ids))):
        spans = await database.in_thread(_load_spans, group)
        if not await asyncio.to_thread(partial(_send, exporter, spans)):
            return False  # The exporter has logged why. The runs fall due again.
        await database.in_thread(UnexportedRun.objects.filter(run__in=group).delete)
    return len(run_ids) == BATCH


def _claim_due() -> list[UUID]:
    """Take runs that are due. They fall due again by themselves, in case the export fails."""
    now = timezone.now()
    due = UnexportedRun.objects.filter(due_at__lte=now).order_by("due_at")
    if not due.exists():  # On SQLite, a transaction would hold up the writers every second.
        return []
    with transaction.atomic():
        if dropped := UnexportedRun.objects.filter(ended_at__lt=now - MAX_AGE).delete()[0]:
            logger.warning("%d runs are given up, since no collector took them in a day", dropped)
        ids = list(due.select_for_update(skip_locked=True).values_list("run", flat=True)[:BATCH])
        retry_at = now + timedelta(seconds=RETRY_SECONDS)
        UnexportedRun.objects.filter(run__in=ids).update(due_at=retry_at)
    return ids


def _load_spans(run_ids: Sequence[UUID]) -> list["ReadableSpan"]:
    from sotto_app.services.worker.spans import build_spans

    spans: list[ReadableSpan] = []
    for run in Run.objects.filter(id__in=run_ids).select_related("key").prefetch_related("steps"):
        try:
            spans += build_spans(run)
        except RunDeleted:
            continue
        except database.OUTAGE_ERRORS:
            raise
        except Exception:  # A run that cannot be read must not hold back the others.
            logger.exception("A run could not be exported", extra={"run_id": str(run.id)})
    return spans


def _send(exporter: "SpanExporter", spans: Sequence["ReadableSpan"]) -> bool:
    from opentelemetry.sdk.trace.export import SpanExportResult

    return all(exporter.export(part) is SpanExportResult.SUCCESS for part in _split_spans(spans))


def _split_spans(spans: Sequence["ReadableSpan"]) -> Iterator[list["ReadableSpan"]]:
    part: list[ReadableSpan] = []
    total = 0
    for span in spans:
        size = sum(len(name) + len(str(value)) for name, value in (span.attributes or {}).items())
        if part and total + size > MAX_REQUEST_CHARACTERS:
            yield part
            part, total = [], 0
        part.append(span)
        total += size
    if part:
        yield part
