"""The start of a reply, which Sotto writes for a model that would ignore the thinking tags.

A first call begins the thinking, and a second begins the answer after it:

| Request | Thinking | Answer |
|---|---|---|
| For only the answer | Steps | In a tag, or as one value |
| With short skills | Steps or a summary | In a tag, after the skills' rules |
| Other | Steps that calculate | In a tag |
| Other | Other steps | Not prefilled: the model is asked in a new message |
| Other | A summary | Under a heading |

Each choice was tried on a small model. docs/thinking.md has the measurements.
"""

from typing import NamedTuple

from sotto_app.core.messages import extract_text, take_leading_instructions
from sotto_app.core.plan import Plan
from sotto_app.core.questions import asks_for_calculation, find_bare_form, is_calculation

MAX_REPEATED_RULES = 2000  # characters of the skills, in all
DEEP_EFFORTS = ("high", "xhigh", "max")
# A summary is one line. It ends before any closing tag, or the newline would cut an answer short.
SUMMARY_STOPS = ("\n", "</")


class Prefill(NamedTuple):
    text: str = ""
    stops: tuple[str, ...] = ()
    first_words: str = ""  # see `CallOptions.first_words`


class Prefiller:
    """Writes the prefills for one request. An empty one means that the call goes without."""

    def __init__(self, plan: Plan) -> None:
        self._prompts = plan.prompts
        self._effort = plan.thinking.resolved_effort()
        request = extract_text(plan.messages[-1])
        instructions = map(extract_text, take_leading_instructions(plan.messages))
        self._bare_form = find_bare_form(request, "\n".join(instructions))
        self._rules = _join_short_skills(plan)
        self._is_tag_taken = _mentions_answer_tag(plan)
        self._has_steps = bool(
            self._bare_form or self._effort in DEEP_EFFORTS or asks_for_calculation(request)
        )

    def begin_thinking(self) -> Prefill:
        """Begin with steps where they help, and otherwise with a summary of what the user wants.

        Told to write a letter step by step, a small model writes it in its thinking, and then
        answers "I hope that helps".
        """
        prompts = self._prompts
        if not self._has_steps:
            words = prompts.summary_start
            return Prefill(prompts.thinking_start + words, SUMMARY_STOPS, words)
        text = prompts.thinking_start + self._write_steps_start()
        if (self._bare_form or self._rules) and not self._is_tag_taken:
            return Prefill(text, (prompts.thinking_end,))  # Its own answer would lack the form.
        return Prefill(text)

    def begin_answer(self, notes: str) -> Prefill:
        """Begin the answer after these notes, which start with the blanks that the model wrote.

        In a tag a model gets to the point, and in an attribute it writes one value. A tag also
        leads it to make up more tags, so a reply that needs no form gets a heading.
        """
        prompts = self._prompts
        if self._is_tag_taken:
            return Prefill()
        if not (self._has_steps or self._rules):
            return Prefill(prompts.untagged_answer.format(thinking=notes))
        has_calculated = is_calculation(notes)
        if not (self._bare_form or self._rules or has_calculated):
            return Prefill()  # The steps may hold what was asked for, so it has to be said again.
        if self._has_steps:
            notes = self._write_steps_start() + notes
        block = self._write_block(notes)
        if self._bare_form == "value" or (self._bare_form and has_calculated):
            return Prefill(block + prompts.value_start, (prompts.value_end,))
        return Prefill(block + prompts.answer_start, (prompts.answer_end,))

    def begin_rewrite(self) -> Prefill:
        """Begin a revised answer after the skills' rules, as its draft was begun."""
        if not self._rules or self._is_tag_taken:
            return Prefill()
        prompts = self._prompts
        return Prefill(self._write_block("") + prompts.answer_start, (prompts.answer_end,))

    def _write_steps_start(self) -> str:
        prompts = self._prompts
        if self._effort == "medium" or self._effort not in prompts.depths:
            return prompts.steps_start
        return prompts.depth.format(depth=prompts.depths[self._effort]) + prompts.steps_start

    def _write_block(self, thinking: str) -> str:
        """Write a closed block that ends with the rules, which a small model forgets by then."""
        prompts, lines = self._prompts, [thinking]
        if self._rules:
            lines.append(prompts.rules.format(rules=self._rules))
        return prompts.thinking_start + "\n".join([*filter(None, lines), prompts.thinking_end, ""])


def _join_short_skills(plan: Plan) -> str:
    texts, room = [], MAX_REPEATED_RULES
    for skill in plan.skills.fired:
        if 0 < len(skill.text) <= room:
            texts.append(skill.text)
            room -= len(skill.text)
    return "\n".join(texts)


def _mentions_answer_tag(plan: Plan) -> bool:
    """Tell whether the conversation has Sotto's own tag, which its answer may then need."""
    tag = plan.prompts.answer_start.lstrip("<")
    texts = [*map(extract_text, plan.messages), *(skill.text for skill in plan.skills.fired)]
    return any(tag in text for text in texts)
