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
    "status-update": RuleSkill(
        {
            'Begin with "Status:".': r"Status:",
            'Say what happens next, after the word "Next:".': r".*Next:",
            'Never write "I" or "we".': r"(?!.*\b(I|[Ww]e)\b)",
        },
        (
            "Write an update: the website was down for an hour and is back.",
            "Write an update: the new kitchen tiles have not arrived.",
            "Write an update: the backup ran without errors.",
            "Write an update: the venue for the conference is booked.",
            "Write an update: the lift is out of order until Monday.",
            "Write an update: the translation is half done.",
            "Write an update: the audit found 2 small faults.",
            "Write an update: the printer on the first floor has been replaced.",
        ),
    ),
    "for-children": RuleSkill(
        {
            'Start with the word "Imagine".': r"Imagine\b",
            "Use at most 60 words.": r"(\S+\s+){0,59}\S+$",
            "End with a question.": r".*\?$",
        },
        (
            "Explain gravity.",
            "Why do we have seasons?",
            "What is a bank?",
            "How do bees make honey?",
            "Explain what the internet is.",
            "Why does ice float?",
            "What is a volcano?",
            "How does a vaccine work?",
        ),
    ),
    "ticket-triage": RuleSkill(
        {
            'Start with "Team: billing", "Team: shipping" or "Team: tech".': (
                r"Team: (billing|shipping|tech)\b"
            ),
            'Then sum the ticket up after the word "Summary:".': r".*Summary:",
            "Write at most 30 words in all.": r"(\S+\s+){0,29}\S+$",
        },
        (
            "Ticket: My invoice shows the wrong company name.",
            "Ticket: The app closes when I open the camera.",
            "Ticket: The courier left my box in the rain.",
            "Ticket: I cannot log in since the update.",
            "Ticket: Why did my plan go from $10 to $12?",
            "Ticket: The tracking page has shown nothing new for a week.",
            "Ticket: Please refund my last payment.",
            "Ticket: The search box finds nothing.",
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


# Each request, and a pattern that a reply starts with if it holds what was asked for.
EVERYDAY_REQUESTS = {
    "Write a Python function that checks whether a word is a palindrome.": r".*def \w+\(",
    "Write a JavaScript function that sums an array.": r".*(function|=>).*(\+|reduce)",
    "Write a CSS rule that makes links red.": r".*\{.*color: ?(red|#f)",
    "Which git command shows the changes that are staged?": r".*git diff",
    "Write a Dockerfile for a small Flask app.": r".*FROM \w+.*CMD",
    "Write an HTML form with a field for a name.": r".*<form.*<input",
    "Write a short letter that cancels my gym membership.": r".*(dear|hello)\b.*cancel",
    "Write a text message to say that I will be late for dinner.": r".*\bI\b.*\blate\b",
    "Write an out-of-office message for next week.": r".*\bI\b.*(away|out of (the )?office)",
    "Write a haiku about snow.": r"(?=.*(snow|flake))([^\n]+\n+){2}[^\n]+",
    "Write a birthday greeting for my grandmother.": r".*happy birthday",
    "Give me a recipe for pancakes.": r"(?=.*flour)(?=.*egg)(?=.*milk)",
    "How do I fix a flat bicycle tyre?": r"(?=.*tube)(?=.*(pump|inflat))",
    "How do I make a strong password?": r"(?=.*(long|length|characters))(?=.*(symbol|special))",
    "What should I pack for a day at the beach?": r"(?=.*towel)(?=.*sunscreen)",
    "List the planets of the solar system.": r".*Mercury.*Earth.*Jupiter.*Neptune",
    "What are the primary colours of paint?": r"(?=.*red)(?=.*yellow)(?=.*blue)",
    "Explain how a rainbow forms.": r"(?=.*(refract|bend))(?=.*drop)",
    "What is the capital of Australia?": r".*Canberra",
    "Translate into Spanish: Good morning, my friend.": r".*Buenos d.as",
    "Put this in the past tense: He goes to school and eats lunch.": r".*went.*ate",
    "Make this more polite: Send me the report.": r"(?=.*(please|could|would))(?=.*report)",
    "Good evening!": r".*(evening|hello|hi\b|help|assist)",
    "I got the job today!": r".*(congrat|wonderful|fantastic|great news|exciting)",
}
_LEAKED_THINKING = r"(?!.*(</?(thinking|answer)|the user wants))"


def list_everyday_cases() -> list[Case]:
    return [Case(text, partial(_holds, pattern)) for text, pattern in EVERYDAY_REQUESTS.items()]


def _holds(pattern: str, reply: str) -> bool:
    return bool(re.match(_LEAKED_THINKING + pattern, reply.strip(), re.DOTALL | re.IGNORECASE))
