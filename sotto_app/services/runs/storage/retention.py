"""Deleting runs, in batches so small that requests hardly wait."""

import time
from collections.abc import Iterator
from datetime import timedelta
from uuid import UUID

from django.db import transaction
from django.db.models import Exists, OuterRef, QuerySet
from django.utils import timezone

from sotto_app.models import Case, Rating, Run
from sotto_app.services.review import indexing, search
from sotto_app.services.runs.storage import orphans

BATCH = 200
LONGEST_DAYS = 100 * 365
REST_SECONDS = 0.1  # SQLite's waiting writers ask for the lock again at most this far apart.


def older_than(days: float) -> QuerySet[Run]:
    """Less those that have not ended, were rated, or are the source of a test case."""
    before = timezone.now() - timedelta(days=min(days, LONGEST_DAYS))
    sources = Case.objects.exclude(source_run_id=None).values("source_run_id")
    return (
        Run.objects.filter(~Exists(Rating.objects.filter(run=OuterRef("id"))))
        .filter(created_at__lt=before)
        .exclude(status__in=Run.UNFINISHED)
        .exclude(id__in=sources)
    )


def delete(runs: QuerySet[Run]) -> int:
    """Returns how many there were."""
    return sum(_delete_batch(runs, ids) for ids in batches(runs))


def batches(runs: QuerySet[Run]) -> Iterator[list[UUID]]:
    """Each starts where the last ended, so the runs that are kept are passed over only once."""
    rest = runs
    while batch := list(rest.order_by("created_at").values_list("id", "created_at")[:BATCH]):
        yield [run_id for run_id, _ in batch]
        if len(batch) < BATCH:
            return
        rest = runs.filter(created_at__gte=batch[-1][1])
        time.sleep(REST_SECONDS)


@transaction.atomic
def _delete_batch(runs: QuerySet[Run], ids: list[UUID]) -> int:
    indexing.take_turn()
    orphans.claim_shared_rows()
    # Asked again under the lock, since one may have been rated meanwhile.
    locked = runs.filter(id__in=ids).select_for_update()
    rows = list(locked.values_list("id", "last_message", "setup"))
    if not rows:
        return 0
    run_ids, last_messages, setups = zip(*rows, strict=True)
    search.forget(run_ids)
    Run.objects.filter(id__in=run_ids).only("id").delete()
    orphans.delete_unreached(last_messages, setups)
    return len(rows)
