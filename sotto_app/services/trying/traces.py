"""Reading a stored run back, and what it answered."""

from collections.abc import Sequence

from sotto_app.core.actions import Finish
from sotto_app.core.decide import decide
from sotto_app.core.errors import RequestError
from sotto_app.core.plan import Plan
from sotto_app.core.steps import Step
from sotto_app.models import Run
from sotto_app.services.runs.storage.plans import load_run, steps_of


def load_trace(run: Run) -> tuple[Plan, list[Step]]:
    """Raises RequestError."""
    if not run.keeps_text:  # Such a run has its text while it is under way, but not to be copied.
        raise RequestError("This run's text was not stored, so it cannot be tried again.", 409)
    return load_run(run).plan, steps_of(run)


def answer_of(plan: Plan, steps: Sequence[Step]) -> str:
    """Its reply's text, then any calls that it handed to its client. Empty if it has no reply."""
    action = decide(plan, steps)
    if not isinstance(action, Finish) or action.outcome.status != "completed":
        return ""
    choice = action.outcome.choices[0]
    calls = [f"{call.name}({call.arguments})" for call in choice.calls]
    return "\n".join(filter(None, [choice.content, *calls]))
