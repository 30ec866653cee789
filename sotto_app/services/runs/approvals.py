"""A person's decision on a tool call that a run is paused for."""

import json
from collections.abc import Sequence
from uuid import UUID

from django.contrib.auth.models import User
from django.db import transaction

from sotto_app.core.errors import RequestError
from sotto_app.core.steps import ApprovalStep, Step
from sotto_app.core.turns import Call, read_branches
from sotto_app.models import Run
from sotto_app.services.access import audit
from sotto_app.services.access.budgets import find_spent_budget
from sotto_app.services.access.keys import revoked_keys
from sotto_app.services.access.visibility import build_caller, get_team_id, works_in
from sotto_app.services.runs import background
from sotto_app.services.tools.registry import tool_registry
from sotto_app.services.traces.serialization import load_plan_without_history, load_steps
from sotto_app.tools.running import parse_arguments
from sotto_app.tools.schemas import validate_arguments
from sotto_app.tools.tool import ToolError


def find_waiting_calls(steps: Sequence[Step]) -> list[Call]:
    """Return the calls that still need a decision."""
    turns = read_branches(steps)[0].turns
    if not turns:
        return []
    return [call for call in turns[-1].calls if call.awaiting]


@transaction.atomic
def decide_call(
    run_id: UUID,
    call_id: str | None,
    *,
    approved: bool,
    by: str,
    note: str = "",
    arguments: str | None = None,
    position: int | None = None,
    user_id: int | None = None,
) -> str:
    """Approve a call, with other `arguments` (JSON text) if given, or reject it.

    The model is shown a rejection's `note`. `call_id` may be None where only one call waits.
    Some models reuse ids, and then only the `position` of the call's step tells it from a repeat.
    Return the run's status, which is queued again once no call waits, or raise RequestError.
    """
    run = background.lock_run(run_id)
    if run.status != Run.Status.AWAITING_APPROVAL:
        raise RequestError(f"This run is not awaiting approval: it is {run.status}.", 409)
    steps = load_steps(run)
    waiting = find_waiting_calls(steps)
    call = _pick_call(waiting, call_id, position)
    if call_id and position is None and _was_id_decided(steps[: call.position], call_id):
        message = (
            f"An earlier call with the id {call_id} has been decided. "
            f"To decide the call that waits now, send its position, {call.position}."
        )
        raise RequestError(message, 409, param="position")
    if approved:
        if reason := explain_unapprovable(run, user_id):
            raise RequestError(reason, 409)
        _check_arguments(run, call, arguments)
    else:
        arguments = None
    step = ApprovalStep(
        name=call.name,
        call_id=call.id,
        approved=approved,
        by=by,
        text=note,
        arguments=arguments or "",
    )
    background.append_steps(run, [step])
    edit = {"arguments": [audit.HIDDEN, audit.HIDDEN]} if arguments else {}
    audit.record(
        "approved" if approved else "rejected", f"call to {call.name} in run {run.id}", edit
    )
    if len(waiting) == 1:
        background.requeue(run)
    return run.status


def _was_id_decided(steps: Sequence[Step], call_id: str) -> bool:
    return any(isinstance(s, ApprovalStep) and s.call_id == call_id and not s.copied for s in steps)


def explain_unapprovable(run: Run, user_id: int | None) -> str | None:
    """Return why a person, or a key's owner, cannot approve the run's calls now."""
    if run.key_id in revoked_keys.now():
        return "This run's API key is revoked or suspended, so its calls cannot be approved."
    if spent := find_spent_budget(run.key_id):
        return f"The run could not go on after this call, so it cannot be approved yet. {spent}"
    starter_id = run.key.owner_id if run.key else run.started_by_id
    if user_id and user_id == starter_id and _has_other_approver(run, user_id):
        return "You started this run, so someone else must approve its calls."
    return None


def _has_other_approver(run: Run, user_id: int) -> bool:
    others = User.objects.with_perm("sotto_app.change_run").filter(is_staff=True)
    return any(
        user.has_perm("sotto_app.view_run") and works_in(build_caller(user), get_team_id(run))
        for user in others.exclude(pk=user_id)
    )


def _check_arguments(run: Run, call: Call, edited: str | None) -> None:
    """Raise RequestError if the tool would refuse the arguments, which would waste the approval."""
    if edited is not None:
        try:
            is_object = isinstance(json.loads(edited), dict)
        except (ValueError, RecursionError) as error:
            message = f"The arguments are not valid JSON. {error}"
            raise RequestError(message, param="arguments") from None
        if not is_object:
            raise RequestError("The arguments must be a JSON object.", param="arguments")
    spec = load_plan_without_history(run).get_server_tool(call.name)
    if tool := tool_registry.now().find_planned(spec):
        spec = tool.spec
    if spec is None:
        return
    try:
        parsed = parse_arguments(edited or call.arguments, may_be_cut_off=spec.read_only)
        validate_arguments(parsed, spec.parameters)
    except ToolError as error:
        raise RequestError(str(error), param="arguments") from None


def _pick_call(waiting: list[Call], call_id: str | None, position: int | None) -> Call:
    matches = [c for c in waiting if call_id in (None, c.id) and position in (None, c.position)]
    if len(matches) == 1:
        return matches[0]
    listed = ", ".join(f"{call.id} ({call.name})" for call in waiting)
    if matches:
        raise RequestError(f"Several calls wait, so name one: {listed}.", param="call_id")
    raise RequestError(f"That call is not waiting. These are: {listed}.", 409, param="call_id")
