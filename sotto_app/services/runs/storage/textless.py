"""Runs of a key that keeps no text: what is left of them, and erasing the rest.

Everything here lists what stays, so a field that is added later is dropped by default.
"""

from dataclasses import replace

from sotto_app.core.equipment import SkillChoice
from sotto_app.core.messages import Json
from sotto_app.core.plan import Plan, tool_name
from sotto_app.core.steps import Step
from sotto_app.models import Run, Setup, StoredStep
from sotto_app.services.runs.storage import plans
from sotto_app.services.runs.storage.orphans import delete_unreached

NOT_KEPT = "The key keeps no text, so this is not stored."
_STEP_DATA = ("purpose", "upstream", "model", "provider", "usage", "finish", "kind", "code", "by")
_DETAILS = ("summary", "opening")


def _figures(data: Json, also: tuple[str, ...] = ()) -> Json:
    return {
        name: value
        for name, value in data.items()
        if name in also or value is None or isinstance(value, int | float)
    }


def bare_step(step: Step) -> Step:
    data = _figures(step.data, _STEP_DATA) | ({"arguments": ""} if "arguments" in step.data else {})
    return replace(step, text=NOT_KEPT if step.type in ("error", "notice") else "", data=data)


def bare_details(details: Json) -> Json:
    emptied: Json = {name: {} for name, value in details.items() if name == "echoed"}
    return _figures(details, _DETAILS) | emptied | {"has_instructions": False}


def bare(plan: Plan) -> Plan:
    """Skills and server-side tools are the team's own text. Why a skill fired quotes the user."""
    own = plan.client_tools
    named = ({"type": "function", "function": {"name": tool_name(tool)}} for tool in own)
    return replace(
        plan,
        messages=(),
        parameters=_figures(plan.parameters),
        skills=SkillChoice(tuple(replace(skill, reason=NOT_KEPT) for skill in plan.skills.fired)),
        tools=(*named, *plan.tools[len(own) :]),
        recorded=(),
    )


def erase(run: Run) -> None:
    """For a run that was stored with its text, to be resumed. It shares no row with another."""
    plan, last_message = bare(plans.bare_plan(run)), run.last_message_id
    Setup.objects.filter(pk=run.setup_id).update(body=plans.shared_part(plan))
    Run.objects.filter(pk=run.pk).update(
        plan=plans.own_part(plan),
        details=bare_details(run.details),
        summary="",
        error=run.error and NOT_KEPT,
        last_message=None,
    )
    for row in StoredStep.objects.filter(run=run):
        row.body = plans.step_body(bare_step(row.as_step()))
        row.save(update_fields=["body"])
    delete_unreached([last_message], [])
