"""What the model is asked, and how a program checks its reply."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sotto_app.core.answers import extract_final_answer, extract_final_number

MAX_EXTRA_WORDS = 2  # "18 square feet" is only the answer, and "The answer is 18" is not.


@dataclass(frozen=True)
class Case:
    text: str
    check: Callable[[str], bool]
    answer: str = ""
    skill: str = ""

    def is_only_answer(self, reply: str) -> bool:
        return 0 < len(reply.split()) <= len(self.answer.split()) + MAX_EXTRA_WORDS


def read_questions(file: Path) -> list[Case]:
    """Read JSON lines with `question` and `answer`. As in GSM8K, "####" may precede the answer."""
    cases = []
    for line in file.read_text(encoding="utf-8-sig").splitlines():
        if line.strip():
            row = json.loads(line)
            answer = str(row["answer"]).rpartition("####")[2].strip()
            cases.append(Case(row["question"], partial(_gives_answer, answer), answer))
    return cases


def _gives_answer(answer: str, reply: str) -> bool:
    if re.fullmatch(r"-?[\d,.]*\d", answer):
        return extract_final_number(reply) == extract_final_number(answer)
    return extract_final_answer(reply) == extract_final_answer(answer)


@dataclass(frozen=True)
class RuleSkill:
    """A skill whose rules a program can check, and requests for it."""

    rules: dict[str, str]  # each rule, and a pattern that a reply which follows it starts with
    requests: tuple[str, ...]

    @property
    def body(self) -> str:
        return "\n".join(f"- {rule}" for rule in self.rules)

    def is_followed(self, reply: str) -> bool:
        return all(re.match(pattern, reply.strip(), re.DOTALL) for pattern in self.rules.values())


RULE_SKILLS = {
    "shop-reply": RuleSkill(
        {
            'Begin with "Hello".': r"Hello",
            'Never write "sorry" or "apologize".': r"(?i)(?!.*(sorry|apologi[sz]e))",
            'End with "The Shop Team".': r".*The Shop Team\.?$",
        },
        (
            "Reply to a customer whose parcel is three days late.",
            "Reply to a customer who asks whether we open on Sundays. We do not.",
            "Reply to a customer who got a blue mug instead of a red one.",
            "Reply to a customer who thanks us for a quick delivery.",
            "Reply to a customer who was charged twice.",
            "Reply to a customer who wants to change the delivery address.",
            "Reply to a customer whose discount code has expired.",
            "Reply to a customer who asks when the oak desk is back. It is due in May.",
        ),
    ),
    "product-line": RuleSkill(
        {
            "Write at most 20 words.": r"(\S+\s+){0,19}\S+$",
            "Use no exclamation mark.": r"[^!]*$",
            'Use the word "you" or "your".': r"(?i).*\byour?\b",
        },
        (
            "Describe a steel water bottle for our catalogue.",
            "Describe a wool blanket for our catalogue.",
            "Describe a desk lamp for our catalogue.",
            "Describe a child's raincoat for our catalogue.",
            "Describe a cast-iron pan for our catalogue.",
            "Describe a folding bicycle for our catalogue.",
            "Describe a paper notebook for our catalogue.",
            "Describe a pair of hiking boots for our catalogue.",
        ),
    ),
    "quick-tips": RuleSkill(
        {
            "Write exactly three lines, and nothing else.": r"[^\n]+(\n+[^\n]+){2}$",
            'Begin each line with "Tip:".': r"(Tip:[^\n]*(\n+|$))+$",
            "Use no digits.": r"\D*$",
        },
        (
            "How can I sleep better?",
            "How do I keep basil alive indoors?",
            "How can I spend less on food?",
            "How should I prepare for a job interview?",
            "How do I start running?",
            "How can I make my phone's battery last?",
            "How do I pack for a weekend away?",
            "How can I remember people's names?",
        ),
    ),
}


def list_rule_cases() -> list[Case]:
    """Return the skills' requests in turns, so that a part of the list has some of each skill."""
    by_skill = [
        [Case(request, skill.is_followed, skill=name) for request in skill.requests]
        for name, skill in RULE_SKILLS.items()
    ]
    return [case for turn in zip(*by_skill, strict=True) for case in turn]
