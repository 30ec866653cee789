"""Revising: the model criticises another strategy's answer and rewrites it, while it has faults."""

import re
from collections.abc import Sequence
from dataclasses import replace

from sotto_app.core.actions import (
    CallModel,
    CallOptions,
    CallSpec,
    Caps,
    Record,
    Reply,
    StrategyAction,
)
from sotto_app.core.plan import Plan, Profile
from sotto_app.core.steps import AnswerStep, ErrorStep, NoticeStep
from sotto_app.core.strategies.base import Wrapper, build_call, compute_allowance, is_cap_spent
from sotto_app.core.turns import Branch

PURPOSES = ("criticise", "revise")
_NO_FAULTS = re.compile(
    r"\W*(none|no (faults?|issues?|problems?|mistakes?)( found)?)\s*([^\w\s]|$|\n)", re.I
)


class Revising(Wrapper):
    def can_do_without(self, error: ErrorStep) -> bool:
        """Ignore failures of the calls that revising adds, so that it adds no way to fail."""
        return error.purpose in PURPOSES or self.inner.can_do_without(error)

    def next_action(self, plan: Plan, branches: Sequence[Branch]) -> StrategyAction:
        failed = [each for each in branches if each.failure and each.failure.purpose in PURPOSES]
        shown = [replace(each, last=None) if each in failed else each for each in branches]
        action = self.inner.next_action(plan, shown)
        if not isinstance(action, Reply) or branches[0].find_notices("revised"):
            return action
        ((number, branch),) = action.branches.items()
        draft = branch.last_reply
        if draft.calls or not draft.text:
            return action
        turns = [turn for turn in branch.turns if turn.step.purpose in PURPOSES and turn.complete]
        rewrites = sum(not turn.is_outside_reply for turn in turns)
        critique = turns[-1].text if turns and turns[-1].step.purpose == "criticise" else None
        if failed or (turns and turns[-1].is_outside_reply and critique is None):
            reason = "a call to revise it failed"
        elif critique is not None and (not critique.strip() or _NO_FAULTS.match(critique)):
            reason = "the model found no fault in it"
        elif rewrites >= plan.thinking.revisions or is_cap_spent(plan, branch):
            reason = "the request allows no more"
        else:
            purpose = "criticise" if critique is None else "revise"
            candidates = (draft.text, critique or "")
            call = build_call(
                branch, purpose, branch=number, candidates=candidates, may_call_tools=False
            )
            return CallModel((call,))
        text = (
            f"The answer stands after {rewrites} of {plan.thinking.revisions} revisions: {reason}."
        )
        return Record((NoticeStep(kind="revised", text=text), AnswerStep(text=draft.text)))

    def call_options(self, plan: Plan, call: CallSpec, profile: Profile) -> CallOptions:
        if call.purpose not in PURPOSES:
            return self.inner.call_options(plan, call, profile)
        options = self.inner.call_options(plan, call, profile)
        draft, critique = call.candidates
        if call.purpose == "revise":
            request = plan.prompts.revise.format(draft=draft, critique=critique)
            return replace(options, closing=f"{request}\n\n{options.closing}".rstrip())
        caps, request = Caps(compute_allowance(plan, profile)), plan.prompts.criticise
        return replace(options, caps=caps, writes="remark", closing=request.format(draft=draft))
