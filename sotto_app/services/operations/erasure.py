"""Erasing an end user: their runs, and the copies that Sotto has made of those."""

from collections.abc import Collection
from uuid import UUID

from django.db import transaction
from django.db.models import QuerySet, TextField
from django.db.models.functions import Cast

from sotto_app.models import Case, Evaluation, Run, RunLabel, Trial
from sotto_app.models.fields import storable
from sotto_app.services.evaluations import labels, leases
from sotto_app.services.runs import background
from sotto_app.services.runs.storage import retention
from sotto_app.services.trying import forks

ERASED = "(Erased with its end user.)"
ERASED_CASE = {"messages": [{"role": "user", "content": ERASED}], "expected": "", "context": {}}


def runs_of(end_user: str, key_id: int | None = None) -> QuerySet[Run]:
    as_stored = storable(end_user[:256])
    runs = Run.objects.filter(end_user=as_stored, end_user__gt="")  # "" is nobody, and not indexed.
    return runs.filter(key=key_id) if key_id else runs


def erase(runs: QuerySet[Run]) -> int:
    """Returns how many there were, without their copies."""
    count = runs.count()
    for ids in retention.batches(runs):
        found: list[UUID] = []
        while ids:  # A copy may have been copied in turn.
            _erase_cases(ids)
            found += ids
            ids = _copies_of(ids)
        doomed = Run.objects.filter(id__in=found)
        for run_id in doomed.filter(status__in=Run.UNFINISHED).values_list("id", flat=True):
            background.cancel(run_id)
        retention.delete(doomed)
    return count


def _copies_of(ids: Collection[UUID]) -> list[UUID]:
    """A client can send any label, but not choose its run's origin."""
    marks = {forks.ORIGIN: forks.LABEL, labels.ORIGIN: labels.SOURCE}
    return [
        copy
        for origin, label in marks.items()
        for copy in Run.objects.filter(
            origin=origin, labels__digest__in=[RunLabel.digest_of(label, each) for each in ids]
        ).values_list("id", flat=True)
    ]


def _erase_cases(ids: Collection[UUID]) -> None:
    Case.objects.filter(source_run_id__in=ids).delete()
    sources = set(map(str, ids))
    as_text = Evaluation.objects.alias(text=Cast("cases", TextField()))
    for evaluation in as_text.filter(text__contains='"source_run_id":"').iterator(1):
        if any(case.get("source_run_id") in sources for case in evaluation.cases):
            _erase_frozen(evaluation.pk, sources)


@transaction.atomic
def _erase_frozen(evaluation_id: int, sources: Collection[str]) -> None:
    """The verdicts stay, so the report's figures do not change."""
    for evaluation in Evaluation.objects.select_for_update().filter(pk=evaluation_id):
        leases.cancel(evaluation)  # Its worker has the cases in memory, and would store them again.
        for at, case in enumerate(evaluation.cases):
            if case.get("source_run_id") in sources:
                case |= ERASED_CASE | {"source_run_id": None}
                erased = Trial.objects.filter(evaluation=evaluation, case=at)
                erased.update(answer="", reason=ERASED, run_id=None, judge_run_id=None)
        evaluation.save(update_fields=["cases"])
