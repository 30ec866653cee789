"""Running an evaluation's pending trials under a lease, in a worker or in `sotto eval`."""

import asyncio
import random
from collections.abc import Callable, Iterator
from functools import partial

from django.db import transaction
from django.db.models import Exists, OuterRef, Q, QuerySet

from sotto_app.models import Evaluation, Run, Trial
from sotto_app.services.access.caps import build_cap
from sotto_app.services.evaluations.trials import NOT_RUN, run_trial
from sotto_app.services.platform import database, leases
from sotto_app.services.runs import background
from sotto_app.services.runs.execution import open_runs

Status = Evaluation.Status


def find_due(limit: int) -> list[int]:
    """Return the ids of the oldest evaluations that need a worker."""
    return list(_filter_due().order_by("pk").values_list("pk", flat=True)[:limit])


def _filter_due(reserved: bool = False) -> QuerySet[Evaluation]:
    """Find evaluations that are new, that lost their worker, or whose paused run has ended."""
    unfinished_run = Run.objects.filter(pk=OuterRef("run_id"), status__in=Run.UNFINISHED)
    pending = Trial.objects.filter(evaluation=OuterRef("pk"), verdict=Trial.Verdict.PENDING)
    can_continue = Exists(pending.exclude(Exists(unfinished_run)))
    unfinished = Evaluation.objects.filter(status__in=Evaluation.UNFINISHED)
    due = unfinished.filter(can_continue | ~Q(status=Status.AWAITING_APPROVAL))
    return leases.exclude_leased(due, reserved)


def claim(evaluation_id: int, reserved: bool = False) -> tuple[Evaluation, list[Trial]] | None:
    """Take an evaluation's lease if it is due, and return it with its pending trials."""
    for evaluation in leases.claim(_filter_due(reserved).filter(pk=evaluation_id)):
        return evaluation, _list_pending(evaluation)
    return None


def _list_pending(evaluation: Evaluation) -> list[Trial]:
    """List the trials case by case, so that a cap leaves every variant the same cases.

    Under a cap the cases are shuffled, since the start of a set is often its easiest part.
    """
    pending = list(evaluation.trials.filter(verdict=Trial.Verdict.PENDING))
    if evaluation.spending_cap is not None:
        count = len(evaluation.cases)
        turns = random.Random(0).sample(range(count), count)
        pending.sort(key=lambda trial: turns[trial.case])
    return pending


def cancel(evaluation: Evaluation) -> None:
    """Cancel an evaluation and its runs that await approval. Its holder stops within seconds."""
    unfinished = Evaluation.objects.filter(pk=evaluation.pk, status__in=Evaluation.UNFINISHED)
    leases.revoke(unfinished, Status.CANCELLED)
    paused = evaluation.trials.filter(verdict=Trial.Verdict.PENDING).values("run_id")
    for run_id in Run.objects.filter(pk__in=paused).values_list("pk", flat=True):
        background.cancel(run_id)
    paused.update(run_id=None, reason="")


async def run_evaluation(
    evaluation_id: int, after_trial: Callable[[], object] = lambda: None, reserved: bool = False
) -> None:
    """Run the pending trials, unless another process holds the lease. Each verdict is saved."""
    claimed = await database.in_thread(claim, evaluation_id, reserved)
    if claimed is None:
        return
    evaluation, pending = claimed
    async with background.LeaseRenewer(open_runs):
        await leases.run_while_held(
            evaluation, partial(_run_trials, evaluation, iter(pending), after_trial)
        )


async def _run_trials(
    evaluation: Evaluation, pending: Iterator[Trial], after_trial: Callable[[], object]
) -> None:
    cap = build_cap(evaluation)

    async def run_one_by_one() -> None:
        for trial in pending:
            if cap and cap.is_reached and not trial.run_id:
                continue
            await run_trial(evaluation, trial, cap)
            after_trial()

    async with asyncio.TaskGroup() as group:
        for _ in range(evaluation.concurrency):
            group.create_task(run_one_by_one())
    await database.in_thread(_finish, evaluation)


@transaction.atomic
def _finish(evaluation: Evaluation) -> None:
    if not leases.lock_if_held(evaluation):
        return
    # A trial that is still pending awaits approval if it has a run. If not, the cap came first.
    pending = evaluation.trials.filter(verdict=Trial.Verdict.PENDING)
    pending.filter(run_id=None).update(verdict=NOT_RUN.verdict, reason=NOT_RUN.reason)
    status = Status.COMPLETED
    if pending.exists():
        status = Status.AWAITING_APPROVAL
    elif evaluation.trials.filter(verdict=NOT_RUN.verdict).exists():
        status = Status.CAPPED
    leases.revoke(leases.filter_held(evaluation), status)
