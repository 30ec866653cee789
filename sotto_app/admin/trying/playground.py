"""The playground. The page holds the conversation, and sends all of it with each turn."""

import json
from collections.abc import AsyncIterator
from contextlib import aclosing

from django import forms
from django.db import connection
from django.http import HttpRequest, HttpResponse, JsonResponse, StreamingHttpResponse
from django.template.loader import render_to_string
from django.urls import reverse
from django.views.decorators.http import require_POST

from sotto_app.admin.pages import page
from sotto_app.admin.trying import fields
from sotto_app.api.bodies import parse_body
from sotto_app.api.openai.chat_request import read_messages
from sotto_app.core.errors import RequestError, SottoError
from sotto_app.core.events import AnswerDelta, Done, Event, ThinkingDelta
from sotto_app.core.messages import Message
from sotto_app.core.outcome import Outcome
from sotto_app.models import Run
from sotto_app.services import database
from sotto_app.services.gateway.keys import Caller
from sotto_app.services.runs import foreground
from sotto_app.services.runs.planned import PlannedRun, RunRequest
from sotto_app.services.runs.planning import plan_run
from sotto_app.services.runs.storage.plans import steps_of
from sotto_app.services.trying import options


class TurnForm(forms.Form):
    model = fields.model_field(initial=options.usual_model)
    effort = fields.choice_field([("", "The model's usual"), *fields.EFFORT_CHOICES])
    skills = fields.choice_field([("", "Those that match"), ("named", "Only those named below")])
    named = fields.several_field(options.skill_versions, label="Named skills")
    tools = fields.several_field(options.tool_names, help_text="These are really called.")
    system = fields.TextField(required=False, label="System prompt")
    messages = forms.CharField(widget=forms.HiddenInput)

    def clean_messages(self) -> list[Message]:
        try:
            messages = parse_body(self.cleaned_data["messages"].encode())
            return read_messages(messages if isinstance(messages, list) else [])
        except RequestError as error:
            raise forms.ValidationError(str(error)) from None

    def request(self, username: str) -> RunRequest:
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


def playground(request: HttpRequest) -> HttpResponse:
    named = request.GET.getlist("skill")
    form = TurnForm(initial={"skills": "named", "named": named} if named else None)
    return page(request, "trying/playground", "Playground", form=form)


@require_POST
def turn(request: HttpRequest) -> HttpResponse | StreamingHttpResponse:
    """One JSON object a line: `run`, then `thinking` and `answer` as they come, then `html`."""
    form = TurnForm(request.POST)
    if not form.is_valid():
        faults = (f"{form[name].label}: {errors[0]}" for name, errors in form.errors.items())
        return JsonResponse({"error": " ".join(faults)}, status=400)
    connection.close()  # This thread lives as long as the stream, and needs the database no more.
    lines = _lines(form.request(request.user.get_username()))
    headers = {"X-Accel-Buffering": "no"}
    return StreamingHttpResponse(lines, content_type="application/x-ndjson", headers=headers)


async def _lines(asked: RunRequest) -> AsyncIterator[str]:
    try:
        await foreground.check_capacity()
        run = await plan_run(asked, Caller())
        yield _line(run=reverse("admin:sotto_app_run_change", args=[run.id]))
        async with aclosing(foreground.run_events(run, Caller())) as batches:
            async for events in batches:
                yield "".join([await _encode(run, event) for event in events])
    except SottoError as error:
        yield _line(error=str(error))


async def _encode(run: PlannedRun, event: Event) -> str:
    match event:
        case ThinkingDelta(text):
            return _line(thinking=text)
        case AnswerDelta(text):
            return _line(answer=text)
        case Done(outcome) if outcome.problem:
            return _line(error=outcome.problem.message)
        case Done(outcome):
            html = await database.in_thread(_finished, run, outcome)
            return _line(html=html, reply=outcome.choices[0].content)
    return ""


def _finished(run: PlannedRun, outcome: Outcome) -> str:
    stored = Run.objects.get(pk=run.id)
    context = {
        "run": stored,
        "skills": run.plan.skills.fired,
        "calls": [step for step in steps_of(stored) if step.type in ("tool_call", "tool_result")],
        "answer": outcome.choices[0].content,
    }
    return render_to_string("sotto/trying/turn.html", context)


def _line(**said: str) -> str:
    return json.dumps(said) + "\n"
