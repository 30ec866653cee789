"""No change: a client that speaks the model's own API steers its thinking, and reads its reply."""

from collections.abc import Sequence

from sotto_app.core.actions import CallOptions, CallSpec, Caps, Reply, StrategyAction
from sotto_app.core.plan import Plan, Profile, ThinkingConfig
from sotto_app.core.strategies.base import Strategy
from sotto_app.core.turns import Branch


class AsSent(Strategy):
    mode = "auto"
    label = "As the client asked, in the model's own API"
    is_for_models = False

    def can_serve(self, plan: Plan, profile: Profile) -> bool:
        """Tell whether both sides speak one API, and the request has none of Sotto's settings."""
        if plan.native is None or plan.native.dialect != profile.api or profile.tools != "native":
            return False
        thinking = plan.native.body.get("thinking") or {}
        own_fields = thinking.keys() & (vars(ThinkingConfig()).keys() - {"budget_tokens"})
        if own_fields or (thinking and "type" not in thinking):
            return False
        is_plain = plan.thinking.mode == "auto" and not plan.thinking.has_drafts
        return profile.has_native_reasoning and is_plain

    def next_action(self, plan: Plan, branches: Sequence[Branch]) -> StrategyAction:
        """Ask only once: such a client knows what to do with a reply that has no answer."""
        if all(any(turn.complete for turn in branch.since_tools) for branch in branches):
            return Reply(dict(enumerate(branches)))
        return super().next_action(plan, branches)

    def call_options(self, plan: Plan, call: CallSpec, profile: Profile) -> CallOptions:
        return CallOptions(
            Caps(),
            closing=plan.prompts.wrap_up if call.wrapping_up else "",
            splits_tags=plan.hides_reasoning,
            is_as_sent=True,
        )
