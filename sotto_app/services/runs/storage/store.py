"""Writing runs to the database: many runs' changes in a few statements."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from django.db import connection
from django.utils import timezone

from sotto_app.core.messages import Json
from sotto_app.core.turns import cost_of, usage_of
from sotto_app.models import (
    IdempotencyKey,
    Reply,
    Run,
    RunLabel,
    RunSkill,
    Setup,
    StoredMessage,
    StoredStep,
    UnindexedRun,
)
from sotto_app.runtime import codec
from sotto_app.services.gateway import key_usage
from sotto_app.services.runs.storage import orphans, plans, replays, textless
from sotto_app.services.runs.storage.bulk import KEEP_FIRST, insert
from sotto_app.services.runs.storage.change import (
    Change,
    label_rows,
    reply_rows,
    run_row,
    state_columns,
    step_rows,
)
from sotto_app.services.workers import webhooks

RECENT_MESSAGES = 16  # A history that was seen before nearly always ends among its last few.


def write(changes: Sequence[Change]) -> list[bool]:
    """Call this in a transaction. A change whose lease was lost is False, and not written."""
    accepted = _write([_as_stored(change) for change in changes])
    for change, is_owner in zip(changes, accepted, strict=True):
        if is_owner and change.ends_run and not change.run.keeps_text:
            _leave_no_text(change)
    return accepted


def _as_stored(change: Change) -> Change:
    """Text that its key does not keep is not even written, unless a worker may need it."""
    run, outcome = change.run, change.outcome
    if run.keeps_text or change.may_resume:
        return change
    if outcome and outcome.problem:
        outcome = replace(outcome, problem=replace(outcome.problem, message=textless.NOT_KEPT))
    run = replace(run, plan=textless.bare(run.plan), details=textless.bare_details(run.details))
    return replace(change, run=run, steps=[*map(textless.bare_step, change.steps)], outcome=outcome)


def _leave_no_text(change: Change) -> None:
    is_needed = (
        change.background
        or any(reply["restorable"] for reply in reply_rows(change))
        or IdempotencyKey.objects.filter(run=change.run.id).exists()
    )
    replays.keep(change.run.id, change.steps if is_needed else ())
    if change.may_resume:
        textless.erase(Run.objects.get(pk=change.run.id))


def _write(changes: Sequence[Change]) -> list[bool]:
    now = timezone.now()
    _create([change for change in changes if change.is_new], now)
    accepted = [change.is_new or _update(change, now) for change in changes]
    written = [change for change, is_owner in zip(changes, accepted, strict=True) if is_owner]
    insert(StoredStep, [row for change in written for row in step_rows(change)])
    ended = [change for change in written if change.ends_run]
    insert(Reply, [row for change in ended for row in reply_rows(change)])
    webhooks.schedule([(change.run.id, change.run.key_id) for change in ended if change.background])
    # Last, since a key's row stays locked until the commit.
    key_usage.record((use for change in written if (use := _use(change))), now)
    return accepted


def _use(change: Change) -> key_usage.Use | None:
    if change.run.key_id is None:
        return None
    # The steps that a run is queued with are copies, paid for by the run that it was forked from.
    steps = () if change.status == Run.Status.QUEUED else change.steps[change.saved :]
    tokens, cost = usage_of(steps).total, cost_of(steps) or 0
    return key_usage.Use(change.run.key_id, int(change.is_new), tokens, cost)


def _create(changes: list[Change], now: datetime) -> None:
    if changes:
        orphans.hold_shared_rows()
    messages: dict[str, Json] = {}
    setups: dict[str, Json] = {}
    runs, skills = [], []
    for change in changes:
        run = change.run
        chain = plans.message_chain(run)
        for id, parent, body in chain[_known_length(chain) :]:
            messages[id] = {"id": id, "parent_id": parent, "body": body.decode()}
        shared = codec.dumps(plans.shared_part(run.plan))
        setup_id = plans.digest(shared, plans.salt_of(run))
        setups[setup_id] = {"id": setup_id, "body": shared.decode()}
        links = {"last_message_id": chain[-1][0] if chain else None, "setup_id": setup_id}
        runs.append(run_row(run) | links | state_columns(change, now))
        fired = run.plan.skills.fired
        skills += [{"run_id": run.id, "name": each.name, "version": each.version} for each in fired]
    # In one order everywhere, or two processes storing the same rows could deadlock.
    insert(StoredMessage, [messages[id] for id in sorted(messages)], KEEP_FIRST)
    insert(Setup, [setups[id] for id in sorted(setups)], KEEP_FIRST)
    insert(Run, runs)
    insert(RunSkill, skills)
    insert(RunLabel, [row for change in changes for row in label_rows(change.run)])
    insert(UnindexedRun, [{"run_id": change.run.id} for change in changes])


def _known_length(chain: list[tuple[str, str | None, bytes]]) -> int:
    """How many of the messages are stored. One that is stored has all those before it."""
    if len(chain) <= 2:
        return 0
    recent = {chain[at][0]: at + 1 for at in range(len(chain))[-RECENT_MESSAGES:]}
    with connection.cursor() as cursor:
        marks = ",".join(["%s"] * len(recent))
        cursor.execute(f"SELECT id FROM sotto_app_message WHERE id IN ({marks})", list(recent))
        return max((recent[id] for (id,) in cursor.fetchall()), default=0)


def _update(change: Change, now: datetime) -> bool:
    state = state_columns(change, now) | {"id": change.run.id}
    field = Run._meta.get_field
    values = [field(name).get_db_prep_save(value, connection) for name, value in state.items()]  # type: ignore[union-attr]
    columns = ",".join(f"{name} = %s" for name in list(state)[:-1])
    with connection.cursor() as cursor:
        statement = f"UPDATE sotto_app_run SET {columns} WHERE id = %s AND lease_epoch = %s"
        cursor.execute(statement, [*values, change.epoch])
        return bool(cursor.rowcount)
