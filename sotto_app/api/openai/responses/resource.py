"""The response object."""

from time import time

from sotto_app.api.openai.responses.ids import response_id
from sotto_app.api.openai.responses.items import INCOMPLETE
from sotto_app.core.messages import Json
from sotto_app.core.outcome import Outcome
from sotto_app.core.plan import Plan
from sotto_app.core.usage import Usage
from sotto_app.models import Run
from sotto_app.services.runs.planned import PlannedRun

# What a response reports where its request said nothing. The protocol wants every field present.
SAMPLING = {
    "temperature": 1,
    "top_p": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "top_logprobs": 0,
    "parallel_tool_calls": True,
    "user": None,
}
UNSET = {
    **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
    **dict.fromkeys(("previous_response_id", "max_tool_calls")),
    **dict.fromkeys(("prompt_cache_key", "safety_identifier")),
    "background": False,
    "service_tier": "default",
    "tool_choice": "auto",
    "truncation": "disabled",
}


def begun(run: Run | PlannedRun, plan: Plan, instructions: str | None) -> Json:
    """The response before it has any output."""
    parameters = plan.parameters
    effort = "none" if plan.strategy == "off" else plan.thinking.resolved_effort()
    return {
        "id": response_id(run.id),
        "object": "response",
        "created_at": int(run.created_at.timestamp()),
        "status": "in_progress",
        "model": plan.model,
        "output": [],
        "instructions": instructions,
        "max_output_tokens": parameters.get("max_completion_tokens"),
        "metadata": run.metadata,
        "reasoning": {"effort": effort, "summary": run.details["summary"]},
        "store": run.details["store"],
        "text": _text(parameters),
        "tools": [_tool(tool["function"]) for tool in plan.client_tools],
        **{name: parameters.get(name, default) for name, default in SAMPLING.items()},
        **UNSET,
        **run.details["echoed"],
    }


def ended(head: Json, output: list[Json], outcome: Outcome, at: float | None = None) -> Json:
    """A reply that says a call awaits approval is complete, although its run is not."""
    response = head | {"output": output, "usage": _usage(outcome.usage)}
    if problem := outcome.problem:
        usual = "rate_limit_exceeded" if problem.status == 429 else "server_error"
        error = {"code": problem.code or usual, "message": problem.message}
        return response | {"status": "failed", "error": error}
    if outcome.status == "cancelled":
        return response | {"status": "cancelled"}
    if reason := INCOMPLETE.get(outcome.choices[0].finish):
        return response | {"status": "incomplete", "incomplete_details": {"reason": reason}}
    return response | {"status": "completed", "completed_at": int(at or time())}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt,
        "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
        "output_tokens": usage.completion,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": usage.total,
    }


def _tool(function: Json) -> Json:
    return {"type": "function", "description": None, "strict": None, **function}


def _text(parameters: Json) -> Json:
    given = parameters.get("response_format") or {"type": "text"}
    shape = given.get("json_schema")
    form = {"type": given["type"]} | (
        {"description": None, "strict": False} | shape if shape else {}
    )
    verbosity = {"verbosity": parameters["verbosity"]} if "verbosity" in parameters else {}
    return {"format": form, **verbosity}
