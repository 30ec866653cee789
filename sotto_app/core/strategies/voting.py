"""Voting: another strategy writes several samples, and a vote or a judge picks the answer."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from random import Random

from sotto_app.core.actions import (
    CallModel,
    CallOptions,
    CallSpec,
    Caps,
    Record,
    Reply,
    StrategyAction,
)
from sotto_app.core.answers import extract_final_answer
from sotto_app.core.plan import Plan, Profile
from sotto_app.core.steps import AnswerStep, ErrorStep, NoticeStep
from sotto_app.core.strategies.base import ALLOWANCE, Wrapper, build_call
from sotto_app.core.turns import Branch


class Voting(Wrapper):
    """The trunk runs alone while it may call tools. The other samples start from its last round."""

    def count_branches(self, plan: Plan) -> int:
        return plan.thinking.samples

    def can_do_without(self, error: ErrorStep) -> bool:
        """Ignore failures of the calls that voting adds, so that it adds no way to fail."""
        return error.branch > 0 or error.purpose == "choose"

    def next_action(self, plan: Plan, branches: Sequence[Branch]) -> StrategyAction:
        trunk = branches[0]
        action = self.inner.next_action(plan, [trunk])
        if plan.ends_in_client_call(trunk) or (plan.tools and not isinstance(action, Reply)):
            return action
        samples = {0: trunk}
        for number, branch in enumerate(branches[1:], 1):
            if not branch.failure:
                turns, notices = trunk.until_tools + branch.turns, trunk.notices + branch.notices
                samples[number] = Branch(turns, notices)
        for notice in trunk.find_notices("chosen"):
            chosen = notice.sample or 0
            return Reply({chosen: samples[chosen]})
        answers: dict[int, str] = {}
        calls: list[CallSpec] = []
        for number, sample in samples.items():
            action = self.inner.next_action(plan, [sample])
            if isinstance(action, CallModel):
                calls.append(replace(action.calls[0], branch=number, may_call_tools=False))
            else:
                answers[number] = sample.last_reply.text
        votes = _count_votes(answers)
        if plan.thinking.select == "vote":
            calls = calls[: _count_deciding_samples(votes, len(calls))]
        if calls:
            return CallModel(tuple(calls))
        return _pick_answer(plan, answers, votes, trunk)

    def call_options(self, plan: Plan, call: CallSpec, profile: Profile) -> CallOptions:
        if call.purpose != "choose":
            return self.inner.call_options(plan, call, profile)
        options = self.inner.call_options(plan, replace(call, purpose="answer"), profile)
        thinks = options.thinks and profile.always_reasons
        listed = "\n\n".join(f"Candidate {n}:\n{text}" for n, text in enumerate(call.candidates, 1))
        return replace(
            options,
            caps=Caps(None if thinks else ALLOWANCE["minimal"]),
            writes="remark",
            closing=plan.prompts.choose.format(count=len(call.candidates), candidates=listed),
            thinks=thinks,
        )


def _count_votes(answers: dict[int, str]) -> list[tuple[int, int]]:
    """Return the first sample that gave each final answer, with its votes, most votes first."""
    first: dict[str, int] = {}
    given = (number for number, answer in answers.items() if answer.strip())
    return Counter(
        first.setdefault(extract_final_answer(answers[n]), n) for n in given
    ).most_common()


def _count_deciding_samples(votes: list[tuple[int, int]], remaining: int) -> int:
    """Return the fewest further samples after which the others may be unable to change the vote."""
    first, second = [*(count for _, count in votes), 0, 0][:2]
    return max(0, (second + remaining - first) // 2 + 1)


def _pick_answer(
    plan: Plan, answers: dict[int, str], votes: list[tuple[int, int]], trunk: Branch
) -> StrategyAction:
    """Record the vote's winner. Where a judge is asked for, or none leads, let a model choose."""
    winner, most = votes[0] if votes else (0, 0)
    candidates = [number for number, count in votes if count == most]
    if plan.thinking.select == "judge":
        candidates = list({text: number for number, text in answers.items() if text}.values())
        # Judges favour some positions. The seed keeps the order when the run is resumed.
        Random(ascii(list(answers.values()))).shuffle(candidates)
    if len(candidates) <= 1:
        return _record_choice(answers, winner, f"{most} of {len(answers)} samples agree on it")
    if trunk.failure:
        return _record_choice(answers, winner, "the samples differ, and the call to choose failed")
    verdict = trunk.turns[-1]
    if verdict.step.purpose != "choose" or not verdict.complete:
        texts = [answers[number] for number in candidates]
        call = build_call(
            trunk, "choose", candidates=texts, may_call_tools=False, targets=plan.judges
        )
        return CallModel((call,))
    for digits in re.findall(r"\b\d{1,3}\b", verdict.text):
        if 1 <= int(digits) <= len(candidates):
            chosen = candidates[int(digits) - 1]
            return _record_choice(answers, chosen, "the samples differ, and the model chose it")
    return _record_choice(answers, winner, "the samples differ, and the model named none of them")


def _record_choice(answers: dict[int, str], number: int, reason: str) -> Record:
    text = f"The answer of sample {number + 1} is used: {reason}."
    notice = NoticeStep(kind="chosen", text=text, sample=number)
    return Record((notice, AnswerStep(text=answers[number])))
