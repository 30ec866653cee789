"""Changing a run from outside its loop: queueing, claiming, releasing, recovering and cancelling.

Every web process and worker also renews its runs' leases here, and recovers the runs of processes
that have died.
"""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from time import monotonic, time
from uuid import UUID

from django.conf import settings
from django.db import transaction
from django.db.models import Max, QuerySet
from django.utils import timezone

from sotto_app.core.actions import CallModel
from sotto_app.core.decide import decide
from sotto_app.core.errors import Problem
from sotto_app.core.plan import PlannedRun
from sotto_app.core.reader import ReplyReader
from sotto_app.core.request import prepare_call
from sotto_app.core.steps import ErrorStep, ModelCallStep, NoticeStep, Step
from sotto_app.core.turns import sum_cost, sum_usage
from sotto_app.models import Run, StoredStep
from sotto_app.models.runs import PLAN_VERSION
from sotto_app.services.access import limits
from sotto_app.services.platform import cache, database, leases
from sotto_app.services.platform.database import DatabaseDown, insert_rows
from sotto_app.services.platform.process import TAKE_RUN, PeriodicTimer, publish_on_commit
from sotto_app.services.traces import redaction, serialization, storage
from sotto_app.services.traces.reading import load_run
from sotto_app.services.traces.recorder import TraceRecorder
from sotto_app.services.traces.serialization import RunDeleted

logger = logging.getLogger(__name__)

MAX_CRASHES = 10  # in a row, with no model call or tool result between them
# Any run that was in a crash may have caused it. From this many crashes on a run is a suspect, and
# a worker takes ever fewer suspects at a time, until the cause runs alone and is ended alone.
SUSPECT_CRASHES = 3
ALONE_CRASHES = 7

TICK_SECONDS = 0.2
RECOVERY_SECONDS = 2
RECOVERY_BATCH = 50
CANCELLATIONS = "cancellations"

PROCESS_DIED = Problem(
    "The process that served this request stopped before its reply was complete.",
    500,
    code="process_died",
)
KEEPS_CRASHING = Problem(
    f"This run's worker died {MAX_CRASHES} times at the same step, so it is not tried again.",
    500,
    code="worker_crashes",
)

# A new object whenever a run is cancelled anywhere, which is cheaper to watch than every run.
_last_cancellation = cache.Cached(object, CANCELLATIONS)


def enqueue(run: PlannedRun, steps: Sequence[Step] = ()) -> UUID:
    """Store the run as queued, and return its id."""
    # No client reads it live, so a model call that breaks off can be made again.
    run = replace(run, plan=replace(run.plan, streamed=False))
    storage.write([storage.Change(run, steps, status=Run.Status.QUEUED, background=True)])
    publish_on_commit(TAKE_RUN, run.id)
    return run.id


def find_claimable(limit: int, suspects: int, among: Collection[UUID] | None = None) -> list[UUID]:
    """Return the oldest queued runs that a worker may claim while it holds this many suspects."""
    queued = _filter_queued().order_by("id")
    if among is not None:
        queued = queued.filter(id__in=among)
    found = list(queued.filter(crashes__lt=SUSPECT_CRASHES).values_list("id", flat=True)[:limit])
    suspected = queued.filter(crashes__gte=SUSPECT_CRASHES).order_by("crashes", "id")
    for run_id, crashes in suspected.values_list("id", "crashes")[: limit - len(found)]:
        if suspects < 4 ** max(0, ALONE_CRASHES - crashes):
            found.append(run_id)
            suspects += 1
    return found


def claim(run_ids: Collection[UUID]) -> list[Run]:
    """Take the leases on the runs that are still queued, and return those runs."""
    return leases.claim(_filter_queued().filter(id__in=run_ids))


def _filter_queued() -> QuerySet[Run]:
    # During an upgrade, a plan from a newer version of Sotto waits for a worker of that version.
    return Run.objects.filter(status=Run.Status.QUEUED, plan_version__lte=PLAN_VERSION)


@transaction.atomic
def release(claimed: Run, dropped_calls: Sequence[ModelCallStep] = ()) -> None:
    """Charge a claimed run's dropped calls and queue it again, unless it has been taken away."""
    if run := leases.filter_held(claimed).select_for_update().first():
        _charge_calls(run, dropped_calls)
        requeue(run)


@transaction.atomic
def fail(claimed: Run, problem: Problem) -> None:
    """End a claimed run as failed, unless it has been taken away."""
    if run := leases.filter_held(claimed).select_for_update().first():
        _end(run, Run.Status.FAILED, ErrorStep.from_problem(problem))


@transaction.atomic
def cancel(run_id: UUID, by: str = "") -> str:
    """Cancel a run unless it has ended, and return its status.

    The run's holder stops within a second, and of its work meanwhile only the usage is kept.
    """
    run = lock_run(run_id)
    if run.status in Run.UNFINISHED:
        text = f"The run was cancelled by {by}." if by else "The run was cancelled."
        _end(run, Run.Status.CANCELLED, NoticeStep(kind="cancelled", text=text))
        cache.invalidate(CANCELLATIONS)
    return run.status


@transaction.atomic
def charge_cancelled(run: PlannedRun, calls: Sequence[ModelCallStep]) -> None:
    """Charge the calls that were under way when their run was cancelled, or erased."""
    row = Run.objects.filter(id=run.id).select_for_update().first()
    if row is None:
        _record_usage(run.key_id, run.plan.model, calls)
    elif row.status == Run.Status.CANCELLED:
        # A call is stored already if the acknowledgement of its COMMIT was lost.
        steps = serialization.load_steps(row)
        stored = {(step.branch, step.started) for step in steps if isinstance(step, ModelCallStep)}
        _charge_calls(row, [call for call in calls if (call.branch, call.started) not in stored])


def _charge_calls(run: Run, calls: Sequence[ModelCallStep]) -> None:
    """Add calls whose results are lost to a locked run's trace, and to its key's usage."""
    if not calls:
        return
    append_steps(run, [redaction.redact_step(replace(call, produced=None)) for call in calls])
    totals = storage.build_usage_columns(serialization.load_steps(run))
    Run.objects.filter(id=run.id).update(**totals)
    _record_usage(run.key_id, run.model, calls)


def _record_usage(key_id: int | None, model: str, calls: Sequence[ModelCallStep]) -> None:
    usage = limits.UsageDelta(key_id, sum_usage(calls).total, sum_cost(calls) or 0, model)
    limits.record_usage([usage], timezone.now())


def recover_expired() -> int:
    """Requeue or fail a batch of runs whose leases have expired, and return its size.

    Any number of processes may do this at once.
    """
    database.sync_clock()
    expired = leases.filter_expired(Run.objects.all())[:RECOVERY_BATCH]
    if not expired.exists():
        return 0
    for run in expired:
        calls = _estimate_lost_calls(run)  # It reads the whole run, so no lock is held meanwhile.
        unchanged = leases.filter_held(run).filter(lease_expires_at=run.lease_expires_at)
        with transaction.atomic():
            if not unchanged.select_for_update(skip_locked=True).exists():
                continue
            _charge_calls(run, calls)
            run.crashes += 1
            if not run.background:  # Its client is gone.
                _end(run, Run.Status.FAILED, ErrorStep.from_problem(PROCESS_DIED))
            elif run.crashes >= MAX_CRASHES:
                _end(run, Run.Status.FAILED, ErrorStep.from_problem(KEEPS_CRASHING))
            else:
                requeue(run)
    return len(expired)


def _estimate_lost_calls(run: Run) -> list[ModelCallStep]:
    """Return the model calls that a run's holder was making when it died, with estimated usage.

    A holder stores its steps before each call, so those are the calls that `decide` asks for next.
    """
    try:
        plan, steps = load_run(run).plan, serialization.load_steps(run)
        if steps and isinstance(steps[-1], NoticeStep) and steps[-1].wait:
            return []
        if not isinstance(action := decide(plan, steps), CallModel):
            return []
        prepared = [prepare_call(plan, spec, plan.targets[0]) for spec in action.calls]
        timing = {"started": round(time(), 4), "seconds": 0.0}
        lost = [ReplyReader(plan, call, "").build_steps(False, **timing)[0] for call in prepared]
        return [step for step in lost if isinstance(step, ModelCallStep)]
    except database.OUTAGE_ERRORS:
        raise
    except Exception:  # A run that cannot be read must not keep the others from recovering.
        logger.exception("A lost call could not be estimated", extra={"run_id": str(run.id)})
        return []


def lock_run(run_id: UUID) -> Run:
    """Lock a run until the transaction ends, as `append_steps` and `requeue` need."""
    run = Run.objects.select_for_update().filter(id=run_id).first()
    if run is None:
        raise RunDeleted(run_id)
    return run


def append_steps(run: Run, steps: Sequence[Step]) -> None:
    last = run.steps.aggregate(last=Max("position", default=-1))["last"]
    rows = [storage.build_step_row(run, at, step) for at, step in enumerate(steps, last + 1)]
    insert_rows(StoredStep, rows)


def requeue(run: Run) -> None:
    _revoke_lease(run, Run.Status.QUEUED)
    publish_on_commit(TAKE_RUN, run.id)


def _end(run: Run, status: str, last: Step) -> None:
    append_steps(run, [last])
    duration_ms = round((timezone.now() - run.created_at).total_seconds() * 1000)
    error = last.text[:500] if last.type == "error" else ""
    _revoke_lease(run, status, duration_ms=duration_ms, error=error)
    storage.finish_stored_run(run)


def _revoke_lease(run: Run, status: str, **changes: object) -> None:
    leases.revoke(Run.objects.filter(id=run.id), status, crashes=run.crashes, **changes)
    run.status = status


class LeaseRenewer(PeriodicTimer):
    """Renew the leases of the runs in `recorders`, and recover other processes' expired runs.

    A recorder whose lease was taken away is told so.
    """

    def __init__(self, recorders: Mapping[UUID, TraceRecorder]) -> None:
        super().__init__("Renewing leases", self._tick, TICK_SECONDS)
        self._recorders = recorders
        self._cancellation: object = None
        self._renewed_at = self._recovered_at = monotonic()
        self._outage_at = float("-inf")
        self._knows_clock = False

    async def _tick(self) -> None:
        if monotonic() - self._outage_at < min(1, settings.SOTTO_LEASE_SECONDS / 6):
            return
        try:
            if not self._knows_clock:  # Later, each recovery measures it again.
                await database.in_thread(database.sync_clock)
                self._knows_clock = True
            await self._renew()
            await self._recover()
        except DatabaseDown:
            self._outage_at = monotonic()

    async def _renew(self) -> None:
        if not self._recorders:
            return
        cancellation, now = await _last_cancellation.get(), monotonic()
        is_due = now - self._renewed_at >= settings.SOTTO_LEASE_SECONDS / 4
        if not is_due and cancellation is self._cancellation:
            return
        held = {id: recorder for id, recorder in self._recorders.items() if recorder.holds_lease}
        epochs = {id: recorder.epoch for id, recorder in held.items()}
        for run_id in await database.in_thread(leases.renew, Run, epochs):
            held[run_id].lose_lease()
        self._renewed_at, self._cancellation = now, cancellation

    async def _recover(self) -> None:
        lease, now = settings.SOTTO_LEASE_SECONDS, monotonic()
        # No process could renew during an outage, so live ones get a whole lease to do it.
        if now - self._outage_at <= lease:
            return
        is_due = now - self._recovered_at >= min(RECOVERY_SECONDS, lease / 4)
        if is_due and await database.in_thread(recover_expired) < RECOVERY_BATCH:
            self._recovered_at = now
