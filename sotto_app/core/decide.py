"""Decide what happens next in a run.

The rules for failures, tool rounds, approvals and limits are here. Which model calls to make is
left to the run's strategy. `decide` reads nothing but the plan and the steps, so resuming a run
is calling it again, and forking one is calling it with fewer steps.
"""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

from sotto_app.core.actions import (
    SHORTENED_CHARACTERS,
    Action,
    CallModel,
    CallTools,
    Finish,
    Record,
    Reply,
)
from sotto_app.core.messages import measure_json, normalize_arguments
from sotto_app.core.outcome import (
    build_completed_outcome,
    build_failed_outcome,
    build_paused_outcome,
)
from sotto_app.core.plan import Plan, RecordedResult, ToolResult
from sotto_app.core.steps import ApprovalRequestStep, ErrorStep, NoticeStep, Step, ToolResultStep
from sotto_app.core.thinking import build_strategy
from sotto_app.core.turns import Branch, BranchReader, Call, Turn

# A model that polls gets new results for the same call, so it is given longer.
SAME_CALLS_AND_RESULTS = 5
SAME_CALLS = 25

# Each call in flight holds a copy of the prompt, so the choices of a large one take turns.
MAX_PARALLEL_PROMPT_CHARACTERS = 32 * 2**20

CONTEXT_SHARE = 0.8  # the rest of the context is left for the next reply
CHARACTERS_A_TOKEN = 3  # tool output is denser than prose

# Valid JSON proves nothing: a call that is cut off before its arguments reads as one with none.
CUT_OFF = "The reply was cut off at its token limit, so this call was not made."
UNATTENDED = "This is a test, in which this tool is not called. Answer without its result."
OUTCOME_UNKNOWN = (
    "outcome unknown: the call was started, but its result was lost in a restart. "
    "It may have taken effect, so check before you call it again."
)


def decide(plan: Plan, steps: Sequence[Step], progress: BranchReader | None = None) -> Action:
    """Return the next action. Passing the same `progress` each time only makes it faster."""
    strategy = build_strategy(plan, plan.targets[0])
    if not steps and (warning := strategy.warn(plan)):
        return Record((warning,))
    branches = (progress or BranchReader()).read(steps, strategy.count_branches(plan))
    for branch in branches:
        if error := branch.failure:
            if remedy := _find_remedy(branch, error):
                return Record((remedy,))
            if not strategy.can_do_without(error):
                return Finish(build_failed_outcome(steps, error.problem))
    if plan.server_tools and (action := _decide_between_rounds(plan, branches[0], steps)):
        return action
    proposed = strategy.next_action(plan, branches)
    if isinstance(proposed, Reply):
        return Finish(build_completed_outcome(plan, steps, proposed.branches))
    if isinstance(proposed, CallModel) and len(proposed.calls) > 1:
        size = measure_json([plan.messages, plan.tools]) or 1
        return CallModel(proposed.calls[: max(1, MAX_PARALLEL_PROMPT_CHARACTERS // size)])
    return proposed


def _find_remedy(branch: Branch, error: ErrorStep) -> Step | None:
    """Return the notice that lets a failed call be made again, if Sotto had a part in the fault."""
    if addition := error.blamed:
        text = (
            f"The upstream refused what Sotto added ({addition}), so the call is made without it."
        )
        return NoticeStep(branch=error.branch, kind="dropped", text=text, addition=addition)
    if error.overflow:
        return _shorten_results(branch)
    return None


def _decide_between_rounds(plan: Plan, trunk: Branch, steps: Sequence[Step]) -> Action | None:
    if not trunk.turns or not trunk.turns[-1].calls:
        return None
    if action := _decide_on_calls(plan, trunk):
        return action
    if any(call.awaiting for call in trunk.turns[-1].calls):
        return Finish(build_paused_outcome(plan, steps, trunk))
    if not plan.ends_in_client_call(trunk) and (notice := _check_limits(plan, trunk)):
        return Record((notice,))
    return None


def build_result_step(call: Call, result: ToolResult, **details: Any) -> ToolResultStep:
    return ToolResultStep(
        text=result.text, name=call.name, call_id=call.id, failed=result.failed, **details
    )


def _decide_on_calls(plan: Plan, trunk: Branch) -> Action | None:
    """Return what the last turn's server-side calls still need, apart from an approval."""
    calls = [call for call in trunk.turns[-1].calls if not plan.is_client_tool(call.name)]
    unanswered = [call for call in calls if call.result is None and not call.awaiting]
    if settled := tuple(
        filter(None, (_settle_without_running(plan, trunk, c) for c in unanswered))
    ):
        return Record(settled)
    if not unanswered:
        return None
    return CallTools(tuple(unanswered))


def _settle_without_running(plan: Plan, trunk: Branch, call: Call) -> Step | None:
    tool = plan.get_server_tool(call.name)
    if tool is None:
        return build_result_step(call, ToolResult.error(f"There is no tool named {call.name}."))
    if recorded := _find_recorded_result(plan, trunk, call):
        return build_result_step(call, ToolResult(recorded.text, recorded.failed), reused=True)
    if call.approval and not call.approval.approved:
        message = f"A reviewer rejected this call. {call.approval.text}".strip()
        return build_result_step(call, ToolResult.error(message))
    if call.started and not tool.retry_safe:
        return build_result_step(call, ToolResult.error(OUTCOME_UNKNOWN))
    if trunk.turns[-1].step.finish == "length":
        return build_result_step(call, ToolResult.error(CUT_OFF))
    # A run from a backup cannot know which calls it made after the backup was taken.
    may_repeat = not tool.retry_safe and bool(trunk.find_notices("restored"))
    if (tool.needs_approval or may_repeat) and call.approval is None:
        if plan.is_unattended:
            return build_result_step(call, ToolResult.error(UNATTENDED))
        return ApprovalRequestStep(name=call.name, call_id=call.id)
    return None


def _find_recorded_result(plan: Plan, trunk: Branch, call: Call) -> RecordedResult | None:
    """Give the nth call with these arguments the nth result that they got in the first run."""
    if not plan.recorded:
        return None
    wanted = _identify_call(call)
    results = [each for each in plan.recorded if _identify_call(each) == wanted]
    before = sum(
        _identify_call(c) == wanted for c in _iterate_calls(trunk) if c.position < call.position
    )
    return results[before] if before < len(results) else None


def _identify_call(call: Call | RecordedResult) -> tuple[str, str]:
    return call.name, normalize_arguments(call.arguments)


def _iterate_calls(branch: Branch) -> Iterator[Call]:
    return (call for turn in branch.turns for call in turn.calls)


def _check_limits(plan: Plan, trunk: Branch) -> Step | None:
    """Return the notice that ends the rounds, or that makes room for the next one."""
    if not trunk.find_notices("limit") and (reason := _find_reason_to_stop(plan, trunk)):
        return NoticeStep(
            kind="limit", text=f"{reason}, so the model is asked for its best answer."
        )
    context = plan.limits.context_tokens
    if context and _estimate_context_tokens(plan, trunk) > context * CONTEXT_SHARE:
        return _shorten_results(trunk)
    return None


def _find_reason_to_stop(plan: Plan, trunk: Branch) -> str | None:
    limits, rounds = plan.limits, trunk.rounds
    if len(rounds) >= plan.thinking.max_tool_iterations:
        return f"The run has used its {len(rounds)} tool rounds"
    if limits.tokens and trunk.tokens >= limits.tokens:
        return f"The run has used its {limits.tokens:,} tokens"
    if limits.seconds and trunk.seconds >= limits.seconds:
        return f"The run has used its {limits.seconds:g} seconds"
    if limits.stop_repeats and _is_repeating(rounds):
        return "The model keeps repeating the same call"
    return None


def _is_repeating(rounds: list[Turn]) -> bool:
    def list_calls(turn: Turn) -> list[tuple[str, str]]:
        return [_identify_call(call) for call in turn.calls]

    def list_results(turn: Turn) -> list[str]:
        return [call.result.text for call in turn.calls if call.result]

    latest = list_calls(rounds[-1])
    same = list(takewhile(lambda turn: list_calls(turn) == latest, reversed(rounds[-SAME_CALLS:])))
    newest = same[:SAME_CALLS_AND_RESULTS]
    stuck = len(newest) == SAME_CALLS_AND_RESULTS
    return len(same) == SAME_CALLS or (
        stuck and all(list_results(t) == list_results(same[0]) for t in newest)
    )


def _estimate_context_tokens(plan: Plan, trunk: Branch) -> float:
    """Add the results since the last call to its tokens, less what has been shortened since."""
    turn, limit = trunk.turns[-1], plan.limits.result_characters
    sizes = [len(call.result.text) for call in turn.calls if call.result]
    added = sum(min(size, limit or size) for size in sizes)
    notices = trunk.find_notices("shortened")
    saved = sum(notice.saved for notice in notices if notice.turns == len(trunk.turns))
    return turn.step.usage.total + (added - saved) / CHARACTERS_A_TOKEN


def _shorten_results(branch: Branch) -> Step | None:
    """Shorten the older half, by size, of the results that are still whole.

    Doing many at once spares the provider's prefix cache a miss on every round.
    """
    start = branch.shortened_before
    spare = [
        (call.position, len(call.result.text) - SHORTENED_CHARACTERS)
        for call in _iterate_calls(branch)
        if call.result and call.position >= start and len(call.result.text) > SHORTENED_CHARACTERS
    ]
    half, saved = sum(size for _, size in spare) / 2, 0
    for count, (position, size) in enumerate(spare, 1):
        saved += size
        if saved >= half:
            text = f"To fit the model's context, the oldest tool results ({count}) are shortened."
            turns = len(branch.turns)
            return NoticeStep(
                kind="shortened", text=text, before=position + 1, saved=saved, turns=turns
            )
    return None
