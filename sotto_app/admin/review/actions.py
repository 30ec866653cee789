"""What a reviewer can do to a run: rate it, decide on a call that waits, or cancel it."""

from typing import cast
from uuid import UUID

from django import forms
from django.contrib import messages
from django.contrib.auth.models import User
from django.http import HttpRequest, HttpResponse, HttpResponseBadRequest
from django.shortcuts import get_object_or_404
from django.views.decorators.http import require_POST

from sotto_app.admin.review.run_list import to_run
from sotto_app.core.errors import RequestError
from sotto_app.core.messages import canonical_arguments
from sotto_app.models import Rating, Run
from sotto_app.models.fields import storable
from sotto_app.services.review import ratings
from sotto_app.services.runs import approvals, background
from sotto_app.services.runs.storage.plans import steps_of


class RatingForm(forms.Form):
    score = forms.TypedChoiceField(
        choices=Rating.Score, coerce=int, empty_value=None, required=False
    )
    note = forms.CharField(max_length=ratings.LONGEST_NOTE, required=False)


@require_POST
def rate(request: HttpRequest, id: UUID) -> HttpResponse:
    run = get_object_or_404(Run, id=id)
    note = storable(request.POST.get("note", "")).replace("\r\n", "\n")
    form = RatingForm({"score": request.POST.get("score"), "note": note})
    if not form.is_valid():
        return HttpResponseBadRequest(form.errors.as_text(), content_type="text/plain")
    ratings.rate(run, cast(User, request.user), **form.cleaned_data)
    return to_run(request, id) if request.accepts("text/html") else HttpResponse(status=204)


@require_POST
def decide(request: HttpRequest, id: UUID) -> HttpResponse:
    run, given = get_object_or_404(Run, id=id), request.POST
    # By position, since a call's id is the model's text and may not survive a form.
    waiting = {str(call.position): call for call in approvals.waiting_calls(steps_of(run))}
    call, approved = waiting.get(given.get("position", "")), given.get("decision") == "approve"
    arguments = given.get("arguments", "")
    try:
        if call is None:
            raise RequestError("That call has been decided on already.")
        shown = canonical_arguments(storable(call.arguments))
        approvals.decide_call(
            id,
            call.id,
            approved=approved,
            by=request.user.get_username(),
            note=given.get("note", ""),
            arguments="" if canonical_arguments(arguments) == shown else arguments,
            position=call.position,
        )
        messages.success(request, f"The call is {'approved' if approved else 'rejected'}.")
    except RequestError as error:
        messages.error(request, str(error))
    return to_run(request, id)


@require_POST
def cancel(request: HttpRequest, id: UUID) -> HttpResponse:
    run = get_object_or_404(Run, id=id)
    if background.cancel(run.id, request.user.get_username()) != Run.Status.CANCELLED:
        messages.warning(request, "The run had already ended.")
    return to_run(request, id)
