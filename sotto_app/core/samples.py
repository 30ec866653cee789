"""Picking one answer from several samples."""

import re
from collections import Counter

from sotto_app.core.actions import Action, Ask, CallModel, Record
from sotto_app.core.messages import canonical_arguments
from sotto_app.core.steps import Step, notice
from sotto_app.core.turns import Branch


def pick(answers: list[str], trunk: Branch) -> Action:
    """The answer that most samples agree on. Where none leads, the model chooses."""
    forms = [_comparable(answer) for answer in answers]
    votes = Counter(filter(None, forms)) or Counter(forms)
    most = max(votes.values())
    leaders = [forms.index(form) for form, count in votes.items() if count == most]
    if len(leaders) == 1:
        return _chosen(answers, leaders[0], f"{most} of {len(answers)} samples agree on it")
    if trunk.has_failed:
        return _chosen(answers, leaders[0], "the samples differ, and the call to choose failed")
    verdict = trunk.turns[-1]
    if verdict.purpose != "choose" or not verdict.complete:
        candidates = [answers[number] for number in leaders]
        return CallModel((Ask.of(trunk, "choose", candidates=candidates, may_call_tools=False),))
    numbers = (int(digits) for digits in re.findall(r"\b\d{1,3}\b", verdict.text))
    if number := next((number for number in numbers if 1 <= number <= len(leaders)), None):
        return _chosen(answers, leaders[number - 1], "the samples differ, and the model chose it")
    return _chosen(answers, leaders[0], "the samples differ, and the model named none of them")


def _comparable(answer: str) -> str:
    return " ".join(canonical_arguments(answer).casefold().split()).strip("*.! ")


def _chosen(answers: list[str], number: int, reason: str) -> Record:
    text = f"The answer of sample {number + 1} is used: {reason}."
    return Record((notice("chosen", text, sample=number), Step("answer", text=answers[number])))
