"""Running an evaluation's pending trials under a lease, in a worker or in `sotto eval`.

Each answer and each verdict is a background run, so a worker that takes over repeats no finished
call.
"""

import asyncio
import logging
import random
from collections.abc import Callable, Iterator
from functools import partial

from django.db import transaction
from django.db.models import Exists, OuterRef, Q, QuerySet

from sotto_app.core.codec import make_storable
from sotto_app.core.errors import RequestError
from sotto_app.models import Case, Evaluation, Run, Trial
from sotto_app.services.evaluations.checks import CheckError, explain_failure, find_criterion
from sotto_app.services.evaluations.trials import (
    Grade,
    Variant,
    plan_trial,
    plan_verdict,
    read_verdict,
)
from sotto_app.services.platform import database, leases
from sotto_app.services.runs import background
from sotto_app.services.runs.forks import load_answer
from sotto_app.services.worker.background_run import JobRuns, was_stopped_by_cap

logger = logging.getLogger(__name__)

Status = Evaluation.Status

NOT_RUN = Grade(Trial.Verdict.NOT_RUN, "The spending cap was reached.")
PAUSED = Grade(Trial.Verdict.PENDING, "A tool call needs approval.")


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


async def run_evaluation(
    evaluation_id: int, after_trial: Callable[[], object] = lambda: None, reserved: bool = False
) -> None:
    """Run the pending trials, unless another process holds the lease. Each verdict is saved."""
    claimed = await database.in_thread(claim, evaluation_id, reserved)
    if claimed is None:
        return
    evaluation, pending = claimed
    runs = JobRuns(evaluation)
    async with background.LeaseRenewer(runs.recorders):
        work = partial(_run_trials, evaluation, iter(pending), runs, after_trial)
        await leases.run_while_held(evaluation, work)


async def _run_trials(
    evaluation: Evaluation,
    pending: Iterator[Trial],
    runs: JobRuns,
    after_trial: Callable[[], object],
) -> None:
    async def run_one_by_one() -> None:
        for trial in pending:
            if runs.cap and runs.cap.is_reached and not trial.run_id:
                continue
            await _run_trial(evaluation, trial, runs)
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


async def _run_trial(evaluation: Evaluation, trial: Trial, runs: JobRuns) -> None:
    """Run, grade and save a trial. It stays pending while its run awaits approval."""
    try:
        grade = await _run_and_grade(evaluation, trial, runs)
    except (RequestError, CheckError) as error:
        grade = Grade.error(str(error))
    except (leases.Lost, database.DatabaseDown):
        raise
    except Exception:  # Left pending, it would be run and paid for again without end.
        logger.exception("A trial of evaluation %s failed unexpectedly", evaluation.pk)
        grade = Grade.error("Sotto failed on this case. Its log has the cause.")
    trial.verdict, trial.reason = grade.verdict, make_storable(grade.reason[:500])
    await database.in_thread(save_trial, evaluation, trial)


@transaction.atomic
def save_trial(evaluation: Evaluation, trial: Trial) -> None:
    """Save a trial, or raise Lost if the evaluation was cancelled, deleted or taken over."""
    if not leases.lock_if_held(evaluation):
        raise leases.Lost
    trial.save()


async def _run_and_grade(evaluation: Evaluation, trial: Trial, runs: JobRuns) -> Grade:
    case = Case(**evaluation.cases[trial.case])
    is_new = trial.run_id is None
    if trial.run_id is None:
        planned = await plan_trial(evaluation, case, Variant(**evaluation.variants[trial.variant]))
        trial.run_id = planned.id
        await runs.start(planned, trial.save)
    run = await runs.wait_for(trial.run_id)
    if run.status == Run.Status.AWAITING_APPROVAL:
        return PAUSED
    if run.status != Run.Status.COMPLETED:
        return await _grade_failure(run)
    answer = await database.in_thread(load_answer, run)
    trial.answer, trial.tokens, trial.cost = make_storable(answer[:500]), run.usage.total, run.cost
    if is_new:  # The time that a run waited for approval or for a worker is no latency.
        trial.duration_ms = run.duration_ms
    if reason := await asyncio.to_thread(explain_failure, case.check_kind, case.expected, answer):
        return Grade(Trial.Verdict.FAILED, reason)
    if not (criterion := find_criterion(case.check_kind, case.expected)):
        return Grade(Trial.Verdict.PASSED)
    if trial.judge_run_id is None:
        planned = await plan_verdict(evaluation, case, criterion, answer)
        trial.judge_run_id = planned.id
        await runs.start(planned, trial.save)
    judged = await runs.wait_for(trial.judge_run_id)
    if judged.status != Run.Status.COMPLETED:
        return await _grade_failure(judged, "The judge failed: ")
    return read_verdict(await database.in_thread(load_answer, judged))


async def _grade_failure(run: Run, opening: str = "") -> Grade:
    if await database.in_thread(was_stopped_by_cap, run):
        return NOT_RUN
    return Grade.error(opening + (run.error or "The run was cancelled."))
