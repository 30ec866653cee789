"""Adding runs that have ended to the search index and the tallies, away from the request path.

A worker does this whenever a batch has gathered. A page that reads either does the last few
itself, so it shows a run that ended a moment ago.
"""

from functools import partial
from time import monotonic
from uuid import UUID

from django.db import transaction
from django.db.models import Exists, OuterRef, QuerySet

from sotto_app.models import Revision, Run, UnindexedRun
from sotto_app.services import database
from sotto_app.services.duties import Duty
from sotto_app.services.review import search, tallies

BATCH = 200  # Traces wait for SQLite's one write lock while a batch is written.
# A web process has requests to serve, so it steps in only when no worker is keeping up.
WEB_BACKLOG = 10 * BATCH
PAUSE_SECONDS = 1
READERS_SECONDS = 5


def catch_up(seconds: float = READERS_SECONDS, batch: int = BATCH) -> None:
    """Index what waits, the oldest first, for at most about this long."""
    deadline = monotonic() + seconds
    while ids := list(_waiting()[:batch]):
        _index(ids)
        if len(ids) < batch or monotonic() > deadline:
            return


def is_behind(runs: int = BATCH) -> bool:
    return bool(_waiting()[runs - 1 : runs])


def keeping_up(backlog: int = BATCH) -> Duty:
    """Catch up whenever this many runs wait."""

    def keep_up() -> None:
        if is_behind(backlog):
            catch_up(PAUSE_SECONDS)

    return Duty("Indexing runs", partial(database.in_thread, keep_up), PAUSE_SECONDS)


def _waiting() -> "QuerySet[UnindexedRun, UUID]":
    unfinished = Run.objects.filter(id=OuterRef("run"), status__in=Run.UNFINISHED)
    ended = UnindexedRun.objects.filter(~Exists(unfinished)).order_by("run_id")
    return ended.values_list("run", flat=True)


def take_turn() -> None:
    """One transaction at a time, since a tally is read, added to and written back."""
    Revision.objects.select_for_update().get_or_create(topic="indexing")


def fill_gaps() -> int:
    """Index the runs that came from another database without their entries, and count them."""
    counted = ~Exists(UnindexedRun.objects.filter(run=OuterRef("id")))
    missing = Run.objects.filter(counted, search_entry=None).order_by("id")
    count, last = 0, UUID(int=0)
    while True:
        with transaction.atomic():
            take_turn()
            if not (ids := list(missing.filter(id__gt=last).values_list("id", flat=True)[:BATCH])):
                return count
            search.add(search.documents_of(ids))
        count, last = count + len(ids), ids[-1]


def _index(ids: list[UUID]) -> None:
    documents = search.documents_of(ids)
    with transaction.atomic():
        take_turn()
        waiting = UnindexedRun.objects.filter(run__in=ids)
        if still := sorted(waiting.select_for_update().values_list("run", flat=True)):
            search.add({id: documents[id] for id in still})
            tallies.add(still)
            waiting.delete()
