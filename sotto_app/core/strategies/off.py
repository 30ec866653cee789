"""No thinking: the model's own reasoning is switched off, and its text is passed on untouched.

A model may think in tags all the same. Those are still split off for a key that hides reasoning.
"""

from sotto_app.core.actions import CallOptions, CallSpec
from sotto_app.core.plan import Plan, Profile
from sotto_app.core.strategies.base import Strategy, compute_answer_caps, write_closing


class Off(Strategy):
    mode = "off"
    label = "Off"
    is_for_models = False

    def call_options(self, plan: Plan, call: CallSpec, profile: Profile) -> CallOptions:
        return CallOptions(
            compute_answer_caps(plan, call, profile, thinks=False),
            closing=write_closing(plan, call, profile),
            switches=profile.off,
            splits_tags=plan.hides_reasoning,
            replay_place="none",
        )
