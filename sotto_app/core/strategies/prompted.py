"""Prompted thinking: the model thinks inside tags before it answers.

The system prompt asks for the tags. Small models ignore that, so where the server takes a prefill
Sotto begins the thinking itself, and then the answer. docs/thinking.md has the measurements.
"""

from dataclasses import replace
from typing import NamedTuple

from sotto_app.core.actions import PREFILL, CallOptions, CallSpec
from sotto_app.core.messages import extract_text, take_leading_instructions
from sotto_app.core.plan import Plan, Profile
from sotto_app.core.questions import BareForm, asks_for_calculation, find_bare_form, is_calculation
from sotto_app.core.strategies.base import Strategy, build_answer_options, describe_depth

# A cap this small is a demand for an exact count, which only the upstream's tokenizer can meet.
EXACT_CAP_TOKENS = 32
MAX_REPEATED_RULES = 2000  # characters of the skills, in all
DEEP_EFFORTS = ("high", "xhigh", "max")


class Prefill(NamedTuple):
    text: str = ""
    stops: tuple[str, ...] = ()
    first_words: str = ""


class Prompted(Strategy):
    mode = "prompted"
    label = "Asked for in the prompt, inside tags"

    def can_serve(self, plan: Plan, profile: Profile) -> bool:
        has_exact_cap = 0 < (plan.parameters.get("max_tokens") or 0) <= EXACT_CAP_TOKENS
        return not (plan.needs_json(profile) or has_exact_cap or plan.thinking.budget_tokens)

    def call_options(self, plan: Plan, call: CallSpec, profile: Profile) -> CallOptions:
        prefill = Prefill()
        is_first = call.purpose == "reply" and not call.is_retry
        can_prefill, prefills = _can_prefill(plan, call), profile.prefills_thinking
        is_undecided = prefills is None and profile.provider == "generic"
        if can_prefill and (prefills or (is_undecided and call.needs_prefill)):
            if is_first:
                prefill = _open_thinking(plan)
            elif _can_continue(plan, call):
                prefill, call = _open_answer(plan, call), replace(call, notes="")
            elif call.purpose == "revise":
                prefill = _open_rewrite(plan)
        return build_answer_options(
            plan,
            call,
            profile,
            thinks=True,
            instructions=_list_instructions(plan, call, prefill),
            prefill=prefill.text,
            stops=prefill.stops,
            first_words=prefill.first_words,
            detects_prefill=is_first and can_prefill and is_undecided and not prefill.text,
        )


def _list_instructions(plan: Plan, call: CallSpec, prefill: Prefill) -> tuple[str, ...]:
    """Ask for the tags, unless Sotto writes them. A small model takes them for the subject."""
    if plan.wants_json or prefill.text or any(turn.step.prefilled for turn in call.turns):
        return ()
    return (plan.prompts.tags.format(depth=describe_depth(plan)),)


def _can_prefill(plan: Plan, call: CallSpec) -> bool:
    """Tell whether the request lets Sotto begin the reply, for a model that would ignore the tags.

    With tools it does not, since a model may then write its call inside the block.
    """
    if PREFILL in call.dropped:
        return False
    return not (plan.tools or plan.wants_json or plan.messages[-1]["role"] == "assistant")


def _open_thinking(plan: Plan) -> Prefill:
    """Begin a reply's first call: step by step, or else with a paragraph on what the user wants.

    Told to write a letter step by step, a small model writes it in its thinking, and then answers
    "I hope that helps".
    """
    prompts = plan.prompts
    start = prompts.thinking_start + _write_lead_in(plan)
    if not _needs_steps(plan):
        words = prompts.summary_start
        return Prefill(start + words, ("\n", prompts.thinking_end), words)
    if _needs_answer_tag(plan):
        return Prefill(start, (prompts.thinking_end,))
    return Prefill(start)


def _write_lead_in(plan: Plan) -> str:
    """Write the lines that stand between the opening tag and the thinking that is kept."""
    if not _needs_steps(plan):
        return ""
    if plan.thinking.resolved_effort() == "medium":
        return plan.prompts.steps_start
    return plan.prompts.depth.format(depth=describe_depth(plan)) + plan.prompts.steps_start


def _needs_steps(plan: Plan) -> bool:
    if plan.thinking.resolved_effort() in DEEP_EFFORTS or _find_requested_form(plan):
        return True
    return asks_for_calculation(extract_text(plan.messages[-1]))


def _can_continue(plan: Plan, call: CallSpec) -> bool:
    """Tell whether Sotto can open the answer after a prefilled reply that only thought.

    Otherwise it asks in a new message, where a small model solves the problem again. That suits
    steps that are no calculation, since they may hold what the user asked for.
    """
    if not call.notes or _uses_answer_tag(plan):
        return False
    step = call.turns[-1].step
    if not step.prefilled or step.purpose != "reply":
        return False
    return not _needs_steps(plan) or _needs_answer_tag(plan) or is_calculation(call.notes)


def _open_answer(plan: Plan, call: CallSpec) -> Prefill:
    """Begin the call that answers after this thinking.

    In an answer tag a model gets to the point, and in an attribute it writes one value. Other
    replies go without tags, which would lead it to make up more of them.
    """
    prompts, form, rules = plan.prompts, _find_requested_form(plan), _join_rules(plan)
    # Without the model's own blanks, the server would not find the thinking in its cache.
    thinking = _write_lead_in(plan) + call.turns[-1].step.blanks + call.notes
    if rules:
        thinking += "\n" + prompts.rules.format(rules=rules)
    elif not _needs_steps(plan):
        return Prefill(prompts.untagged_answer.format(thinking=thinking))
    block = _write_block(plan, thinking)
    if form == "value" or (form == "answer" and is_calculation(call.notes)):
        return Prefill(block + prompts.value_start, (prompts.value_end,))
    return Prefill(block + prompts.answer_start, (prompts.answer_end,))


def _open_rewrite(plan: Plan) -> Prefill:
    """Begin a revised answer after the skills' rules, as the draft was begun."""
    prompts, rules = plan.prompts, _join_rules(plan)
    if not rules or _uses_answer_tag(plan):
        return Prefill()
    block = _write_block(plan, prompts.rules.format(rules=rules))
    return Prefill(block + prompts.answer_start, (prompts.answer_end,))


def _write_block(plan: Plan, thinking: str) -> str:
    return f"{plan.prompts.thinking_start}{thinking}\n{plan.prompts.thinking_end}\n"


def _needs_answer_tag(plan: Plan) -> bool:
    """Tell whether the answer must have a form that a small model forgets as it thinks."""
    return bool(_find_requested_form(plan) or _join_rules(plan)) and not _uses_answer_tag(plan)


def _join_rules(plan: Plan) -> str:
    """Return the text of the fired skills that are short enough to repeat."""
    texts, room = [], MAX_REPEATED_RULES
    for skill in plan.skills.fired:
        if 0 < len(skill.text) <= room:
            texts.append(skill.text)
            room -= len(skill.text)
    return "\n".join(texts)


def _uses_answer_tag(plan: Plan) -> bool:
    """Tell whether the conversation has Sotto's own tag, which its answer may then need."""
    tag = plan.prompts.answer_start.lstrip("<")
    texts = [*map(extract_text, plan.messages), *(skill.text for skill in plan.skills.fired)]
    return any(tag in text for text in texts)


def _find_requested_form(plan: Plan) -> BareForm | None:
    instructions = map(extract_text, take_leading_instructions(plan.messages))
    return find_bare_form(extract_text(plan.messages[-1]), "\n".join(instructions))
