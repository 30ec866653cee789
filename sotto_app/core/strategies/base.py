"""What a strategy is, and the rules that most strategies share.

Three caps bind a call. `max_tokens` caps the answer alone, `max_completion_tokens` thinking and
answer together, and `budget_tokens` the thinking alone. The last two count over a whole branch.
"""

import json
from collections.abc import Sequence
from typing import Any, Protocol

from sotto_app.core.actions import (
    HEADROOM,
    CallModel,
    CallOptions,
    CallSpec,
    Caps,
    Reply,
    StrategyAction,
)
from sotto_app.core.messages import Json, list_hosted_calls, merge_objects
from sotto_app.core.plan import Plan, Profile
from sotto_app.core.steps import ErrorStep, NoticeStep
from sotto_app.core.turns import Branch, Turn, join_thinking

MAX_ANSWER_TRIES = 2

# How many tokens are set aside for thinking when the request gives no budget.
ALLOWANCE = {"minimal": 256, "low": 512, "medium": 2048, "high": 4096, "xhigh": 8192, "max": 16384}
NATIVE_ALLOWANCE_FACTOR = 4  # Models trained to reason write far more than prompted ones.


class Strategy(Protocol):
    """Chooses a run's model calls and their options. It is pure, and keeps no state.

    A subclass needs only `mode`, `label` and `call_options`. It then makes one call for each
    choice, and a second if the first brings only thinking.
    """

    mode: str  # the value of `thinking.mode` that asks for it
    label: str  # how the admin describes it
    is_single_call: bool = True  # a fallback model may then use another such strategy
    is_for_models: bool = True  # a profile or a model in the admin may name it

    def call_options(self, plan: Plan, call: CallSpec, profile: Profile) -> CallOptions:
        """Return the prompts, reasoning switches and token caps for one call to one model."""

    def next_action(self, plan: Plan, branches: Sequence[Branch]) -> StrategyAction:
        """Return the calls that the branches need next, or their replies if they need none."""
        calls = tuple(
            self._build_next_call(plan, branch, number)
            for number, branch in enumerate(branches)
            if _needs_call(plan, branch)
        )
        if calls:
            return CallModel(calls)
        return Reply(dict(enumerate(branches)))

    def choose_purpose(self, plan: Plan, branch: Branch) -> str:
        """Return the purpose of the branch's next call."""
        return "answer" if join_thinking(branch.since_tools) else "reply"

    def can_serve(self, plan: Plan, profile: Profile) -> bool:
        """Tell whether it can keep the request's promises with this model."""
        return True

    def warn(self, plan: Plan) -> NoticeStep | None:
        """Return a notice to put at the start of the run's trace."""
        return None

    def count_branches(self, plan: Plan) -> int:
        return plan.choices

    def can_do_without(self, error: ErrorStep) -> bool:
        """Tell whether the run goes on although this call has failed for good."""
        return False

    def _build_next_call(self, plan: Plan, branch: Branch, number: int) -> CallSpec:
        tries, wrapping_up = _list_tries(branch), plan.is_out_of_rounds(branch)
        must_answer = wrapping_up or any(turn.step.unwanted_call for turn in tries)
        purpose = self.choose_purpose(plan, branch)
        return build_call(
            branch,
            purpose,
            branch=number,
            notes=join_thinking(branch.since_tools),
            may_call_tools=purpose != "think" and not must_answer,
            wrapping_up=wrapping_up,
            is_retry=bool(tries),
        )


class Wrapper(Strategy):
    """A strategy that works on top of another. A subclass overrides what it changes."""

    def __init__(self, inner: Strategy) -> None:
        self.inner, self.mode, self.label = inner, inner.mode, inner.label

    def warn(self, plan: Plan) -> NoticeStep | None:
        return self.inner.warn(plan)

    def count_branches(self, plan: Plan) -> int:
        return self.inner.count_branches(plan)


def build_call(history: Branch, purpose: str, **details: Any) -> CallSpec:
    """Return a call that continues a branch, with what earlier refusals have taught it."""
    return CallSpec(
        purpose,
        turns=history.turns,
        dropped=frozenset(notice.addition for notice in history.find_notices("dropped")),
        shortened_before=history.shortened_before,
        stale_turns=max((notice.turns for notice in history.find_notices("shortened")), default=0),
        **details,
    )


def _needs_call(plan: Plan, branch: Branch) -> bool:
    tries = _list_tries(branch)
    if plan.ends_in_client_call(branch):
        return False
    if tries and _is_reply(tries[-1], plan.is_out_of_rounds(branch)):
        return False
    # A prefilled answer only finishes the try before it.
    count = sum(not (turn.step.prefilled and turn.step.purpose == "answer") for turn in tries)
    return count < MAX_ANSWER_TRIES and not is_cap_spent(plan, branch)


def _list_tries(branch: Branch) -> list[Turn]:
    """Return the finished calls since the last tool round that were meant to answer."""
    return [t for t in branch.since_tools if t.complete and t.step.purpose in ("reply", "answer")]


def _is_reply(turn: Turn, wrapping_up: bool) -> bool:
    """Tell whether a turn replied. Thinking alone does not, nor silence when told to wrap up."""
    step = turn.step
    if turn.text or step.message or step.finish == "content_filter":
        return True
    if step.unwanted_call or (step.prefilled and not step.stopped):
        return False
    if any(item["type"] == "image_generation_call" for item in list_hosted_calls(step.opaque)):
        return True
    return step.stopped or not (turn.thinking or step.usage.reasoning or wrapping_up)


def is_cap_spent(plan: Plan, branch: Branch) -> bool:
    cap = plan.parameters.get("max_completion_tokens")
    if not cap or not branch.turns:
        return False
    last = branch.turns[-1]
    cut_by_cap = last.step.purpose != "think" and last.step.finish == "length" and last.complete
    return cut_by_cap or sum(turn.step.usage.completion for turn in branch.turns) >= cap


# Parts for `call_options`


def build_answer_options(
    plan: Plan, call: CallSpec, profile: Profile, thinks: bool = False, **others: Any
) -> CallOptions:
    """Return the options of a call that answers, with the model's own reasoning switched off."""
    thinks = thinks or profile.always_reasons
    return CallOptions(
        compute_answer_caps(plan, call, profile, thinks),
        closing=write_closing(plan, call, profile),
        switches=profile.off if profile.has_native_reasoning else {},
        thinks=thinks,
        **others,
    )


def compute_answer_caps(plan: Plan, call: CallSpec, profile: Profile, thinks: bool) -> Caps:
    total, budget = count_tokens_left(plan, call)
    answer = plan.parameters.get("max_tokens")
    if answer and HEADROOM not in call.dropped and (thinks or call.is_retry):
        room = budget or compute_allowance(plan, profile)
        return Caps(take_lowest(answer + room, total), answer, budget, has_headroom=True)
    return Caps(take_lowest(answer, total), budget=budget)


def count_tokens_left(plan: Plan, call: CallSpec) -> tuple[int | None, int | None]:
    """Return what the branch has left of `max_completion_tokens` and of `budget_tokens`."""
    total, budget = plan.parameters.get("max_completion_tokens"), plan.thinking.budget_tokens
    if total:
        total = max(1, total - sum(turn.step.usage.completion for turn in call.turns))
    if budget:
        budget = max(1, budget - sum(turn.step.usage.reasoning for turn in call.turns))
    return total or None, budget or None


def compute_allowance(plan: Plan, profile: Profile) -> int:
    allowance = ALLOWANCE.get(plan.thinking.resolved_effort(), ALLOWANCE["medium"])
    return allowance * NATIVE_ALLOWANCE_FACTOR if profile.has_native_reasoning else allowance


def take_lowest(*caps: int | None) -> int | None:
    return min((cap for cap in caps if cap is not None), default=None)


def build_reasoning_switches(plan: Plan, profile: Profile, caps: Caps) -> Json:
    """Return the fields that turn the model's own reasoning on, and say how much of it to do."""
    effort = plan.thinking.resolved_effort()
    path, amount = profile.effort_field, profile.efforts.get(effort, effort)
    if caps.budget and profile.budget_field:
        path, amount = profile.budget_field, max(caps.budget, profile.min_budget)
    if type(amount) is int and caps.sent and amount >= caps.sent:
        amount = max(caps.sent // 2, profile.min_budget)  # or it leaves no room for the answer
    if not path:
        return profile.on
    for name in reversed(path.split(".")):
        amount = {name: amount}
    return merge_objects(profile.on, amount)


def describe_depth(plan: Plan) -> str:
    depths = plan.prompts.depths
    return depths.get(plan.thinking.resolved_effort(), depths["medium"])


def write_closing(plan: Plan, call: CallSpec, profile: Profile) -> str:
    """Write the instruction that ends a call for an answer. Most such calls need none."""
    prompts, parts = plan.prompts, []
    if call.notes:
        parts.append(prompts.answer.format(notes=call.notes))
    if call.wrapping_up:
        parts.append(prompts.wrap_up)
    if plan.wants_json:
        schema = (plan.parameters["response_format"].get("json_schema") or {}).get("schema")
        is_refused = "response_format" in profile.refused
        if schema and is_refused:
            parts.append(prompts.json_schema.format(schema=json.dumps(schema)))
        elif call.notes or is_refused:
            parts.append(prompts.json)
    return "\n\n".join(parts)
