"""Prompted thinking: the system prompt asks the model to think inside tags before it answers."""

from dataclasses import replace

from sotto_app.core.actions import PREFILL, CallOptions, CallSpec
from sotto_app.core.bare_answers import BareForm, find_bare_form, is_calculation
from sotto_app.core.messages import extract_text, take_leading_instructions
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
        prefill = stop = ""
        is_first = call.purpose == "reply" and not call.is_retry
        can_prefill, prefills = _can_prefill(plan, call), profile.prefills_thinking
        is_undecided = prefills is None and profile.provider == "generic"
        if can_prefill and (prefills or (is_undecided and call.needs_prefill)):
            if is_first:
                prefill, stop = _open_thinking(plan)
            elif _can_continue(plan, call):
                prefill, stop = _open_answer(plan, call)
                call = replace(call, notes="")
        return build_answer_options(
            plan,
            call,
            profile,
            thinks=True,
            instructions=_list_instructions(plan, bool(prefill)),
            prefill=prefill,
            stop=stop,
            detects_prefill=is_first and can_prefill and is_undecided and not prefill,
        )


def _list_instructions(plan: Plan, is_prefilled: bool) -> tuple[str, ...]:
    if plan.wants_json:
        return ()
    tags = plan.prompts.tags_without_tools if is_prefilled else plan.prompts.tags
    return (tags.format(depth=describe_depth(plan)),)


def _can_prefill(plan: Plan, call: CallSpec) -> bool:
    """Tell whether the request lets Sotto begin the reply, for a model that would ignore the tags.

    With tools it does not, since a model may then write its call inside the block.
    """
    if PREFILL in call.dropped:
        return False
    return not (plan.tools or plan.wants_json or plan.messages[-1]["role"] == "assistant")


def _can_continue(plan: Plan, call: CallSpec) -> bool:
    """Tell whether Sotto can open the answer after a prefilled reply that only thought.

    Small models often end their turn there. Asked in a new message, they solve the problem again.
    """
    if not call.notes:
        return False
    step = call.turns[-1].step
    return step.prefilled and step.purpose == "reply" and not _uses_answer_tag(plan)


def _uses_answer_tag(plan: Plan) -> bool:
    """Tell whether the conversation has Sotto's own tag, which its answer may then need."""
    tag = plan.prompts.answer_end.lstrip("</")
    texts = [*map(extract_text, plan.messages), *(skill.text for skill in plan.skills.fired)]
    return any(tag in text for text in texts)


def _open_thinking(plan: Plan) -> tuple[str, str]:
    """Return the prefill and the stop of a reply's first call.

    A small model follows its thinking with a sentence, so Sotto opens a bare answer itself.
    """
    if _find_requested_form(plan) and not _uses_answer_tag(plan):
        return plan.prompts.prefill, plan.prompts.thinking_end
    return plan.prompts.prefill, ""


def _open_answer(plan: Plan, call: CallSpec) -> tuple[str, str]:
    """Return the prefill and the stop of the call that answers after this thinking.

    In an attribute a model writes one value. That would spoil a list, an explanation or code.
    """
    prompts, form = plan.prompts, _find_requested_form(plan)
    # Without the model's own blanks, the server would not find the thinking in its cache.
    blanks = call.turns[-1].step.blanks
    thinking = f"{prompts.prefill}{blanks}{call.notes}\n{prompts.thinking_end}\n"
    if form == "value" or (form == "answer" and is_calculation(call.notes)):
        return thinking + prompts.value_start, prompts.value_end
    return thinking + prompts.answer_start, prompts.answer_end


def _find_requested_form(plan: Plan) -> BareForm | None:
    instructions = map(extract_text, take_leading_instructions(plan.messages))
    return find_bare_form(extract_text(plan.messages[-1]), "\n".join(instructions))
