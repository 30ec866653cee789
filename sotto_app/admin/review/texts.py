"""Pages that show one text whole: a step, a request's messages, or what was sent upstream."""

from uuid import UUID

from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404

from sotto_app.admin.review.frame import framed
from sotto_app.models import Run
from sotto_app.runtime import codec
from sotto_app.services.review.sent import request_at
from sotto_app.services.review.story import indented
from sotto_app.services.runs.storage.plans import messages_of, steps_of


def messages(request: HttpRequest, id: UUID) -> HttpResponse:
    run = get_object_or_404(Run, id=id)
    text = _as_json(messages_of(run))
    return framed(request, "text", "Every message of the request", run, text=text)


def whole_step(request: HttpRequest, id: UUID, position: int) -> HttpResponse:
    run = get_object_or_404(Run, id=id)
    step = get_object_or_404(run.steps, position=position).as_step()
    title = f"Step {position}: {step.type.replace('_', ' ')}"
    return framed(request, "text", title, run, position=position, text=step.text)


def upstream_request(request: HttpRequest, id: UUID, position: int) -> HttpResponse:
    run = get_object_or_404(Run, id=id)
    steps = steps_of(run)
    if position >= len(steps):
        raise Http404
    text, note = "", "This run did not make that call. If it is a fork, its parent shows it."
    if made := request_at(run, steps, position):
        text = _as_json(made.body)
        note = f"POST {made.path} to the upstream “{steps[position].data['upstream']}”."
    title = f"The request sent at step {position}"
    return framed(request, "text", title, run, position=position, text=text, note=note)


def _as_json(value: object) -> str:
    return indented(codec.dumps(value).decode(), longest=None)
