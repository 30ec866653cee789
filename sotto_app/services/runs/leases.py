"""Who owns a run. A lease is taken by a conditional `UPDATE`, and each change of owner raises the
run's epoch, so that nothing an earlier owner writes is accepted."""

from collections.abc import Collection, Iterable, Sequence
from uuid import UUID

from django.db import transaction
from django.db.models import F, Max
from django.utils import timezone

from sotto_app.core.errors import Problem
from sotto_app.core.steps import Step, failure
from sotto_app.models import Run, StoredStep
from sotto_app.services.operations import metrics
from sotto_app.services.runs.queue import wake_worker
from sotto_app.services.runs.storage import plans, replays, textless
from sotto_app.services.runs.storage.bulk import insert
from sotto_app.services.runs.storage.change import lease_expiry, step_row
from sotto_app.services.workers import webhooks

MOST_CRASHES = 10  # in a row, with no model call or tool result between them
# One of the runs that were in a crash may have caused it. So from this many on, a worker takes
# ever fewer such runs at a time, until the guilty one is alone and is ended without the others.
SUSPECT_CRASHES = 3
ALONE_CRASHES = 7
BATCH = 500

PROCESS_DIED = Problem(
    "The process that served this request stopped before its reply was complete.",
    500,
    code="process_died",
)
KEEPS_CRASHING = Problem(
    f"This run's worker died {MOST_CRASHES} times at the same step, so it is not tried again.",
    500,
    code="worker_crashes",
)


def next_queued(most: int, suspects: int) -> list[UUID]:
    """The oldest runs that a worker may take, which holds this many suspects already."""
    queued = Run.objects.filter(status=Run.Status.QUEUED).order_by("id")
    wanted = list(queued.filter(crashes__lt=SUSPECT_CRASHES).values_list("id", flat=True)[:most])
    suspected = queued.filter(crashes__gte=SUSPECT_CRASHES).order_by("crashes", "id")
    candidates = suspected.values_list("id", "crashes")[: most - len(wanted)]
    return wanted + [
        id
        for held, (id, crashes) in enumerate(candidates, suspects)
        if held < 4 ** max(0, ALONE_CRASHES - crashes)
    ]


@transaction.atomic
def claim(run_ids: Collection[UUID]) -> list[Run]:
    """Those of the runs that were still queued, and are now this process's."""
    free = Run.objects.filter(id__in=run_ids, status=Run.Status.QUEUED)
    won = list(free.select_for_update(skip_locked=True).values_list("id", flat=True))
    free.filter(id__in=won).update(
        status=Run.Status.RUNNING, lease_epoch=F("lease_epoch") + 1, lease_expires_at=lease_expiry()
    )
    return list(Run.objects.filter(id__in=won).order_by("id"))


def renew(epochs: dict[UUID, int]) -> set[UUID]:
    """Extends these leases, and returns the runs that have since been taken away or deleted."""
    ids, lost = list(epochs), set(epochs)
    for start in range(0, len(ids), BATCH):
        runs = Run.objects.filter(id__in=ids[start : start + BATCH]).order_by()
        owned = {id for id, epoch in runs.values_list("id", "lease_epoch") if epochs[id] == epoch}
        lost -= owned
        # A locked row is being written, which renews it. Waiting for it could deadlock.
        running = Run.objects.filter(id__in=owned, status=Run.Status.RUNNING).order_by()
        with transaction.atomic():
            unlocked = list(
                running.select_for_update(skip_locked=True).values_list("id", flat=True)
            )
            Run.objects.filter(id__in=unlocked).update(lease_expires_at=lease_expiry())
    return lost


@transaction.atomic
def hand_back(run_id: UUID, epoch: int) -> None:
    if run := locked(run_id, status=Run.Status.RUNNING, lease_epoch=epoch):
        requeue(run)


@transaction.atomic
def give_up(run_id: UUID, epoch: int, problem: Problem) -> None:
    if run := locked(run_id, status=Run.Status.RUNNING, lease_epoch=epoch):
        end(run, Run.Status.FAILED, failure(problem))


def sweep() -> None:
    """Deal with the runs whose owners have gone silent. Any number of processes may do this."""
    lapsed = Run.objects.filter(status=Run.Status.RUNNING, lease_expires_at__lt=timezone.now())
    if lapsed.exists():  # On SQLite even an empty transaction would hold up the writers.
        with transaction.atomic():
            for run in lapsed.select_for_update(skip_locked=True).defer("plan", "details")[:BATCH]:
                _recover(run)


def _recover(run: Run) -> None:
    run.crashes += 1
    if not run.background:  # Its client is gone.
        end(run, Run.Status.FAILED, failure(PROCESS_DIED))
    elif run.crashes >= MOST_CRASHES:
        end(run, Run.Status.FAILED, failure(KEEPS_CRASHING))
    else:
        requeue(run)


def locked(run_id: UUID, **conditions: object) -> Run | None:
    """The functions below need a run from here, in the same transaction."""
    return Run.objects.select_for_update().filter(id=run_id, **conditions).first()


def requeue(run: Run) -> None:
    _revoke(run, Run.Status.QUEUED)
    wake_worker(run.id)


def end(run: Run, status: str, last: Step) -> None:
    """End a run from outside, whoever holds it."""
    append(run, [last])
    run.duration_ms = round((timezone.now() - run.created_at).total_seconds() * 1000)
    run.error = last.text[:500] if last.type == "error" else ""
    _revoke(run, status, ["duration_ms", "error"])
    steps = plans.steps_of(run)
    transaction.on_commit(lambda: metrics.run_ended(run, run.model, steps, status))
    if not run.keeps_text:
        replays.keep(run.id, steps if run.background else ())
        if run.last_message_id:
            textless.erase(run)
    if run.background:
        webhooks.schedule([(run.id, run.key_id)])


def append(run: Run, steps: Sequence[Step]) -> None:
    last = run.steps.aggregate(last=Max("position"))["last"]
    numbered = enumerate(steps, 0 if last is None else last + 1)
    insert(StoredStep, [step_row(run.id, position, step) for position, step in numbered])


def _revoke(run: Run, status: str, changed: Iterable[str] = ()) -> None:
    run.status, run.lease_epoch, run.lease_expires_at = status, run.lease_epoch + 1, None
    run.save(update_fields=["status", "lease_epoch", "lease_expires_at", "crashes", *changed])
