"""Prompted thinking: the model thinks inside tags before it answers.

The system prompt asks for the tags. Small models ignore that, so where the server takes a prefill,
Sotto writes the tags itself.
"""

from dataclasses import replace

from sotto_app.core.actions import PREFILL, CallOptions, CallSpec
from sotto_app.core.plan import Plan, Profile
from sotto_app.core.prefills import Prefill, Prefiller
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
        prefill, detects_prefill = Prefill(), False
        is_undecided = profile.prefills_thinking is None and profile.provider == "generic"
        if _is_prefill_allowed(plan, call):
            if profile.prefills_thinking or (is_undecided and call.needs_prefill):
                prefill = _choose_prefill(plan, call)
            else:
                detects_prefill = is_undecided and _is_first(call)
        if prefill.text:
            call = replace(call, notes="")  # They are in the prefill, and so not in the closing.
        return build_answer_options(
            plan,
            call,
            profile,
            thinks=True,
            instructions=_list_instructions(plan, call, prefill),
            prefill=prefill.text,
            stops=prefill.stops,
            first_words=prefill.first_words,
            detects_prefill=detects_prefill,
        )


def _list_instructions(plan: Plan, call: CallSpec, prefill: Prefill) -> tuple[str, ...]:
    """Ask for the tags, unless Sotto writes them in this call or did so in an earlier one.

    A small model that reads about tags and steps writes about them, whatever the user asked.
    """
    if plan.wants_json or prefill.text or any(turn.step.prefilled for turn in call.turns):
        return ()
    return (plan.prompts.tags.format(depth=describe_depth(plan)),)


def _is_prefill_allowed(plan: Plan, call: CallSpec) -> bool:
    """Tell whether the request lets Sotto begin the reply.

    With tools it does not, since a model may then write its call inside the block.
    """
    if PREFILL in call.dropped:
        return False
    return not (plan.tools or plan.wants_json or plan.messages[-1]["role"] == "assistant")


def _is_first(call: CallSpec) -> bool:
    return call.purpose == "reply" and not call.is_retry


def _choose_prefill(plan: Plan, call: CallSpec) -> Prefill:
    if _is_first(call):
        return Prefiller(plan).begin_thinking()
    if call.purpose == "revise":
        return Prefiller(plan).begin_rewrite()
    if call.notes:
        last = call.turns[-1].step
        if last.prefilled and last.purpose == "reply":
            # Without the model's own blanks, the server would not find the thinking in its cache.
            return Prefiller(plan).begin_answer(last.blanks + call.notes)
    return Prefill()
