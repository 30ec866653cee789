"""A run as JSON, for the management API and for exports."""

from sotto_app.core.messages import Json
from sotto_app.core.steps import Step
from sotto_app.core.usage import Usage
from sotto_app.models import Run

# The rest of a step's data can hold the provider's form of the thinking, or quote a skill.
DATA_WITHOUT_REASONING = frozenset(
    ("purpose", "finish", "usage", "started", "seconds", "failed", "approved", "status", "kind")
)


def steps_as_json(run: Run, hide_reasoning: bool = False) -> list[Json]:
    rows = (row for row in run.steps.all() if not (hide_reasoning and row.type == "thinking"))
    return [_step_as_json(row.position, row.as_step(), hide_reasoning) for row in rows]


def _step_as_json(position: int, step: Step, hide_reasoning: bool) -> Json:
    described = {"position": position, "branch": step.branch, **step.as_dict()}
    data = dict(step.data)
    if step.call_id:
        described["call_id"] = step.call_id
    if "usage" in data:
        data["usage"] = Usage(*data["usage"]).as_openai()
    if hide_reasoning:
        data = {name: value for name, value in data.items() if name in DATA_WITHOUT_REASONING}
        if step.type == "tool_result":
            described["result"] = ""  # A server-side tool may have read a skill's files.
    return described | {"data": data}
