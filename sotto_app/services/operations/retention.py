"""Pruning old runs, and erasing end users and responses, all in short transactions."""

import asyncio
import logging
import math
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from uuid import UUID

from django.conf import settings
from django.contrib.admin.models import LogEntry
from django.contrib.contenttypes.models import ContentType
from django.db import connection, transaction
from django.db.models import Exists, OuterRef, QuerySet, TextField
from django.db.models.functions import Cast
from django.utils import timezone

from sotto_app.core.codec import MAX_END_USER_LENGTH, make_storable, normalize_end_user
from sotto_app.core.errors import RequestError
from sotto_app.models import (
    Case,
    Evaluation,
    Improvement,
    ImprovementCase,
    MemoryUser,
    Rating,
    Run,
    RunLabel,
    Trial,
)
from sotto_app.services.access.keys import Caller
from sotto_app.services.access.visibility import visible_to
from sotto_app.services.evaluations import trials
from sotto_app.services.improvements import jobs as improvements
from sotto_app.services.operations import restores
from sotto_app.services.platform import cache, database, process
from sotto_app.services.review import indexing, scores, sessions
from sotto_app.services.runs import background, forks
from sotto_app.services.tools.kinds import MemoryErasure, erase_memories
from sotto_app.services.tools.registry import build_address_policy, is_local_only
from sotto_app.services.traces import batches, redaction, storage

logger = logging.getLogger(__name__)

CLEANUP_SECONDS = 60
BATCH = 200
MAX_DAYS = 100 * 365
LOG_WAIT_SECONDS = 10
MAX_VACUUM_BYTES = 32 * 2**20  # `VACUUM` holds up every write while it copies the database.

ERASED = "(Erased with its end user.)"
ERASED_CASE = {"messages": [{"role": "user", "content": ERASED}], "expected": "", "context": {}}
DELETED_CASE = "A deleted test case"
# By origin, the label in which a copy names the run that it was made from.
COPY_LABELS = {
    forks.ORIGIN: forks.LABEL,
    trials.ORIGIN: trials.SOURCE_LABEL,
    scores.ORIGIN: trials.SOURCE_LABEL,
}

# Erasing can be slow, so it stays off the threads that serve requests.
_erasing_thread = ThreadPoolExecutor(1, thread_name_prefix="sotto-erasing")


def find_expired_runs(days: float) -> QuerySet[Run]:
    """Return old runs, except unfinished runs, rated runs and the sources of test cases."""
    sources = Case.objects.exclude(source_run_id=None).values("source_run_id")
    improved = ImprovementCase.objects.filter(source_run_id=OuterRef("id"))
    return (
        Run.objects.filter(~Exists(Rating.objects.filter(run=OuterRef("id"))))
        .filter(~Exists(improved), created_at__lt=_compute_cutoff(days))
        .exclude(status__in=Run.UNFINISHED)
        .exclude(id__in=sources)
    )


def _compute_cutoff(days: float) -> datetime:
    return timezone.now() - timedelta(days=min(days, MAX_DAYS))


def prune(days: float, dry_run: bool = False) -> int:
    """Delete the expired runs, and return their number. Stop early if this process must stop.

    Erasure finds a copy through the run that it came from, so a run stays as long as any copy.
    """
    count = _prune_runs(days, dry_run)
    if not dry_run and improvements.expire(_compute_cutoff(days)):
        count += _prune_runs(days, dry_run)  # those that the improvements had copied
    return count


def _prune_runs(days: float, dry_run: bool) -> int:
    expired, count = find_expired_runs(days), 0
    if not expired.exists():
        return 0
    kept = {id for evaluation in _iterate_evaluations() for id in _list_sources(evaluation)}
    for ids in _iterate_batches(expired):
        if process.is_stopping.is_set():
            break
        copies = _find_copies(ids)
        expired_copies = set(expired.filter(id__in=copies).values_list("id", flat=True))
        for copy in sorted(copies, reverse=True):  # A copy is newer than its source.
            if copy in kept or copy not in expired_copies:
                kept.add(copies[copy])
        unused = [id for id in ids if id not in kept]
        count += len(unused) if dry_run else _delete_in_groups(expired, unused)
    return count


def delete_runs(runs: QuerySet[Run]) -> int:
    """Delete the runs, and return their number."""
    return sum(_delete_in_groups(runs, ids) for ids in _iterate_batches(runs))


def _iterate_batches(runs: QuerySet[Run]) -> Iterator[list[UUID]]:
    """Yield run ids in batches, the newest first. So a run takes only its own messages with it."""
    rest = runs
    while batch := list(
        rest.order_by("-created_at", "-id").values_list("id", "created_at")[:BATCH]
    ):
        yield [run_id for run_id, _ in batch]
        if len(batch) < BATCH:
            return
        last_id, last_time = batch[-1]
        rest = runs.filter(created_at__lte=last_time).exclude(created_at=last_time, id__gte=last_id)
        database.yield_to_writers()


def _delete_in_groups(runs: QuerySet[Run], ids: list[UUID]) -> int:
    return sum(_delete_group(runs, group) for group in batches.split_by_size(ids))


@transaction.atomic
def _delete_group(runs: QuerySet[Run], ids: list[UUID]) -> int:
    indexing.lock_index()
    storage.lock_shared_rows()
    # Asked again under the lock, since one may have been rated meanwhile.
    locked = runs.filter(id__in=ids).select_for_update()
    rows = list(locked.values_list("id", "last_message", "setup"))
    if not rows:
        return 0
    run_ids, last_messages, setups = zip(*rows, strict=True)
    indexing.forget(run_ids)
    sessions.remove_from_sessions(run_ids)
    redaction.delete_replies(run_ids)
    Run.objects.filter(id__in=run_ids).only("id").delete()
    storage.delete_unused(last_messages, setups)
    cache.invalidate(storage.ERASURES)
    return len(rows)


def _list_stored_names(end_user: str) -> set[str]:
    """Return the name as it is stored, and as 0.1.0 stored it, which only cut a long one short."""
    return {normalize_end_user(end_user), make_storable(end_user[:MAX_END_USER_LENGTH])}


def find_end_user_runs(end_user: str) -> QuerySet[Run]:
    # "" is nobody, and not indexed.
    return Run.objects.filter(end_user__in=_list_stored_names(end_user), end_user__gt="")


def erase_end_user(end_user: str, caller: Caller) -> int:
    """Erase an end user's runs, their copies and the user's feedback. Return the number of runs."""
    runs = visible_to(find_end_user_runs(end_user), caller)
    count = runs.count()
    for ids in _iterate_batches(runs):
        _erase_runs(ids)
    feedback = Rating.objects.filter(source=Rating.Source.APPLICATION, author__gt="")
    feedback = visible_to(feedback.filter(author__in=_list_stored_names(end_user)), caller)
    _erase_improvements(feedback.values_list("run", flat=True))
    feedback.delete()
    _scrub_files(with_index=True)  # also with no runs: pruned ones leave their words in the index
    return count


def erase_memory(end_user: str, caller: Caller) -> MemoryErasure:
    """Erase an end user's memory facts under every key whose runs the caller may read."""
    if not end_user:
        return MemoryErasure()
    digest = MemoryUser.compute_digest(normalize_end_user(end_user))
    users = visible_to(MemoryUser.objects.filter(end_user_digest=digest), caller)
    return erase_memories(users, build_address_policy(is_local_only()))


async def erase_response(run_id: UUID) -> None:
    """Erase a run's text and its copies, and keep its usage."""

    def erase() -> None:
        try:
            database.call_with_reconnect(_erase_text, run_id)
        finally:
            connection.close()

    await asyncio.get_running_loop().run_in_executor(_erasing_thread, erase)


def _erase_text(run_id: UUID) -> None:
    background.cancel(run_id, "its client")
    with transaction.atomic():
        indexing.lock_index()
        storage.lock_shared_rows()
        run = background.lock_run(run_id)
        was_indexed = indexing.forget([run_id])
        storage.delete_text(run)
        run.judge_scores.all().delete()  # A reason may quote the run.
    had_copies = _erase_copies([run_id])
    _scrub_files(with_index=was_indexed or had_copies)


def _erase_runs(ids: list[UUID]) -> None:
    runs = Run.objects.filter(id__in=ids)
    for run_id in list(runs.filter(status__in=Run.UNFINISHED).values_list("id", flat=True)):
        with suppress(RequestError):  # Another erasure has deleted it.
            background.cancel(run_id)
    _erase_copies(ids)  # First, so that an erasure which is cut short can be repeated.
    _delete_in_groups(runs, ids)
    _erase_copies(ids)  # any that were made meanwhile


def _erase_copies(ids: Collection[UUID]) -> bool:
    """Erase the test cases and runs that were made from these runs. Tell if there were runs."""
    Case.objects.filter(source_run_id__in=ids).delete()
    # The admin's history names a case by its question.
    history = LogEntry.objects.filter(content_type=ContentType.objects.get_for_model(Case))
    cases = Case.objects.annotate(text_id=Cast("id", TextField())).values("text_id")
    history.exclude(object_id__in=cases).exclude(object_repr=DELETED_CASE).update(
        object_repr=DELETED_CASE
    )
    for evaluation in _iterate_evaluations():
        if _list_sources(evaluation) & set(ids):
            _erase_case_copies(evaluation.pk, set(map(str, ids)))
    had_improvements = _erase_improvements(ids)
    copies = _find_copies(ids)
    _erase_in_batches(copies)
    return had_improvements or bool(copies)


def _erase_in_batches(ids: Collection[UUID]) -> None:
    newest_first = sorted(ids, reverse=True)
    for start in range(0, len(ids), BATCH):
        _erase_runs(newest_first[start : start + BATCH])


def _erase_improvements(source_ids: Iterable[UUID]) -> bool:
    """Erase the improvements that read these runs. Tell if there were any."""
    cases = ImprovementCase.objects.filter(source_run_id__in=source_ids)
    found = list(Improvement.objects.filter(id__in=cases.values("improvement")))
    for improvement in found:
        _erase_improvement(improvement)
    return bool(found)


def _erase_improvement(improvement: Improvement) -> None:
    """Erase all of it, since an edit can carry one case's words into any of its runs."""
    improvements.cancel(improvement)
    _erase_in_batches(list(improvement.runs.values_list("run_id", flat=True)))
    improvements.erase(improvement)


def delete_improvement(improvement: Improvement) -> None:
    """Delete an improvement with its runs, which erasure could not find without it."""
    _erase_improvement(improvement)
    improvement.delete()


def _find_copies(ids: Collection[UUID]) -> dict[UUID, UUID]:
    """Return the source of each fork, trial and judge's run that was made from these runs."""
    copies: dict[UUID, UUID] = {}
    # A client can send any label, but cannot choose its run's origin.
    for origin, label in COPY_LABELS.items():
        sources = {RunLabel.compute_digest(label, id): id for id in ids}
        labels = RunLabel.objects.filter(digest__in=sources, run__origin=origin)
        copies |= {copy: sources[digest] for copy, digest in labels.values_list("run", "digest")}
    return copies


def _iterate_evaluations() -> Iterator[Evaluation]:
    """Yield the evaluations that have a case from a run. No query stays open in between."""
    as_text = Evaluation.objects.alias(text=Cast("cases", TextField()))
    for id in list(as_text.filter(text__contains='"source_run_id":"').values_list("id", flat=True)):
        yield from Evaluation.objects.filter(id=id)


def _list_sources(evaluation: Evaluation) -> set[UUID]:
    return {UUID(case["source_run_id"]) for case in evaluation.cases if case.get("source_run_id")}


@transaction.atomic
def _erase_case_copies(evaluation_id: int, sources: Collection[str]) -> None:
    """Erase an evaluation's copies of cases. The verdicts stay, and with them its figures."""
    for evaluation in Evaluation.objects.select_for_update().filter(pk=evaluation_id):
        # Its worker has the cases in memory and would store them again.
        trials.cancel_evaluation(evaluation)
        for at, case in enumerate(evaluation.cases):
            if case.get("source_run_id") in sources:
                case |= ERASED_CASE | {"source_run_id": None}
                erased = Trial.objects.filter(evaluation=evaluation, case=at)
                erased.update(answer="", reason=ERASED, run_id=None, judge_run_id=None)
        evaluation.save(update_fields=["cases"])


def _scrub_files(with_index: bool) -> None:
    """Remove from SQLite's files what is left there of deleted rows."""
    if with_index:
        indexing.drop_forgotten_words()
    vacuum(MAX_VACUUM_BYTES)
    if not database.truncate_log(LOG_WAIT_SECONDS):
        logger.warning("A long read keeps erased text in SQLite's log until the next clean-up")


def vacuum(max_bytes: float = math.inf) -> None:
    """Rebuild a SQLite database, unless it holds more than this.

    `secure_delete` overwrites a deleted row, but not a stale copy from when the row changed pages.
    """
    if connection.vendor != "sqlite":
        return
    used = "SELECT (page_count - freelist_count) * page_size"
    with connection.cursor() as cursor:
        cursor.execute(f"{used} FROM pragma_page_count, pragma_freelist_count, pragma_page_size")
        if cursor.fetchall()[0][0] <= max_bytes:
            with restores.changing_identity():
                cursor.execute("VACUUM")


def clean_up_periodically() -> process.PeriodicTimer:
    # A first pruning can take hours, so it stays off the threads that serve requests.
    work = partial(asyncio.to_thread, _delete_expired_and_disconnect)
    return process.PeriodicTimer("Deleting expired runs", work, CLEANUP_SECONDS)


def _delete_expired_and_disconnect() -> None:
    try:
        delete_expired()
    finally:
        connection.close()


def delete_expired() -> None:
    """Delete the steps and runs that have expired, until this process is asked to stop."""
    while not process.is_stopping.is_set() and redaction.delete_expired_replays():
        pass
    if settings.SOTTO_RETENTION_DAYS and (deleted := prune(settings.SOTTO_RETENTION_DAYS)):
        logger.info("Old runs were deleted", extra={"fields": {"runs": deleted}})
    database.truncate_log()
