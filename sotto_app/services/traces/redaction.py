"""What is left of the runs of a key that keeps no text.

The `redact_` functions list what stays, so a field that is added later is dropped by default.
Their text is never written in the clear, since a database keeps traces of what it has deleted.
Steps that the client may still need are kept for an hour, encrypted, as a `Replay`.
"""

from collections.abc import Collection, Sequence
from dataclasses import fields, replace
from datetime import timedelta
from uuid import UUID

from django.db import transaction
from django.utils import timezone

from sotto_app.core.messages import Json
from sotto_app.core.plan import Plan, SkillChoice, get_tool_name
from sotto_app.core.steps import ErrorStep, NoticeStep, Step
from sotto_app.models import IdempotencyKey, Replay, Reply, Run
from sotto_app.services.traces import serialization

REPLAY_LIFETIME = timedelta(hours=1)
BATCH = 500
NOT_KEPT = "The key keeps no text, so this is not stored."
STEP_FIELDS = (
    *("name", "call_id", "purpose", "upstream", "model", "provider"),
    *("finish", "kind", "code", "by"),
)
_DETAILS = ("summary", "opening", "traceparent")


def _keep_numbers(data: Json, also: tuple[str, ...] = ()) -> Json:
    return {
        name: value
        for name, value in data.items()
        if name in also or value is None or isinstance(value, int | float)
    }


def redact_step(step: Step) -> Step:
    emptied: Json = {"text": NOT_KEPT if isinstance(step, ErrorStep | NoticeStep) else ""}
    for field in fields(step):
        value = getattr(step, field.name)
        if isinstance(value, str | list | dict) and field.name not in STEP_FIELDS:
            emptied.setdefault(field.name, None if field.default is None else type(value)())
    return replace(step, **emptied)


def redact_details(details: Json) -> Json:
    kept = _keep_numbers(details, _DETAILS) | {"has_instructions": False}
    if "echoed" in details:
        kept["echoed"] = {}
    return kept


def redact_plan(plan: Plan) -> Plan:
    """Drop the user's text, which a skill's reason quotes too. Keep the team's skills and tools."""
    own = plan.client_tools
    named = ({"type": "function", "function": {"name": get_tool_name(tool)}} for tool in own)
    return replace(
        plan,
        messages=(),
        parameters=_keep_numbers(plan.parameters),
        skills=SkillChoice(
            tuple(replace(skill, reason=NOT_KEPT) for skill in plan.skills.fired),
            warning=plan.skills.warning,
        ),
        tools=(*named, *plan.tools[len(own) :]),
        recorded=(),
        native=None,
        hosted={},
        cache_key="",
    )


def save_replay(run_id: UUID, steps: Sequence[Step]) -> None:
    """Keep the steps encrypted. With none, this still marks when the reply's digests expire."""
    sealed = serialization.seal(serialization.write_step_list(steps)) if steps else ""
    expires_at = timezone.now() + REPLAY_LIFETIME
    Replay.objects.create(run_id=run_id, sealed_steps=sealed, expires_at=expires_at)


def load_replays(run_ids: Collection[UUID]) -> dict[UUID, list[Step]]:
    """Return the steps of each run that still has a replay."""
    rows = Replay.objects.filter(run__in=run_ids, expires_at__gt=timezone.now())
    return {
        row.run_id: serialization.read_step_list(serialization.unseal(row.sealed_steps) or ())
        for row in rows
    }


def delete_replies(run_ids: Collection[UUID]) -> None:
    """Delete the runs' fingerprints, and mark their twins so that none is taken for them."""
    replies = Reply.objects.filter(run__in=run_ids)
    twins = Reply.objects.filter(fingerprint__in=replies.values("fingerprint"), had_twin=False)
    twins.exclude(run__in=run_ids).update(had_twin=True)
    replies.delete()


def delete_expired_replays() -> bool:
    """Delete a batch of expired replays with their runs' digests. Tell whether there were any."""
    expired = Replay.objects.filter(expires_at__lte=timezone.now())
    if ids := list(expired.values_list("run", flat=True)[:BATCH]):
        with transaction.atomic():
            delete_replies(ids)
            Run.objects.filter(id__in=ids).update(reply_links={})
            # The key itself stays, so that a late repeat calls no tool a second time.
            IdempotencyKey.objects.filter(run__in=ids).update(request_digest="")
            Replay.objects.filter(run__in=ids).delete()
    return bool(ids)
