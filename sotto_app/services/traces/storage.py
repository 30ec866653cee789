"""Writing runs to the database, many in a few statements, and deleting the rows they share."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import compress

from django.db import IntegrityError, connection, transaction
from django.db.models import Max
from django.utils import timezone

from sotto_app.core import codec
from sotto_app.core.codec import make_storable
from sotto_app.core.messages import Json, extract_last_own_words
from sotto_app.core.outcome import Outcome
from sotto_app.core.plan import PlannedRun
from sotto_app.core.steps import (
    ErrorStep,
    ModelCallStep,
    Step,
    ToolCallStep,
    ToolResultStep,
    ToolStep,
)
from sotto_app.core.turns import sum_cost, sum_usage
from sotto_app.models import (
    IdempotencyKey,
    Replay,
    Reply,
    Run,
    RunLabel,
    RunSkill,
    Setup,
    StoredMessage,
    StoredStep,
    UnindexedRun,
)
from sotto_app.models.runs import EndedRun, run_ended
from sotto_app.services.access import limits
from sotto_app.services.platform import cache, database, metrics
from sotto_app.services.platform.database import KEEP_FIRST, compute_lease_expiry, insert_rows
from sotto_app.services.traces import redaction, serialization

RECENT_MESSAGES = 16  # A history that was seen before nearly always ends among its last few.

ERASURES = "erasures"  # the cache topic that changes when stored text is deleted

_SHARED_ROWS_LOCK = 0x536F74746F01
_DELETE_LEAVES = """
    DELETE FROM sotto_app_message AS gone WHERE id IN ({})
    AND NOT EXISTS (SELECT 1 FROM sotto_app_run WHERE last_message_id = gone.id)
    AND NOT EXISTS (SELECT 1 FROM sotto_app_message child WHERE child.parent_id = gone.id)
    RETURNING parent_id
"""


@dataclass(frozen=True, slots=True)
class Change:
    """A run's steps so far, of which the first `saved` are stored already, and its new status."""

    run: PlannedRun
    steps: Sequence[Step] = ()
    saved: int = 0
    status: str = Run.Status.RUNNING
    outcome: Outcome | None = None
    is_new: bool = True
    epoch: int = 0
    background: bool = False
    to_seal: PlannedRun | None = None  # the run with its text, if `run` is redacted or masked

    @property
    def ends_run(self) -> bool:
        return self.status not in Run.UNFINISHED

    @property
    def may_resume(self) -> bool:
        """Tell whether a worker may have to read the run back."""
        return self.background or any(tool.needs_approval for tool in self.run.plan.server_tools)

    def as_ended(self) -> EndedRun:
        run = self.run
        return EndedRun(
            run.id,
            run.created_at,
            run.key_id,
            run.plan.model,
            self.status,
            self.steps,
            self.background,
            run.keeps_text,
            run.is_masked,
        )


def has_progress(steps: Sequence[Step]) -> bool:
    return any(isinstance(step, ModelCallStep | ToolResultStep) for step in steps)


def write(changes: Sequence[Change]) -> list[bool]:
    """Store the changes in one transaction. Return False for each that lost its lease.

    This is safe to repeat, as a caller must when it does not hear whether its COMMIT took effect.
    What is stored already is neither stored nor charged again.
    """
    try:
        with transaction.atomic():
            return _write(changes)
    except IntegrityError:  # A run or a step is there already.
        with transaction.atomic():
            return _write([_skip_stored_part(change) for change in changes])


def _skip_stored_part(change: Change) -> Change:
    # Only the lease's holder adds steps, so its stored steps are the first of this change's.
    if not Run.objects.filter(id=change.run.id).select_for_update().exists():
        return change
    last = StoredStep.objects.filter(run=change.run.id).aggregate(last=Max("position", default=-1))
    return replace(change, is_new=False, saved=last["last"] + 1)


def _was_last_write(change: Change) -> bool:
    """Tell whether a refused change repeats its holder's last write, which ended its lease."""
    same = Run.objects.filter(id=change.run.id, lease_epoch=change.epoch, status=change.status)
    if not same.exists():
        return False
    if change.ends_run:  # The first write's `on_commit` callbacks never ran.
        metrics.count_runs([change.as_ended()])
    return True


def _write(changes: Sequence[Change]) -> list[bool]:
    now = timezone.now()
    stored = [_redact_change(change) for change in changes]
    _create([change for change in stored if change.is_new], now)
    accepted = _update(stored, now)
    written = list(compress(stored, accepted))
    insert_rows(StoredStep, [row for change in written for row in _build_step_rows(change)])
    insert_rows(
        Reply, [row for change in written if change.ends_run for row in _build_reply_rows(change)]
    )
    _finish_runs([change.as_ended() for change in compress(changes, accepted) if change.ends_run])
    # Last, since a key's row stays locked until the commit.
    limits.record_usage([_compute_usage_delta(change) for change in written], now)
    return [ok or _was_last_write(change) for change, ok in zip(changes, accepted, strict=True)]


def finish_stored_run(run: Run) -> None:
    """Remove unkept text and send `run_ended`, in the transaction that ended the run."""
    ended = EndedRun(
        run.id,
        run.created_at,
        run.key_id,
        run.model,
        run.status,
        serialization.load_steps(run),
        run.background,
        run.keeps_text,
        run.is_masked,
    )
    _finish_runs([ended])


def _finish_runs(runs: Sequence[EndedRun]) -> None:
    """Remove the text that keys do not keep, then send `run_ended`."""
    if runs:
        run_ended.send(Run, runs=[_remove_text(run) for run in runs])


def _redact_change(change: Change) -> Change:
    """Redact text that the key does not keep before it is written, and seal it for a worker."""
    run, outcome = change.run, change.outcome
    if run.is_verbatim:
        return change
    if outcome and outcome.problem:
        message = _redact_step(run, ErrorStep.from_problem(outcome.problem)).text
        outcome = replace(outcome, problem=replace(outcome.problem, message=message))
    if not run.keeps_text:
        details = redaction.redact_details(run.details)
        run = replace(run, plan=redaction.redact_plan(run.plan), details=details)
    elif change.is_new:  # No later change writes the plan.
        from sotto_app.services.traces.masking import mask_run

        run = mask_run(run)
    to_seal = change.run if change.may_resume and not change.ends_run else None
    return replace(change, run=run, outcome=outcome, to_seal=to_seal)


def _redact_step(run: Run | PlannedRun | EndedRun, step: Step) -> Step:
    """Return what may be stored of a step, in a run that keeps no text or is masked."""
    if not run.keeps_text:
        return redaction.redact_step(step)
    from sotto_app.services.traces.masking import mask_step  # It loads phone number tables.

    return mask_step(step)


def _remove_text(ended: EndedRun) -> EndedRun:
    if ended.keeps_text and not ended.is_masked:
        return ended
    run = Run.objects.get(pk=ended.id)
    is_needed = (
        run.background
        or run.replies.filter(restorable=True).exists()
        or IdempotencyKey.objects.filter(run=run).exists()
    )
    redaction.save_replay(run.id, ended.steps if is_needed else ())
    sealed = Setup.objects.filter(id=run.setup_id, sealed_plan__gt="")  # It is this run's alone.
    if ended.keeps_text:
        sealed.update(sealed_plan=None)
        run.steps.exclude(sealed_body=None).update(sealed_body=None)
    else:
        run.files.all().delete()
        if run.last_message_id or sealed.exists():
            _redact_stored_run(run)
    return replace(ended, steps=[_redact_step(ended, step) for step in ended.steps])


def _compute_usage_delta(change: Change) -> limits.UsageDelta:
    # The steps that a run is queued with are copies, paid for by the run that it was forked from.
    steps = () if change.status == Run.Status.QUEUED else change.steps[change.saved :]
    tokens, cost = sum_usage(steps).total, sum_cost(steps) or 0
    return limits.UsageDelta(change.run.key_id, tokens, cost, change.run.plan.model)


def _create(changes: list[Change], now: datetime) -> None:
    if not changes:
        return
    # Until the commit, a message or set-up that is found stored stays stored.
    _execute_on_postgres(f"SELECT pg_advisory_xact_lock_shared({_SHARED_ROWS_LOCK})")
    messages: dict[str, Json] = {}
    setups: dict[str, Json] = {}
    runs, skills = [], []
    for change in changes:
        run = change.run
        chain = serialization.build_message_chain(run)
        for id, parent, body in chain[_count_stored_messages(chain) :]:
            messages[id] = {"id": id, "parent_id": parent, "body": body.decode()}
        shared = codec.dumps(serialization.write_shared_plan(run.plan))
        sealed = serialization.seal_plan(change.to_seal) if change.to_seal else None
        setup_id = serialization.digest(shared, run.id.bytes if sealed else b"")
        setups[setup_id] = {"id": setup_id, "body": shared.decode(), "sealed_plan": sealed}
        links = {"last_message_id": chain[-1][0] if chain else None, "setup_id": setup_id}
        runs.append(_build_run_row(run) | links | _build_state_columns(change, now))
        fired = run.plan.skills.fired
        skills += [{"run_id": run.id, "name": each.name, "version": each.version} for each in fired]
    # In one order everywhere, or two processes storing the same rows could deadlock.
    insert_rows(StoredMessage, [messages[id] for id in sorted(messages)], KEEP_FIRST)
    insert_rows(Setup, [setups[id] for id in sorted(setups)], KEEP_FIRST)
    insert_rows(Run, runs)
    insert_rows(RunSkill, skills)
    insert_rows(RunLabel, [row for change in changes for row in _build_label_rows(change.run)])
    insert_rows(UnindexedRun, [{"run_id": change.run.id} for change in changes])


def _count_stored_messages(chain: list[tuple[str, str | None, bytes]]) -> int:
    """Count the messages that are stored. If a message is, so are all before it."""
    if len(chain) <= 2:
        return 0
    recent = {chain[at][0]: at + 1 for at in range(len(chain))[-RECENT_MESSAGES:]}
    with connection.cursor() as cursor:
        marks = ",".join(["%s"] * len(recent))
        cursor.execute(f"SELECT id FROM sotto_app_message WHERE id IN ({marks})", list(recent))
        return max((recent[id] for (id,) in cursor.fetchall()), default=0)


def _update(changes: Sequence[Change], now: datetime) -> list[bool]:
    """Update the runs that are not new. Return False for each change that lost its lease."""
    rows = [
        _build_state_columns(change, now) | {"id": change.run.id, "lease_epoch": change.epoch}
        for change in changes
        if not change.is_new
    ]
    held = database.update_rows(Run, rows, ("id", "lease_epoch"), "stored.status = 'running'")
    return [change.is_new or (change.run.id, change.epoch) in held for change in changes]


def _build_run_row(run: PlannedRun) -> Json:
    asked = extract_last_own_words(run.plan.messages)
    return {
        "id": run.id,
        "created_at": run.created_at,
        "origin": run.origin,
        "key_id": run.key_id,
        "team_id": None if run.key_id else run.team_id,
        "started_by_id": None if run.key_id else run.user_id,
        "end_user": run.end_user,
        "metadata": _dump_json(run.metadata),
        "conversation": run.conversation,
        "named_session": run.session,
        "reply_links": _dump_json(run.reply_links),
        "model": make_storable(run.plan.model),
        "strategy": run.plan.strategy,
        "summary": make_storable(" ".join(asked[:400].split())[:200]),
        "plan": _dump_json(serialization.write_own_plan(run.plan)),
        "details": _dump_json(run.details),
        "loopback_only": run.loopback_only,
        "keeps_text": run.keeps_text,
        "is_masked": run.is_masked,
    }


def _build_label_rows(run: PlannedRun) -> list[Json]:
    return [
        {"run_id": run.id, "digest": RunLabel.compute_digest(*pair)}
        for pair in run.metadata.items()
    ]


def build_usage_columns(steps: Sequence[Step]) -> Json:
    """Return the columns in which a run holds its tokens and its cost."""
    usage = sum_usage(steps)
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.completion,
        "reasoning_tokens": usage.reasoning,
        "cached_tokens": usage.cached,
        "cost": sum_cost(steps),
    }


def _build_state_columns(change: Change, now: datetime) -> Json:
    state = {
        "status": str(change.status),
        "background": change.background,
        **build_usage_columns(change.steps),
        "lease_expires_at": None,
    }
    if change.status == Run.Status.RUNNING:
        state["lease_expires_at"] = compute_lease_expiry()
    if change.background and has_progress(change.steps[change.saved :]):
        state["crashes"] = 0
    if change.ends_run:
        state["duration_ms"] = round((now - change.run.created_at).total_seconds() * 1000)
    if change.outcome and change.outcome.problem:
        state["error"] = make_storable(change.outcome.problem.message[:500])
    if change.outcome and change.outcome.records:
        state["outcome"] = _dump_json(serialization.write_outcome(change.outcome))
    return state


def _build_step_rows(change: Change) -> Iterator[Json]:
    for position, step in enumerate(change.steps[change.saved :], change.saved):
        yield build_step_row(change.run, position, step, seal=bool(change.to_seal))


def build_step_row(run: Run | PlannedRun, position: int, step: Step, seal: bool = True) -> Json:
    sealed = None
    if not run.is_verbatim:
        if seal:
            sealed = serialization.seal(serialization.write_step_body(step))
        step = _redact_step(run, step)
    return {
        "run_id": run.id,
        "position": position,
        "branch": step.branch,
        "type": step.type,
        "name": make_storable(step.name[:200]) if isinstance(step, ToolStep) else "",
        "body": _dump_json(serialization.write_step_body(step)),
        "sealed_body": sealed,
    }


def _build_reply_rows(change: Change) -> Iterator[Json]:
    if change.outcome is None:
        return
    plan = change.run.plan
    used_tools = any(isinstance(step, ToolCallStep) for step in change.steps)
    replays = any(target.profile.replay_every_turn for target in plan.targets)
    for choice in change.outcome.choices:
        fingerprint = change.run.fingerprint.after(choice.as_message())
        if _repeats_original(change.run, fingerprint):
            continue
        yield {
            "run_id": change.run.id,
            "branch": choice.branch,
            "fingerprint": fingerprint,
            "restorable": used_tools
            or bool(choice.hosted_calls)
            or (replays and bool(choice.thinking)),
        }


def _repeats_original(run: PlannedRun, fingerprint: str) -> bool:
    """Tell whether a fork gave its original's reply. As a twin, it would cost that its results."""
    if "parent" not in run.details:
        return False
    originals = [run.details["parent"], run.details["history"]["before"]]
    return Reply.objects.filter(run__in=originals, fingerprint=fingerprint).exists()


def _dump_json(value: object) -> str:
    return codec.dumps(value).decode()


def delete_text(run: Run) -> None:
    """Leave of an ended run what a key that keeps no text leaves. Call `lock_shared_rows` first."""
    cache.invalidate(ERASURES)
    run.details = run.details | {"store": False}
    _redact_stored_run(run)
    run.files.all().delete()
    Replay.objects.filter(run=run).delete()
    redaction.save_replay(run.id, ())


def _redact_stored_run(run: Run) -> None:
    plan = redaction.redact_plan(serialization.load_plan_without_history(run))
    shared = codec.dumps(serialization.write_shared_plan(plan))
    # Salted, since the trace writer calls this without a lock on the rows that runs share.
    setup_id = serialization.digest(shared, run.id.bytes, b"redacted")
    insert_rows(Setup, [{"id": setup_id, "body": shared.decode()}], KEEP_FIRST)
    Run.objects.filter(pk=run.pk).update(
        keeps_text=False,
        setup=setup_id,
        plan=serialization.write_own_plan(plan),
        details=redaction.redact_details(run.details),
        summary="",
        error=redaction.NOT_KEPT if run.error else "",
        last_message=None,
    )
    for row in StoredStep.objects.filter(run=run):
        step = redaction.redact_step(serialization.read_step(row))
        row.body, row.sealed_body = serialization.write_step_body(step), None
        row.save(update_fields=["body", "sealed_body"])
    delete_unused([run.last_message_id], [run.setup_id])


def lock_shared_rows() -> None:
    """Keep runs from being stored until this transaction ends, so `delete_unused` is safe.

    New runs queue behind this lock, so it gives up rather than wait long.
    """
    _execute_on_postgres("SET LOCAL lock_timeout = '3s'")
    _execute_on_postgres(f"SELECT pg_advisory_xact_lock({_SHARED_ROWS_LOCK})")


def _execute_on_postgres(statement: str) -> None:
    if connection.vendor == "postgresql":  # SQLite has one writer at a time anyway.
        with connection.cursor() as cursor:
            cursor.execute(statement)


def delete_unused(last_messages: Iterable[str | None], setups: Iterable[str | None]) -> None:
    """Delete these set-ups, and these messages with their history, as far as no run uses them."""
    Setup.objects.filter(id__in=set(setups), runs=None).only("id").delete()
    ids = set(last_messages) - {None}
    with connection.cursor() as cursor:
        while ids:
            cursor.execute(_DELETE_LEAVES.format(",".join(["%s"] * len(ids))), list(ids))
            ids = {parent for (parent,) in cursor.fetchall() if parent}
