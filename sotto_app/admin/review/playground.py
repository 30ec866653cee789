"""The playground. The page holds the conversation, and sends all of it with each turn."""

import json
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import replace
from typing import Any
from uuid import UUID

from django import forms
from django.db import connection
from django.http import HttpRequest, HttpResponse, JsonResponse, StreamingHttpResponse
from django.shortcuts import get_object_or_404
from django.template.loader import render_to_string
from django.urls import reverse
from django.views.decorators.http import require_POST

from sotto_app.admin.pages import admin_route, get_caller, render_page
from sotto_app.admin.review import fields
from sotto_app.admin.review.runs import list_visible_runs
from sotto_app.admin.scoping import ScopedForm, make_team_choice, narrow
from sotto_app.api.bodies import get_request_limits, parse_body
from sotto_app.core.dialects.client.chat import read_messages
from sotto_app.core.errors import RequestError, SottoError
from sotto_app.core.messages import Message
from sotto_app.core.outcome import AnswerDelta, Done, Event, ThinkingDelta
from sotto_app.core.plan import PlannedRun, RunRequest
from sotto_app.models import Run, Team
from sotto_app.services.access.keys import Caller
from sotto_app.services.platform import database
from sotto_app.services.review.timeline import describe_tool_calls
from sotto_app.services.runs import execution
from sotto_app.services.runs.forks import extract_answer
from sotto_app.services.runs.planning import plan_run
from sotto_app.services.traces.serialization import load_plan_without_history, load_steps


class TurnForm(ScopedForm, forms.Form):
    model = fields.make_model_field(initial=fields.get_default_model)
    effort = fields.make_choice_field([("", "The model's usual"), *fields.EFFORT_CHOICES])
    skills = fields.make_choice_field(
        [("", "Those that match"), ("named", "Only those named below")]
    )
    named = fields.make_multiple_choice_field(fields.list_skill_versions, label="Named skills")
    tools = fields.make_multiple_choice_field(
        fields.list_tool_choices, help_text="These are really called."
    )
    system = fields.TextField(required=False, label="System prompt")
    team = make_team_choice(help_text="Its members see the run, and its skills can fire.")
    messages = forms.CharField(widget=forms.HiddenInput)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fields["team"].required = False
        if not narrow(Team.objects.all()).exists():
            del self.fields["team"]

    def clean_messages(self) -> list[Message]:
        try:
            messages = parse_body(self.cleaned_data["messages"].encode())
            return read_messages(
                messages if isinstance(messages, list) else [], get_request_limits()
            )
        except RequestError as error:
            raise forms.ValidationError(str(error)) from None

    def to_request(self, username: str) -> RunRequest:
        data = self.cleaned_data
        system = [{"role": "system", "content": data["system"]}] if data["system"] else []
        return RunRequest(
            "playground",
            data["model"],
            system + data["messages"],
            thinking={"effort": data["effort"]} if data["effort"] else {},
            streamed=True,
            skills=data["named"] if data["named"] or data["skills"] else None,
            server_tools=data["tools"],
            end_user=username,
        )


def show_playground(request: HttpRequest) -> HttpResponse:
    named = request.GET.getlist("skill")
    form = TurnForm(initial={"skills": "named", "named": named} if named else None)
    return render_page(request, "review/playground", "Playground", form=form)


@require_POST
def run_turn(request: HttpRequest) -> HttpResponse | StreamingHttpResponse:
    """Stream JSON lines: `run`, then `thinking` and `answer` as they come, then `html`."""
    form = TurnForm(request.POST)
    if not form.is_valid():
        faults = (f"{form[name].label}: {errors[0]}" for name, errors in form.errors.items())
        return JsonResponse({"error": " ".join(faults)}, status=400)
    caller = get_caller(request)
    if team := form.cleaned_data.get("team"):
        caller = replace(caller, team_id=team.pk)
    connection.close()  # This thread lives as long as the stream, and needs the database no more.
    lines = _stream_turn(form.to_request(request.user.get_username()), caller)
    headers = {"X-Accel-Buffering": "no"}
    return StreamingHttpResponse(lines, content_type="application/x-ndjson", headers=headers)


async def _stream_turn(asked: RunRequest, caller: Caller) -> AsyncIterator[str]:
    try:
        await execution.check_capacity()
        run = await plan_run(asked, caller)
        yield _encode_line(run=reverse("admin:sotto_app_run_change", args=[run.id]))
        async with aclosing(execution.execute_run(run, caller)) as batches:
            async for events in batches:
                yield "".join([await _encode_event(run, event) for event in events])
    except SottoError as error:
        yield _encode_line(error=str(error))


async def _encode_event(run: PlannedRun, event: Event) -> str:
    match event:
        case ThinkingDelta(text):
            return _encode_line(thinking=text)
        case AnswerDelta(text):
            return _encode_line(answer=text)
        case Done(outcome) if outcome.problem:
            return _encode_line(error=outcome.problem.message)
        case Done():
            return _encode_line(**await database.in_thread(_load_turn, run.id))
    return ""


def show_turn(request: HttpRequest, id: UUID) -> JsonResponse:
    """Return the last line of a turn again, for a page whose run paused for approval."""
    own = {"origin": "playground", "end_user": request.user.get_username()}
    return JsonResponse(_describe_turn(get_object_or_404(list_visible_runs(request), id=id, **own)))


def _load_turn(id: UUID) -> dict[str, str]:
    return _describe_turn(Run.objects.get(id=id))


def _describe_turn(run: Run) -> dict[str, str]:
    if run.status in (Run.Status.FAILED, Run.Status.CANCELLED):
        return {"error": run.error or "The run was cancelled."}
    plan, steps = load_plan_without_history(run), load_steps(run)
    answer = extract_answer(run, steps)
    context = {
        "run": run,
        "skills": plan.skills.fired,
        "calls": describe_tool_calls(steps),
        "answer": answer,
    }
    html = render_to_string("sotto/review/playground_turn.html", context)
    if run.status in Run.UNFINISHED:
        return {"html": html, "follow": reverse("playground:outcome", args=[run.id])}
    return {"html": html, "reply": answer}


def _encode_line(**said: str) -> str:
    return json.dumps(said) + "\n"


# The playground has no model, so the admin site does not route it.
app_name = "playground"
urlpatterns = [
    admin_route("", show_playground, "page", "add_run"),
    admin_route("turn/", run_turn, "turn", "add_run"),
    admin_route("turn/<run:id>/", show_turn, "outcome", "add_run"),
]
