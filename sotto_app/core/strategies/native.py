"""Native thinking: the model's own reasoning is switched on. Some providers show it, some not."""

from sotto_app.core.actions import CallOptions, CallSpec
from sotto_app.core.plan import Plan, Profile
from sotto_app.core.steps import NoticeStep
from sotto_app.core.strategies.base import (
    Strategy,
    build_answer_options,
    build_reasoning_switches,
    compute_answer_caps,
    write_closing,
)

BUDGET_NOT_HELD = (
    "The provider hides this model's reasoning and cannot stop it at budget_tokens, so the cap "
    "is not held. The budget only picked the effort."
)


class Native(Strategy):
    mode = "native"

    def can_serve(self, plan: Plan, profile: Profile) -> bool:
        is_forced = plan.parameters.get("tool_choice", "auto") not in ("auto", "none")
        return profile.thinks_with_forced_call or not (plan.tools and is_forced)

    def call_options(self, plan: Plan, call: CallSpec, profile: Profile) -> CallOptions:
        if call.purpose != "reply" or call.is_retry:
            return build_answer_options(plan, call, profile, replay_place="reasoning_content")
        caps = compute_answer_caps(plan, call, profile, thinks=True)
        return CallOptions(
            caps,
            closing=write_closing(plan, call, profile),
            switches=build_reasoning_switches(plan, profile, caps),
            reasons_natively=True,
            thinks=True,
            replay_place="reasoning_content",
        )


class VisibleNative(Native):
    label = "The model's own reasoning"

    def can_serve(self, plan: Plan, profile: Profile) -> bool:
        loses_thinking = plan.needs_json(profile) and not profile.thinks_with_json
        if loses_thinking and plan.thinking.mode == "auto":
            return False
        holds_budget = profile.can_hold_budget(plan.thinking.budget_tokens)
        return holds_budget and super().can_serve(plan, profile)


class HiddenNative(Native):
    label = "The model's own reasoning, hidden"

    def warn(self, plan: Plan) -> NoticeStep | None:
        if plan.targets[0].profile.can_hold_budget(plan.thinking.budget_tokens):
            return None
        return NoticeStep(kind="budget", text=BUDGET_NOT_HELD)
