"""Staged thinking: one call only thinks, and a second answers from its notes."""

from sotto_app.core.actions import HEADROOM, CallOptions, CallSpec, Caps
from sotto_app.core.plan import Plan, Profile
from sotto_app.core.strategies.base import (
    ALLOWANCE,
    Strategy,
    build_answer_options,
    build_reasoning_switches,
    compute_allowance,
    count_tokens_left,
    describe_depth,
    take_lowest,
)
from sotto_app.core.turns import Branch


class Staged(Strategy):
    mode = "staged"
    label = "One call to think and one to answer"
    is_single_call = False

    def choose_purpose(self, plan: Plan, branch: Branch) -> str:
        has_thought = any(turn.thinking or turn.complete for turn in branch.since_tools)
        return "answer" if has_thought or _is_budget_spent(plan, branch) else "think"

    def call_options(self, plan: Plan, call: CallSpec, profile: Profile) -> CallOptions:
        if call.purpose != "think":
            return build_answer_options(plan, call, profile)
        natively = profile.strategy == "visible_native" or plan.thinking.mode == "native"
        switches = profile.off if profile.has_native_reasoning else {}
        if natively:  # The cap on the whole call holds the budget.
            switches = build_reasoning_switches(plan, profile, Caps())
        return CallOptions(
            _compute_thinking_caps(plan, call, profile),
            writes="thinking",
            closing=plan.prompts.think.format(depth=describe_depth(plan)),
            switches=switches,
            reasons_natively=natively,
            thinks=True,
        )


def _is_budget_spent(plan: Plan, branch: Branch) -> bool:
    budget = plan.thinking.budget_tokens
    if plan.parameters.get("max_completion_tokens") == 1:
        return True
    return budget is not None and sum(t.step.usage.reasoning for t in branch.turns) >= budget


def _compute_thinking_caps(plan: Plan, call: CallSpec, profile: Profile) -> Caps:
    total, budget = count_tokens_left(plan, call)
    has_headroom = HEADROOM not in call.dropped
    if has_headroom:
        cap: int | None = budget or compute_allowance(plan, profile)
    else:
        cap = take_lowest(budget, ALLOWANCE["low"])
    if total:
        cap = take_lowest(cap, total // 2)  # The other half is kept for the answer.
    return Caps(cap or 1, budget=budget, has_headroom=has_headroom)
