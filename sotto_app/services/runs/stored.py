"""A stored run as its client is told of it, for the key that started it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from uuid import UUID

from sotto_app.core.actions import Finish
from sotto_app.core.decide import decide
from sotto_app.core.errors import Problem
from sotto_app.core.outcome import Outcome, failed
from sotto_app.core.plan import Plan
from sotto_app.core.steps import Step, problem_of
from sotto_app.core.turns import usage_of
from sotto_app.models import Run
from sotto_app.services.gateway.keys import Caller
from sotto_app.services.runs.storage import plans, replays


@dataclass(frozen=True, slots=True)
class StoredRun:
    run: Run
    plan: Plan  # without its history
    steps: Sequence[Step]

    @property
    def has_ended(self) -> bool:
        return self.run.status not in Run.UNFINISHED

    def outcome(self) -> Outcome | None:
        """How it ended or paused. None while it is queued or running."""
        status, steps = self.run.status, self.steps
        if status == Run.Status.CANCELLED:
            return Outcome("cancelled", usage=usage_of(steps))
        if status == Run.Status.FAILED:
            last = next((step for step in reversed(steps) if step.type == "error"), None)
            return failed(steps, problem_of(last) if last else Problem(self.run.error, 500))
        if status in (Run.Status.QUEUED, Run.Status.RUNNING):
            return None
        action = decide(self.plan, steps)
        return action.outcome if isinstance(action, Finish) else None


def own_runs(ids: Collection[UUID], caller: Caller) -> dict[UUID, StoredRun]:
    runs = Run.objects.filter(key=caller.key_id).select_related("setup").prefetch_related("steps")
    found = runs.in_bulk(ids)
    replayed = replays.steps_of([id for id, run in found.items() if not run.keeps_text])
    return {
        id: StoredRun(run, plans.bare_plan(run), replayed.get(id) or plans.steps_of(run))
        for id, run in found.items()
        if run.keeps_text or run.status in Run.UNFINISHED or replayed.get(id)
    }
