"""How many tokens one call may use.

`max_tokens` caps the answer alone, `max_completion_tokens` thinking and answer together, and
`budget_tokens` the thinking alone. The last two count over all the calls of a branch.
"""

from dataclasses import dataclass

from sotto_app.core.actions import Ask
from sotto_app.core.outgoing.refusals import HEADROOM
from sotto_app.core.plan import Plan
from sotto_app.core.profiles import Profile
from sotto_app.core.thinking import ALLOWANCE, NATIVE, NATIVE_ALLOWANCE_FACTOR


@dataclass(frozen=True, slots=True)
class Caps:
    sent: int | None  # the limit that the upstream is given
    answer: int | None = None  # the answer's limit, where Sotto has to hold it itself
    budget: int | None = None  # what is left of the thinking budget
    has_headroom: bool = False


def caps_for(plan: Plan, ask: Ask, profile: Profile, thinks: bool) -> Caps:
    total = _left(plan.parameters.get("max_completion_tokens"), ask, "completion")
    budget = _left(plan.thinking.budget_tokens, ask, "reasoning")
    roomy = HEADROOM not in ask.dropped
    if ask.purpose == "choose":
        return Caps(None if thinks else ALLOWANCE["minimal"])
    if ask.purpose == "think":
        room = _allowance(plan, profile) if roomy else ALLOWANCE["low"]
        # Half of a joint cap is kept for the answer.
        sent = _least(budget if budget and roomy else _least(budget, room), total and total // 2)
        return Caps(sent or 1, budget=budget, has_headroom=roomy)
    answer = plan.parameters.get("max_tokens")
    if answer and roomy and (thinks or ask.again):
        room = budget or _allowance(plan, profile)
        return Caps(_least(answer + room, total), answer, budget, has_headroom=True)
    return Caps(_least(answer, total), budget=budget)


def _left(cap: int | None, ask: Ask, kind: str) -> int | None:
    if not cap:
        return None
    return max(1, cap - sum(int(getattr(turn.usage, kind)) for turn in ask.turns))


def _allowance(plan: Plan, profile: Profile) -> int:
    allowance = ALLOWANCE.get(plan.thinking.resolved_effort(), ALLOWANCE["medium"])
    return allowance * NATIVE_ALLOWANCE_FACTOR if profile.strategy in NATIVE else allowance


def _least(*caps: int | None) -> int | None:
    return min((cap for cap in caps if cap is not None), default=None)
