"""Prompted thinking: the system prompt asks the model to think inside tags before it answers."""

from dataclasses import replace

from sotto_app.core.actions import PREFILL, CallOptions, CallSpec
from sotto_app.core.messages import extract_text
from sotto_app.core.plan import Plan, Profile
from sotto_app.core.strategies.base import Strategy, build_answer_options, describe_depth

# A cap this small is a demand for an exact count, which only the upstream's tokenizer can meet.
EXACT_CAP_TOKENS = 32


class Prompted(Strategy):
    mode = "prompted"
    label = "Asked for in the prompt, inside tags"

    def can_serve(self, plan: Plan, profile: Profile) -> bool:
        has_exact_cap = 0 < (plan.parameters.get("max_tokens") or 0) <= EXACT_CAP_TOKENS
        return not (plan.needs_json(profile) or has_exact_cap or plan.thinking.budget_tokens)

    def call_options(self, plan: Plan, call: CallSpec, profile: Profile) -> CallOptions:
        instructions: tuple[str, ...] = ()
        if not plan.wants_json:
            instructions = (plan.prompts.tags.format(depth=describe_depth(plan)),)
        prefill = stop = ""
        if _can_prefill(plan, call, profile):
            if call.purpose == "reply" and not call.is_retry:
                prefill = plan.prompts.prefill
            elif _can_continue(plan, call):
                prefill = f"{plan.prompts.prefill}{call.notes}{plan.prompts.prefill_end}"
                call, stop = replace(call, notes=""), plan.prompts.answer_end
        return build_answer_options(
            plan, call, profile, thinks=True, instructions=instructions, prefill=prefill, stop=stop
        )


def _can_prefill(plan: Plan, call: CallSpec, profile: Profile) -> bool:
    """Tell whether Sotto can begin the reply itself, for a model that would ignore the tags.

    With tools it does not, since a model may then write its call inside the block.
    """
    if not profile.prefills_thinking or PREFILL in call.dropped:
        return False
    return not (plan.tools or plan.wants_json or plan.messages[-1]["role"] == "assistant")


def _can_continue(plan: Plan, call: CallSpec) -> bool:
    """Tell whether Sotto can open the answer after a prefilled reply that only thought.

    Small models often end their turn there. Asked in a new message, they solve the problem again.
    """
    if not call.notes:
        return False
    step = call.turns[-1].step
    if not step.prefilled or step.purpose != "reply":
        return False
    # A conversation that uses the same tag may need it in the answer.
    tag = plan.prompts.answer_end.lstrip("</")
    texts = [*map(extract_text, plan.messages), *(skill.text for skill in plan.skills.fired)]
    return not any(tag in text for text in texts)
