"""The rules of a tool round: which calls run, and when the rounds must end."""

from collections.abc import Iterator
from itertools import takewhile

from sotto_app.core.actions import Action, CallTools, Record
from sotto_app.core.equipment import ToolResult
from sotto_app.core.messages import canonical_arguments
from sotto_app.core.plan import Plan, RecordedResult
from sotto_app.core.steps import Step, notice
from sotto_app.core.turns import Branch, Call, Turn

# A model that polls gets new results for the same call, so it is given longer.
SAME_CALLS_AND_RESULTS = 5
SAME_CALLS = 25

SHORTENED_CHARACTERS = 200
CONTEXT_SHARE = 0.8  # the rest of the context is left for the next reply
CHARACTERS_A_TOKEN = 3  # tool output is denser than prose

# Valid JSON proves nothing: a call that is cut off before its arguments reads as one with none.
CUT_OFF = "The reply was cut off at its token limit, so this call was not made."
OUTCOME_UNKNOWN = (
    "outcome unknown: the call was started, but its result was lost in a restart. "
    "It may have taken effect, so check before you call it again."
)


def result_step(call: Call, result: ToolResult, **data: object) -> Step:
    details = {"failed": result.failed, **data}
    return Step("tool_result", 0, result.text, call.name, call.id, details)


def next_for_calls(plan: Plan, trunk: Branch) -> Action | None:
    """What the last turn's server-side calls still need, apart from a person's approval."""
    calls = [call for call in trunk.turns[-1].calls if not plan.is_clients(call.name)]
    unanswered = [call for call in calls if call.result is None and not call.awaiting]
    if settled := tuple(filter(None, (_without_running(plan, trunk, c) for c in unanswered))):
        return Record(settled)
    return CallTools(tuple(unanswered)) if unanswered else None


def _without_running(plan: Plan, trunk: Branch, call: Call) -> Step | None:
    tool = plan.server_tool(call.name)
    if tool is None:
        return result_step(call, ToolResult.error(f"There is no tool named {call.name}."))
    if recorded := _recorded(plan, trunk, call):
        return result_step(call, ToolResult(recorded.text, recorded.failed), reused=True)
    if call.approval and not call.approval.data["approved"]:
        message = f"A reviewer rejected this call. {call.approval.text}".strip()
        return result_step(call, ToolResult.error(message))
    if call.started and not tool.retry_safe:
        return result_step(call, ToolResult.error(OUTCOME_UNKNOWN))
    if trunk.turns[-1].data["finish"] == "length":
        return result_step(call, ToolResult.error(CUT_OFF))
    if tool.needs_approval and call.approval is None:
        return Step("approval_request", name=call.name, call_id=call.id)
    return None


def _recorded(plan: Plan, trunk: Branch, call: Call) -> RecordedResult | None:
    """The nth call with these arguments gets the nth result that they got in the first run."""
    if not plan.recorded:
        return None
    wanted = _identity(call)
    results = [each for each in plan.recorded if _identity(each) == wanted]
    before = sum(_identity(c) == wanted for c in _calls(trunk) if c.position < call.position)
    return results[before] if before < len(results) else None


def _identity(call: Call | RecordedResult) -> tuple[str, str]:
    return call.name, canonical_arguments(call.arguments)


def _calls(branch: Branch) -> Iterator[Call]:
    return (call for turn in branch.turns for call in turn.calls)


def check_limits(plan: Plan, trunk: Branch) -> Step | None:
    """After a round: the notice that ends the rounds, or that makes room for the next one."""
    if not trunk.noticed("limit") and (reason := _reason_to_stop(plan, trunk)):
        return notice("limit", f"{reason}, so the model is asked for its best answer.")
    context = plan.limits.context_tokens
    if context and _context_size(plan, trunk) > context * CONTEXT_SHARE:
        return shorten(trunk)
    return None


def _reason_to_stop(plan: Plan, trunk: Branch) -> str | None:
    limits, rounds = plan.limits, trunk.rounds
    if len(rounds) >= plan.thinking.max_tool_iterations:
        return f"The run has used its {len(rounds)} tool rounds"
    if limits.tokens and trunk.tokens >= limits.tokens:
        return f"The run has used its {limits.tokens:,} tokens"
    if limits.seconds and trunk.seconds >= limits.seconds:
        return f"The run has used its {limits.seconds:g} seconds"
    if limits.stop_repeats and _repeats(rounds):
        return "The model keeps repeating the same call"
    return None


def _repeats(rounds: list[Turn]) -> bool:
    def calls(turn: Turn) -> list[tuple[str, str]]:
        return [_identity(call) for call in turn.calls]

    def results(turn: Turn) -> list[str]:
        return [call.result.text for call in turn.calls if call.result]

    latest = calls(rounds[-1])
    same = list(takewhile(lambda turn: calls(turn) == latest, reversed(rounds[-SAME_CALLS:])))
    newest = same[:SAME_CALLS_AND_RESULTS]
    stuck = len(newest) == SAME_CALLS_AND_RESULTS
    return len(same) == SAME_CALLS or (
        stuck and all(results(t) == results(same[0]) for t in newest)
    )


def _context_size(plan: Plan, trunk: Branch) -> float:
    """The last call's tokens, plus the results since, less what has been shortened since."""
    turn, most = trunk.turns[-1], plan.limits.result_characters
    sizes = [len(call.result.text) for call in turn.calls if call.result]
    added = sum(min(size, most or size) for size in sizes)
    notices = trunk.noticed("shortened")
    saved = sum(data["saved"] for data in notices if data["turns"] == len(trunk.turns))
    return turn.usage.total + (added - saved) / CHARACTERS_A_TOKEN


def shorten(branch: Branch) -> Step | None:
    """Shorten the older half, by size, of the results that are still whole.

    Doing many at once spares the provider's prefix cache a miss on every round.
    """
    start = branch.shortened_before
    spare = [
        (call.position, len(call.result.text) - SHORTENED_CHARACTERS)
        for call in _calls(branch)
        if call.result and call.position >= start and len(call.result.text) > SHORTENED_CHARACTERS
    ]
    half, saved = sum(size for _, size in spare) / 2, 0
    for count, (position, size) in enumerate(spare, 1):
        saved += size
        if saved >= half:
            text = f"To fit the model's context, the oldest tool results ({count}) are shortened."
            turns = len(branch.turns)
            return notice("shortened", text, before=position + 1, saved=saved, turns=turns)
    return None
