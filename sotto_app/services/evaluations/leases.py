"""Who works on an evaluation. As with a run, one holder has a lease and its writes check that."""

from django.db import transaction
from django.db.models import Exists, F, OuterRef, Q, QuerySet
from django.utils import timezone

from sotto_app.models import Evaluation, Run, Trial
from sotto_app.services.runs import background
from sotto_app.services.runs.storage.change import lease_expiry

Status = Evaluation.Status


def _unheld() -> QuerySet[Evaluation]:
    is_held = Q(status=Status.RUNNING, lease_expires_at__gt=timezone.now())
    return Evaluation.objects.filter(status__in=Evaluation.UNFINISHED).exclude(is_held)


def _held(evaluation: Evaluation) -> QuerySet[Evaluation]:
    epoch = evaluation.lease_epoch
    return Evaluation.objects.filter(pk=evaluation.pk, status=Status.RUNNING, lease_epoch=epoch)


@transaction.atomic
def claim(evaluation_id: int) -> tuple[Evaluation, list[Trial]] | None:
    """The evaluation and its pending trials, unless it has ended or someone else holds it."""
    lease = {"lease_epoch": F("lease_epoch") + 1, "lease_expires_at": lease_expiry()}
    if not _unheld().filter(pk=evaluation_id).update(status=Status.RUNNING, **lease):
        return None
    evaluation = Evaluation.objects.get(pk=evaluation_id)
    return evaluation, list(evaluation.trials.filter(verdict=Trial.Verdict.PENDING))


def renew(evaluation: Evaluation) -> bool:
    """False once it has been cancelled, deleted or taken over."""
    return bool(_held(evaluation).update(lease_expires_at=lease_expiry()))


@transaction.atomic
def record(evaluation: Evaluation, trial: Trial) -> bool:
    if is_held := renew(evaluation):
        trial.save()
    return is_held


def release(evaluation: Evaluation) -> None:
    """After a pass over the trials, only those that await approval are still pending."""
    waits = evaluation.trials.filter(verdict=Trial.Verdict.PENDING).exists()
    status = Status.AWAITING_APPROVAL if waits else Status.COMPLETED
    _held(evaluation).update(status=status, lease_expires_at=None)


def hand_back(evaluation: Evaluation) -> None:
    _held(evaluation).update(status=Status.QUEUED, lease_expires_at=None)


def cancel(evaluation: Evaluation) -> None:
    """Its holder stops within seconds. Calls that await approval are no longer asked about."""
    unfinished = Evaluation.objects.filter(pk=evaluation.pk, status__in=Evaluation.UNFINISHED)
    unfinished.update(status=Status.CANCELLED, lease_expires_at=None)
    paused = evaluation.trials.filter(verdict=Trial.Verdict.PENDING).values("run_id")
    for run_id in Run.objects.filter(pk__in=paused).values_list("pk", flat=True):
        background.cancel(run_id)
    paused.update(run_id=None, reason="")


def due() -> list[int]:
    """Those that need a worker: new ones, abandoned ones, and those whose paused run has ended."""
    going_on = Run.objects.filter(pk=OuterRef("run_id"), status__in=Run.UNFINISHED)
    pending = Trial.objects.filter(evaluation=OuterRef("pk"), verdict=Trial.Verdict.PENDING)
    can_go_on = Q(Exists(pending.exclude(Exists(going_on)))) | ~Q(status=Status.AWAITING_APPROVAL)
    is_reserved = Q(status=Status.QUEUED, lease_expires_at__gt=timezone.now())
    found = _unheld().filter(can_go_on).exclude(is_reserved).order_by("pk")
    return list(found.values_list("pk", flat=True))
