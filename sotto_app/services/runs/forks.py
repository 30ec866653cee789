"""Running a stored run again, as a fork or as a test case, without repeating a side effect.

A fork is a new run that starts from an earlier run's steps below a position.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from uuid import UUID

from django.db import transaction

from sotto_app.core.errors import RequestError
from sotto_app.core.messages import Json, Message, strip_native
from sotto_app.core.outcome import restore_outcome
from sotto_app.core.plan import Plan, PlannedRun, RecordedResult, RunRequest
from sotto_app.core.steps import ErrorStep, NoticeStep, Step, ToolCallStep
from sotto_app.core.turns import read_branches
from sotto_app.models import Run, RunLabel
from sotto_app.models.runs import PLAN_VERSION
from sotto_app.services.access.keys import Caller
from sotto_app.services.platform import database
from sotto_app.services.routing.models import PublicModel, WeightedTarget
from sotto_app.services.runs import background, embeddings
from sotto_app.services.runs.planning import plan_run
from sotto_app.services.tools.registry import offer_tools, tool_registry
from sotto_app.services.traces.reading import get_history_source, load_run
from sotto_app.services.traces.serialization import RunDeleted, load_steps, read_outcome

ORIGIN = "fork"
LABEL = "forked_from"
MAX_RELATED_RUNS = 20


def load_trace(run: Run) -> tuple[Plan, list[Step]]:
    """Return the run's plan and steps, or raise RequestError if they may not be copied."""
    if not run.keeps_text:
        raise RequestError("This run's text was not stored, so it cannot be tried again.", 409)
    if not run.may_be_copied:
        raise RequestError("This run is masked, so it can be tried again once it has ended.", 409)
    if run.plan_version > PLAN_VERSION:
        raise RequestError(
            "A newer version of Sotto made this run, so it cannot be tried here.", 409
        )
    return load_run(run).plan, load_steps(run)


def extract_answer(run: Run, steps: Sequence[Step]) -> str:
    """Return the reply's text and the calls that it handed to the client, if the run completed."""
    if not run.outcome:
        return ""
    choice = restore_outcome(read_outcome(run.outcome), steps).choices[0]
    calls = [f"{call.name}({call.arguments})" for call in choice.calls]
    return "\n".join(filter(None, [choice.content, *calls]))


def load_answer(run: Run) -> str:
    """Return a stored run's answer, or raise RequestError if it may not be copied."""
    return extract_answer(run, load_trace(run)[1])


def require_approval_for_writes(
    run: PlannedRun, recorded: Sequence[RecordedResult] = ()
) -> PlannedRun:
    """Return the run set to reuse these results, and to ask before any other call that writes."""
    tools = tuple(
        tool if tool.read_only else replace(tool, needs_approval=True)
        for tool in run.plan.server_tools
    )
    return replace(run, plan=replace(run.plan, server_tools=tools, recorded=tuple(recorded)))


def collect_tool_results(plan: Plan, steps: Sequence[Step]) -> list[RecordedResult]:
    """Return what the tools gave. A rejection is no result, as the next reviewer may approve."""
    own = [
        RecordedResult(call.name, call.arguments, call.result.text, call.result.failed)
        for turn in read_branches(steps)[0].turns
        for call in turn.calls
        if call.result and (call.started or call.result.reused)
    ]
    seen = set(own)
    return own + [inherited for inherited in plan.recorded if inherited not in seen]


async def list_requested_tools(plan: Plan) -> list[str]:
    """Return the plan's server-side tools, except any that only its skills brought."""
    bare_model = PublicModel(plan.model, (WeightedTarget(plan.targets[0]),))
    offer = await offer_tools((), bare_model, plan.skills, Caller())
    brought = {tool.name for tool in offer.specs}
    return [tool.name for tool in plan.server_tools if tool.name not in brought]


async def filter_usable_tools(names: Sequence[str], caller: Caller) -> list[str]:
    registry = await tool_registry.get()
    return [name for name in names if name in registry.specs and registry.is_granted(name, caller)]


@dataclass(frozen=True, slots=True)
class Overrides:
    """What a fork does differently. By default, nothing."""

    model: str = ""
    thinking: Json = field(default_factory=dict)
    skills: Sequence[str] | None = None  # None: as they were frozen in the parent's plan
    match_skills: bool = False
    message: str = ""  # replaces the text of the last user message
    messages: Sequence[Message] = ()  # replace the whole history


async def fork(parent: Run, position: int, overrides: Overrides, caller: Caller) -> PlannedRun:
    """Queue the fork as the caller's own run, or raise RequestError."""
    if parent.origin == embeddings.ORIGIN:
        raise RequestError("A request for embeddings cannot be forked.")
    plan, steps = await database.in_thread(load_trace, parent)
    if not 0 <= position <= len(steps):
        message = f"'position' must be from 0 to {len(steps)}, the run's number of steps."
        raise RequestError(message, param="position")
    copied = _copy_steps(steps, position)
    called = {
        step.name
        for step in copied
        if isinstance(step, ToolCallStep) and plan.get_server_tool(step.name)
    }
    wanted = sorted(called.union(await list_requested_tools(plan)))
    request = RunRequest(
        ORIGIN,
        overrides.model or plan.model,
        replace_last_user_text(overrides.messages or plan.messages, overrides.message),
        plan.parameters,
        plan.client_tools,
        _merge_thinking(plan, overrides.thinking, copied),
        plan.choices,
        skills=overrides.skills,
        server_tools=await filter_usable_tools(wanted, caller),
        end_user=parent.end_user,
        metadata=parent.metadata | {LABEL: str(parent.id)},
        details={"parent": str(parent.id), "history": get_history_source(parent)},
        hosted=plan.hosted,
    )
    keeps_skills = overrides.skills is None and not overrides.match_skills
    run = await plan_run(request, caller, plan.skills if keeps_skills else None)
    if lost := sorted(name for name in called if not run.plan.get_server_tool(name)):
        message = f"The run had called '{lost[0]}' by this step, which this fork cannot use."
        raise RequestError(f"{message} Fork from an earlier step.", 409, param="position")
    is_masked = run.is_masked or parent.is_masked  # Its tools may return the real data again.
    run = require_approval_for_writes(
        replace(run, conversation=run.id, reply_links=parent.reply_links, is_masked=is_masked),
        collect_tool_results(plan, steps),
    )
    await database.in_thread(_enqueue_fork, run, parent.id, copied)
    return run


@transaction.atomic
def _enqueue_fork(run: PlannedRun, parent_id: UUID, copied: Sequence[Step]) -> None:
    background.enqueue(run, copied)
    # Under this lock, an erasure of the parent either has happened or will find the fork.
    if not background.lock_run(parent_id).keeps_text:
        raise RunDeleted(parent_id)


def find_related_runs(run: Run) -> list[Run]:
    """Return the run's parent, and the latest forks of either."""
    parents = [run.details["parent"]] if "parent" in run.details else []
    digests = [RunLabel.compute_digest(LABEL, each) for each in (run.id, *parents)]
    forks = Run.objects.filter(labels__digest__in=digests, origin=ORIGIN).exclude(pk=run.pk)
    return [*Run.objects.filter(pk__in=parents), *forks[:MAX_RELATED_RUNS]]


def _copy_steps(steps: Sequence[Step], position: int) -> list[Step]:
    while position and _must_be_redone(steps, position):
        position -= 1
    return [replace(step, copied=True) for step in steps[:position]]


def _must_be_redone(steps: Sequence[Step], position: int) -> bool:
    """Tell whether a fork must start earlier than `position`.

    A fork cannot copy a failure, a cancellation or a notice that the answer is final. Nor can it
    copy a tool call that awaits approval, or an approved or started call that never got a result.
    """
    last = steps[position - 1]
    if isinstance(last, ErrorStep):
        return True
    if isinstance(last, NoticeStep) and last.kind in ("chosen", "revised", "cancelled"):
        return True
    turns = read_branches(steps[:position])[0].turns
    if not turns:
        return False
    final_calls = read_branches(steps)[0].turns[len(turns) - 1].calls
    return any(
        call.awaiting or ((call.started or call.approval) and later.result is None)
        for call, later in zip(turns[-1].calls, final_calls, strict=False)
        if call.result is None
    )


def _merge_thinking(plan: Plan, asked: Json, copied: Sequence[Step]) -> Json:
    """Return the fork's thinking settings, with the parent's wherever the two do not conflict."""
    kept = asdict(plan.thinking)
    if plan.thinking.is_off and asked.keys() & {"enabled", "effort", "budget_tokens", "mode"}:
        kept |= {"enabled": True, "mode": "auto", "effort": "medium", "budget_tokens": None}
    if "effort" in asked:
        kept["budget_tokens"] = None
    if asked.get("samples", kept["samples"]) != kept["samples"] and any(s.branch for s in copied):
        message = "The samples have begun by this step. To change their number, fork earlier."
        raise RequestError(message, param="thinking.samples")
    return kept | asked


def replace_last_user_text(messages: Sequence[Message], text: str) -> Sequence[Message]:
    """Return the history with this text, if there is any, in its last user message."""
    if not text:
        return messages
    at = max((index for index, each in enumerate(messages) if each["role"] == "user"), default=None)
    if at is None:
        raise RequestError("This run has no user message to replace.", param="message")
    messages = list(map(strip_native, messages))  # An original would still have the old text.
    content = messages[at]["content"]
    media = [part for part in content if part["type"] != "text"] if type(content) is list else []
    edited = [{"type": "text", "text": text}, *media] if media else text
    return [*messages[:at], messages[at] | {"content": edited}, *messages[at + 1 :]]
