"""Forking: a new run that starts from an earlier one's steps below a position."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace

from sotto_app.core.errors import RequestError
from sotto_app.core.messages import Json, Message
from sotto_app.core.plan import Plan
from sotto_app.core.steps import Step
from sotto_app.core.turns import branches_of
from sotto_app.models import Run, RunLabel
from sotto_app.services import database
from sotto_app.services.gateway.keys import Caller
from sotto_app.services.runs import background
from sotto_app.services.runs.planned import PlannedRun, RunRequest
from sotto_app.services.runs.planning import plan_run
from sotto_app.services.runs.storage.plans import history_source
from sotto_app.services.trying import tools
from sotto_app.services.trying.traces import load_trace

ORIGIN = "fork"
LABEL = "forked_from"
MOST_RELATIVES = 20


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
    """Queues the new run, as the caller's own. Raises RequestError."""
    plan, steps = await database.in_thread(load_trace, parent)
    if not 0 <= position <= len(steps):
        message = f"'position' must be from 0 to {len(steps)}, the run's number of steps."
        raise RequestError(message, param="position")
    copied = _copies(steps, position)
    called = {
        step.name for step in copied if step.type == "tool_call" and plan.server_tool(step.name)
    }
    wanted = sorted(called.union(await tools.tools_beside_skills(plan)))
    request = RunRequest(
        ORIGIN,
        overrides.model or plan.model,
        with_message(overrides.messages or plan.messages, overrides.message),
        plan.parameters,
        plan.client_tools,
        _thinking(plan, overrides.thinking, copied),
        plan.choices,
        skills=overrides.skills,
        server_tools=await tools.still_usable(wanted, caller),
        end_user=parent.end_user,
        metadata=parent.metadata | {LABEL: str(parent.id)},
        details={"parent": str(parent.id), "history": history_source(parent)},
    )
    keeps_skills = overrides.skills is None and not overrides.match_skills
    run = await plan_run(request, caller, plan.skills if keeps_skills else None)
    if lost := sorted(name for name in called if not run.plan.server_tool(name)):
        message = f"The run had called '{lost[0]}' by this step, which this fork cannot use."
        raise RequestError(f"{message} Fork from an earlier step.", 409, param="position")
    run = tools.cautious(replace(run, conversation=run.id), tools.recorded_results(plan, steps))
    await database.in_thread(background.enqueue, run, copied)
    return run


def relatives_of(run: Run) -> list[Run]:
    """Its parent, and the latest forks of either."""
    parents = [run.details["parent"]] if "parent" in run.details else []
    digests = [RunLabel.digest_of(LABEL, each) for each in (run.id, *parents)]
    forks = Run.objects.filter(labels__digest__in=digests, origin=ORIGIN).exclude(pk=run.pk)
    return [*Run.objects.filter(pk__in=parents), *forks[:MOST_RELATIVES]]


def _copies(steps: Sequence[Step], position: int) -> list[Step]:
    while position and _must_be_redone(steps, position):
        position -= 1
    return [replace(step, data=step.data | {"copied": True}) for step in steps[:position]]


def _must_be_redone(steps: Sequence[Step], position: int) -> bool:
    """Whether a fork that began here would inherit something that is not its to inherit.

    That is a failure that ends it, or a call's approval: one that is still asked for, or one that
    was given and would let the call be made a second time.
    """
    last = steps[position - 1]
    if last.type == "error" or last.data.get("kind") in ("chosen", "cancelled"):
        return True
    turns = branches_of(steps[:position])[0].turns
    if not turns:
        return False
    in_the_end = branches_of(steps)[0].turns[len(turns) - 1].calls
    return any(
        call.awaiting or ((call.started or call.approval) and later.result is None)
        for call, later in zip(turns[-1].calls, in_the_end, strict=False)
        if call.result is None
    )


def _thinking(plan: Plan, asked: Json, copied: Sequence[Step]) -> Json:
    """The parent's settings, less those that would overrule what the fork asks for."""
    kept = asdict(plan.thinking)
    if plan.thinking.is_off and asked.keys() & {"enabled", "effort", "budget_tokens", "mode"}:
        kept |= {"enabled": True, "mode": "auto", "effort": "medium", "budget_tokens": None}
    if "effort" in asked:
        kept["budget_tokens"] = None
    if asked.get("samples", kept["samples"]) != kept["samples"] and any(s.branch for s in copied):
        message = "The samples have begun by this step. To change their number, fork earlier."
        raise RequestError(message, param="thinking.samples")
    return kept | asked


def with_message(messages: Sequence[Message], text: str) -> Sequence[Message]:
    """The history with this text, if there is any, in its last user message."""
    if not text:
        return messages
    at = max((index for index, each in enumerate(messages) if each["role"] == "user"), default=None)
    if at is None:
        raise RequestError("This run has no user message to replace.", param="message")
    content = messages[at]["content"]
    media = [part for part in content if part["type"] != "text"] if type(content) is list else []
    edited = [{"type": "text", "text": text}, *media] if media else text
    return [*messages[:at], messages[at] | {"content": edited}, *messages[at + 1 :]]
