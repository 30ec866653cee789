"""What happens next in a run.

`decide` is the only place where that is settled; `rounds` and `samples` hold its rules for tool
rounds and for picking an answer. It reads nothing but the plan and the steps, so resuming a run is
calling it again, and forking one is calling it with fewer steps.
"""

from collections.abc import Sequence
from dataclasses import replace

from sotto_app.core import rounds, samples
from sotto_app.core.actions import Action, Ask, CallModel, Finish, Record
from sotto_app.core.outcome import Choice, Outcome, failed
from sotto_app.core.plan import Plan
from sotto_app.core.steps import Step, notice, problem_of
from sotto_app.core.thinking import holds_budget
from sotto_app.core.turns import Branch, Progress, Turn, thinking_of, usage_of

ANSWER_TRIES = 2
NO_ANSWER = "The tool calls ran out before the model reached an answer."
BUDGET_NOT_HELD = (
    "The provider hides this model's reasoning and cannot stop it at budget_tokens, so the cap "
    "is not held. The budget only picked the effort."
)


def decide(plan: Plan, steps: Sequence[Step], progress: Progress | None = None) -> Action:
    """A caller that keeps one `progress` for the run gets the same action, only sooner."""
    if not steps and _budget_escapes(plan):
        return Record((notice("budget", BUDGET_NOT_HELD),))
    branches = (progress or Progress()).branches(steps, max(plan.choices, plan.thinking.samples))
    for number, branch in enumerate(branches):
        if action := _after_failure(plan, branch, number, steps):
            return action
    if plan.server_tools and (action := _between_rounds(plan, branches[0], steps)):
        return action
    if plan.thinking.samples > 1:
        return _among_samples(plan, branches, steps)
    asks = [_next_ask(plan, branch, number) for number, branch in enumerate(branches)]
    if any(asks):
        return CallModel(tuple(filter(None, asks)))
    return _finish(plan, steps, list(enumerate(branches)))


def _budget_escapes(plan: Plan) -> bool:
    profile = plan.targets[0].profile
    return plan.strategy == "hidden_native" and not holds_budget(plan.thinking, profile)


def _after_failure(plan: Plan, branch: Branch, number: int, steps: Sequence[Step]) -> Action | None:
    """A call that failed for good ends the run, unless Sotto can mend its own part in that.

    The calls that sampling adds can be done without, so asking for samples adds no way to fail.
    """
    error = branch.last
    if error is None or not branch.has_failed:
        return None
    if field := error.data.get("blamed"):
        text = f"The upstream refused what Sotto added ({field}), so the call is made without it."
        return Record((notice("dropped", text, number, field=field),))
    if error.data.get("overflow") and (shortened := rounds.shorten(branch)):
        return Record((shortened,))
    if plan.thinking.samples > 1 and (number or error.data.get("purpose") == "choose"):
        return None
    return Finish(failed(steps, problem_of(error)))


def _between_rounds(plan: Plan, trunk: Branch, steps: Sequence[Step]) -> Action | None:
    if not trunk.turns or not trunk.turns[-1].calls:
        return None
    if action := rounds.next_for_calls(plan, trunk):
        return action
    if waiting := [call.name for call in trunk.turns[-1].calls if call.awaiting]:
        text = f"The call to {', '.join(waiting)} needs approval. The run goes on once it is given."
        choice = Choice(_content(plan, trunk.turns, text), _thoughts(trunk.turns))
        return Finish(Outcome("awaiting_approval", (choice,), usage_of(steps)))
    if not _hands_back(plan, trunk) and (step := rounds.check_limits(plan, trunk)):
        return Record((step,))
    return None


def _hands_back(plan: Plan, branch: Branch) -> bool:
    return bool(branch.turns) and any(plan.is_clients(c.name) for c in branch.turns[-1].calls)


def _next_ask(plan: Plan, branch: Branch, number: int) -> Ask | None:
    """The call that this branch needs next, or None when it has its reply."""
    recent = branch.since_tools
    tries = [turn for turn in recent if turn.complete and turn.purpose in ("reply", "answer")]
    wrapping_up = bool(branch.noticed("limit")) or _has_no_rounds(plan)
    if _hands_back(plan, branch) or (tries and _is_reply(tries[-1], wrapping_up)):
        return None
    if len(tries) >= ANSWER_TRIES or _cap_is_spent(plan, branch):
        return None
    notes = thinking_of(recent)
    must_answer = wrapping_up or any(turn.data.get("unwanted_call") for turn in tries)
    if plan.strategy != "staged":
        purpose = "answer" if notes else "reply"
    else:
        thought = notes or any(turn.complete for turn in recent)
        purpose = "answer" if thought or _budget_is_spent(plan, branch) else "think"
    return Ask.of(
        branch,
        purpose,
        branch=number,
        notes=notes,
        may_call_tools=purpose != "think" and not must_answer,
        wrapping_up=wrapping_up,
        again=bool(tries),
    )


def _has_no_rounds(plan: Plan) -> bool:
    return bool(plan.server_tools) and plan.thinking.max_tool_iterations <= 0


def _is_reply(turn: Turn, wrapping_up: bool) -> bool:
    """Thinking alone is no reply, and neither is silence from a model that was told to wrap up."""
    if turn.text or turn.data.get("message") or turn.data["finish"] == "content_filter":
        return True
    if turn.data.get("unwanted_call"):
        return False
    return turn.data.get("stopped") or not (turn.thinking or turn.usage.reasoning or wrapping_up)


def _cap_is_spent(plan: Plan, branch: Branch) -> bool:
    cap = plan.parameters.get("max_completion_tokens")
    if not cap or not branch.turns:
        return False
    last = branch.turns[-1]
    cut_by_cap = last.purpose != "think" and last.data["finish"] == "length" and last.complete
    return cut_by_cap or sum(turn.usage.completion for turn in branch.turns) >= cap


def _budget_is_spent(plan: Plan, branch: Branch) -> bool:
    budget = plan.thinking.budget_tokens
    if plan.parameters.get("max_completion_tokens") == 1:
        return True
    return budget is not None and sum(turn.usage.reasoning for turn in branch.turns) >= budget


def _among_samples(plan: Plan, branches: list[Branch], steps: Sequence[Step]) -> Action:
    """The trunk runs alone while it may call tools. The other samples start from its last round."""
    trunk, first = branches[0], _next_ask(plan, branches[0], 0)
    if first and plan.tools:
        return CallModel((first,))
    if _hands_back(plan, trunk):
        return _finish(plan, steps, [(0, trunk)])
    shared = trunk.until_tools
    lines = [trunk] + [Branch(shared + b.turns, trunk.notices + b.notices) for b in branches[1:]]
    alive = {n: line for n, line in enumerate(lines) if not (n and branches[n].has_failed)}
    asks = [ask for number, line in alive.items() if (ask := _next_ask(plan, line, number))]
    if asks:
        return CallModel(tuple(replace(ask, may_call_tools=False) for ask in asks))
    if chosen := trunk.noticed("chosen"):
        number = chosen[0]["sample"]
        return _finish(plan, steps, [(number, lines[number])])
    answers = [_last_reply(alive[n]).text if n in alive else "" for n in range(len(lines))]
    return samples.pick(answers, trunk)


def _last_reply(branch: Branch) -> Turn:
    return next(turn for turn in reversed(branch.turns) if turn.purpose != "choose")


def _thoughts(turns: Sequence[Turn]) -> tuple[str, ...]:
    return tuple(turn.thinking for turn in turns if turn.thinking and turn.purpose != "choose")


def _finish(plan: Plan, steps: Sequence[Step], replies: list[tuple[int, Branch]]) -> Finish:
    choices = tuple(_choice(plan, branch, number) for number, branch in replies)
    extras = _last_reply(replies[0][1]).data.get("envelope", {})
    return Finish(Outcome("completed", choices, usage_of(steps), extras=extras))


def _choice(plan: Plan, branch: Branch, number: int) -> Choice:
    turn = _last_reply(branch)
    calls = tuple(call for call in turn.calls if plan.is_clients(call.name))
    content, finish = turn.text, turn.data["finish"]
    before = [each for each in branch.turns if each is not turn]
    if turn.purpose == "think" or (turn.calls and not calls):
        finish = "length"  # the cap on all tokens came before any answer
    elif calls and finish != "length":
        finish = "tool_calls"
    elif not content and not calls and (branch.noticed("limit") or _has_no_rounds(plan)):
        content, finish = NO_ANSWER, "length"
    extras, logprobs = turn.data.get("message", {}), turn.data.get("logprobs")
    content = _content(plan, before, content)
    return Choice(content, _thoughts(branch.turns), calls, finish, number, extras, logprobs)


def _content(plan: Plan, before: Sequence[Turn], last: str) -> str:
    """A stream cannot know that text is only a remark before a tool call, so it has sent those."""
    remarks = [turn.text for turn in before] if plan.is_live else []
    return "\n\n".join(filter(None, [*remarks, last]))
