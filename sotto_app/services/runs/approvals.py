"""A person's decision on a tool call that a run is paused for."""

from collections.abc import Sequence
from uuid import UUID

from django.db import transaction

from sotto_app.core.errors import RequestError
from sotto_app.core.messages import parse_json
from sotto_app.core.steps import Step, approval
from sotto_app.core.turns import Call, branches_of
from sotto_app.models import Run
from sotto_app.services.runs import leases
from sotto_app.services.runs.storage.plans import steps_of


def waiting_calls(steps: Sequence[Step]) -> list[Call]:
    """The calls that still need a decision."""
    turns = branches_of(steps)[0].turns
    return [call for call in turns[-1].calls if call.awaiting] if turns else []


@transaction.atomic
def decide_call(
    run_id: UUID,
    call_id: str | None,
    *,
    approved: bool,
    by: str,
    note: str = "",
    arguments: str = "",
    position: int | None = None,
) -> str:
    """Approve a call, with other `arguments` (JSON text) if given, or reject it.

    The model is shown a rejection's `note`. `call_id` may be None where only one call waits.
    Some models reuse their calls' ids, so the `position` of the call's step is the surer name.
    Returns the run's status: it is queued again once no call waits. Raises RequestError.
    """
    run = leases.locked(run_id)
    if run is None:
        raise RequestError(f"There is no run {run_id}.", 404)
    if run.status != Run.Status.AWAITING_APPROVAL:
        raise RequestError(f"This run is not awaiting approval: it is {run.status}.", 409)
    waiting = waiting_calls(steps_of(run))
    call = _pick(waiting, call_id, position)
    if not approved:
        arguments = ""
    if arguments and not isinstance(parse_json(arguments), dict):
        raise RequestError("The arguments must be a JSON object.", param="arguments")
    step = approval(call.id, call.name, approved=approved, by=by, note=note, arguments=arguments)
    leases.append(run, [step])
    if len(waiting) == 1:
        leases.requeue(run)
    return run.status


def _pick(waiting: list[Call], call_id: str | None, position: int | None) -> Call:
    matches = [c for c in waiting if call_id in (None, c.id) and position in (None, c.position)]
    if len(matches) == 1:
        return matches[0]
    listed = ", ".join(f"{call.id} ({call.name})" for call in waiting)
    if matches:
        raise RequestError(f"Several calls wait, so name one: {listed}.", param="call_id")
    raise RequestError(f"That call is not waiting. These are: {listed}.", 409, param="call_id")
