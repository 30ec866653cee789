"""What a run's holder asks to have stored, and the rows that make that up."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from django.conf import settings
from django.utils import timezone

from sotto_app.core.messages import Json, last_user_text
from sotto_app.core.outcome import Outcome
from sotto_app.core.steps import Step
from sotto_app.core.turns import cost_of, usage_of
from sotto_app.models import Run, RunLabel
from sotto_app.models.fields import storable
from sotto_app.runtime import codec
from sotto_app.services.runs.planned import PlannedRun
from sotto_app.services.runs.storage import plans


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

    @property
    def ends_run(self) -> bool:
        return self.status not in Run.UNFINISHED

    @property
    def may_resume(self) -> bool:
        """Whether a worker may have to read the run back."""
        return self.background or any(tool.needs_approval for tool in self.run.plan.server_tools)


def lease_expiry() -> datetime:
    return timezone.now() + timedelta(seconds=settings.SOTTO_LEASE_SECONDS)


def advances(steps: Sequence[Step]) -> bool:
    """Whether a run has got anywhere with these steps."""
    return any(step.type in ("model_call", "tool_result") for step in steps)


def run_row(run: PlannedRun) -> Json:
    asked = last_user_text(run.plan.messages)
    return {
        "id": run.id,
        "created_at": run.created_at,
        "origin": run.origin,
        "key_id": run.key_id,
        "end_user": run.end_user,
        "metadata": _json(run.metadata),
        "conversation": run.conversation,
        "model": storable(run.plan.model),
        "strategy": run.plan.strategy,
        "summary": storable(" ".join(asked[:400].split())[:200]),
        "plan": _json(plans.own_part(run.plan)),
        "details": _json(run.details),
        "loopback_only": run.loopback_only,
        "keeps_text": run.keeps_text,
    }


def label_rows(run: PlannedRun) -> list[Json]:
    return [
        {"run_id": run.id, "digest": RunLabel.digest_of(*pair)} for pair in run.metadata.items()
    ]


def state_columns(change: Change, now: datetime) -> Json:
    usage = usage_of(change.steps)
    state = {
        "status": str(change.status),
        "background": change.background,
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.completion,
        "reasoning_tokens": usage.reasoning,
        "cached_tokens": usage.cached,
        "cost": cost_of(change.steps),
        "lease_expires_at": None,
    }
    if change.status == Run.Status.RUNNING:
        state["lease_expires_at"] = lease_expiry()
    if change.background and advances(change.steps[change.saved :]):
        state["crashes"] = 0
    if change.ends_run:
        state["duration_ms"] = round((now - change.run.created_at).total_seconds() * 1000)
    if change.outcome and change.outcome.problem:
        state["error"] = storable(change.outcome.problem.message[:500])
    return state


def step_rows(change: Change) -> Iterator[Json]:
    for position, step in enumerate(change.steps[change.saved :], change.saved):
        yield step_row(change.run.id, position, step)


def step_row(run_id: object, position: int, step: Step) -> Json:
    return {
        "run_id": run_id,
        "position": position,
        "branch": step.branch,
        "type": step.type,
        "name": step.name and storable(step.name[:200]),
        "body": _json(plans.step_body(step)),
    }


def reply_rows(change: Change) -> Iterator[Json]:
    if change.outcome is None:
        return
    plan = change.run.plan
    used_tools = any(step.type == "tool_call" for step in change.steps)
    replays = any(target.profile.replay_every_turn for target in plan.targets)
    for choice in change.outcome.choices:
        yield {
            "run_id": change.run.id,
            "branch": choice.branch,
            "fingerprint": change.run.fingerprint.after(choice.as_message()),
            "restorable": used_tools or (replays and bool(choice.thinking)),
        }


def _json(value: object) -> str:
    return codec.dumps(value).decode()
