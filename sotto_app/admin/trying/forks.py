"""Forking a run, and two runs side by side."""

import re
from typing import Any
from uuid import UUID

from asgiref.sync import async_to_sync
from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import reverse

from sotto_app.admin.pages import page
from sotto_app.admin.trying import fields
from sotto_app.core.errors import RequestError, SottoError
from sotto_app.core.messages import last_user_text
from sotto_app.core.plan import Plan
from sotto_app.core.steps import Step
from sotto_app.models import Run
from sotto_app.models.fields import storable
from sotto_app.services.gateway.keys import Caller
from sotto_app.services.trying import comparison, forks, options
from sotto_app.services.trying.traces import load_trace

RUN_ID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}", re.IGNORECASE)


class ForkForm(forms.Form):
    position = fields.choice_field(())
    model = fields.model_field()
    effort = fields.choice_field([("", "As in this run"), *fields.EFFORT_CHOICES])
    skills = fields.choice_field(())
    named = fields.several_field(options.skill_versions, label="Named skills")
    message = fields.TextField(required=False, help_text="The last message from the user.")

    def __init__(self, data: Any, plan: Plan, steps: list[Step], position: str) -> None:
        used = [f"{skill.name}@{skill.version}" for skill in plan.skills.fired]
        self._newest = options.newest_versions(plan.skills.fired)
        skills = [
            ("", f"As in this run ({', '.join(used) or 'none'})"),
            ("auto", "Those that match now"),
            ("named", "Only those named below"),
        ]
        if self._newest != used:
            skills.insert(0, ("newest", f"As they are now ({', '.join(self._newest) or 'none'})"))
        asked = last_user_text(plan.messages)
        initial = {"position": position, "model": plan.model, "skills": skills[0][0]}
        super().__init__(data, initial=initial | {"message": storable(asked)})
        places = [(at, _place(at, step)) for at, step in enumerate(steps)]
        self.fields["position"] = fields.choice_field(
            [(0, "The start"), *places[1:]],
            label="Run again from",
            help_text="All that came before is kept as it was.",
        )
        self.fields["skills"] = fields.choice_field(skills)

    def overrides(self) -> forks.Overrides:
        data = self.cleaned_data
        as_shown = self.fields["message"].to_python(self.initial["message"])
        return forks.Overrides(
            data["model"],
            {"effort": data["effort"]} if data["effort"] else {},
            data["named"] or {"named": [], "newest": self._newest}.get(data["skills"]),
            match_skills=data["skills"] == "auto",
            message="" if data["message"] == as_shown else data["message"],
        )


def _place(position: int, step: Step) -> str:
    what = f"{step.type.replace('_', ' ')} {step.name[:60]}".strip()
    start = " ".join(step.text[:200].split())[:60]
    return storable(f"Step {position}, {what}{': ' if start else ''}{start}")


def fork(request: HttpRequest, id: UUID) -> HttpResponse:
    parent = get_object_or_404(Run, pk=id)
    try:
        plan, steps = load_trace(parent)
    except RequestError as error:
        return _back_to(request, parent, error)
    form = ForkForm(request.POST or None, plan, steps, request.GET.get("position", "0"))
    if form.is_valid():
        position = int(form.cleaned_data["position"] or 0)
        try:
            run = async_to_sync(forks.fork)(parent, position, form.overrides(), Caller())
            return redirect(f"{reverse('trying:compare', args=[id])}?with={run.id}")
        except SottoError as error:
            form.add_error(None, storable(str(error)))
    return page(request, "trying/fork", "Fork a run", form=form, run=parent)


def compare(request: HttpRequest, id: UUID) -> HttpResponse:
    """`with` holds the other run's id, or its page's address. Without it, the page asks."""
    left, given = get_object_or_404(Run, pk=id), request.GET.get("with", "")
    named = RUN_ID.search(given)
    if not (right := named and Run.objects.filter(pk=named[0]).first()):
        context = {"run": left, "given": storable(given), "relatives": forks.relatives_of(left)}
        return page(request, "trying/choose_run", "Compare with another run", **context)
    try:
        compared = comparison.compare(left, right)
    except RequestError as error:
        return _back_to(request, left, error)
    is_live = any(run.status in Run.UNFINISHED for run in (left, right))
    context = {"runs": [left, right], "comparison": compared, "is_live": is_live}
    return page(request, "trying/compare", "Two runs side by side", **context)


def _back_to(request: HttpRequest, run: Run, error: RequestError) -> HttpResponse:
    messages.error(request, str(error))
    return redirect("admin:sotto_app_run_change", run.id)
