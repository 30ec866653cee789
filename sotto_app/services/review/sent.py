"""The request that a model call sent upstream.

None is stored. The rules that made it are pure, so they make it again from the plan and the steps
before it. Keys go in headers and URLs, which are no part of it.
"""

from collections.abc import Sequence

from sotto_app.core.actions import Ask, CallModel
from sotto_app.core.decide import decide
from sotto_app.core.outgoing.request import UpstreamRequest, request_for
from sotto_app.core.plan import Plan
from sotto_app.core.steps import Step
from sotto_app.models import Run
from sotto_app.services.runs.storage.plans import load_run


def request_at(run: Run, steps: Sequence[Step], position: int) -> UpstreamRequest | None:
    """None where the step is no call, or a fork copied it from its parent."""
    data = steps[position].data
    if "copied" in data or not run.setup_id:
        return None
    plan = load_run(run).plan
    where = (data.get("upstream"), data.get("model"))
    target = next((each for each in plan.targets if (each.upstream, each.model) == where), None)
    ask = target and _ask_behind(plan, steps, position)
    return request_for(plan, ask, target) if ask and target else None


def _ask_behind(plan: Plan, steps: Sequence[Step], position: int) -> Ask | None:
    """Calls made side by side were decided before any of them ended, so look back for that."""
    wanted = (steps[position].branch, steps[position].data.get("purpose"))
    for length in range(_first_attempt(steps, position), -1, -1):
        if isinstance(action := decide(plan, steps[:length]), CallModel):
            for ask in action.asks:
                if (ask.branch, ask.purpose) == wanted:
                    return ask
        if length and steps[length - 1].branch == wanted[0]:
            break
    return None


def _first_attempt(steps: Sequence[Step], position: int) -> int:
    """A retry repeats the first attempt, whatever that attempt added to the steps."""
    first = position
    for at in range(position - 1, -1, -1):
        step = steps[at]
        if step.branch == steps[position].branch and "purpose" in step.data:
            is_same_call = step.data.get("started") == steps[first].data.get("started")
            if not is_same_call and step.data.get("final") is not False:
                break
            first = at
    return first
