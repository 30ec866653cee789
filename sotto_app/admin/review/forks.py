"""Forking a run, and two runs side by side."""

import re
from dataclasses import replace
from typing import Any
from uuid import UUID

from asgiref.sync import async_to_sync
from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import reverse

from sotto_app.admin.pages import get_caller, render_page
from sotto_app.admin.review import fields
from sotto_app.admin.review.runs import get_run, list_visible_runs
from sotto_app.core.codec import make_storable
from sotto_app.core.errors import RequestError, SottoError
from sotto_app.core.messages import extract_last_user_text
from sotto_app.core.plan import Plan
from sotto_app.core.steps import Step, ToolStep
from sotto_app.models import Run
from sotto_app.services.access.visibility import get_team_id
from sotto_app.services.review import comparison, timeline
from sotto_app.services.review.search import load_in_order
from sotto_app.services.runs import forks
from sotto_app.services.runs.forks import load_trace

RUN_ID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}", re.IGNORECASE)


class ForkForm(forms.Form):
    position = fields.make_choice_field(())
    model = fields.make_model_field()
    effort = fields.make_choice_field([("", "As in this run"), *fields.EFFORT_CHOICES])
    skills = fields.make_choice_field(())
    named = fields.make_multiple_choice_field(fields.list_skill_versions, label="Named skills")
    message = fields.TextField(required=False, help_text="The last message from the user.")

    def __init__(self, data: Any, plan: Plan, steps: list[Step], position: str) -> None:
        used = [f"{skill.name}@{skill.version}" for skill in plan.skills.fired]
        self._newest = fields.find_newest_versions(plan.skills.fired)
        skills = [
            ("", f"As in this run ({', '.join(used) or 'none'})"),
            ("auto", "Those that match now"),
            ("named", "Only those named below"),
        ]
        if self._newest != used:
            skills.insert(0, ("newest", f"As they are now ({', '.join(self._newest) or 'none'})"))
        asked = extract_last_user_text(plan.messages)
        initial = {"position": position, "model": plan.model, "skills": skills[0][0]}
        super().__init__(data, initial=initial | {"message": make_storable(asked)})
        places = [(at, _label_step(at, step)) for at, step in enumerate(steps)]
        self.fields["position"] = fields.make_choice_field(
            [(0, "The start"), *places[1:]],
            label="Run again from",
            help_text="All that came before is kept as it was.",
        )
        self.fields["skills"] = fields.make_choice_field(skills)

    def to_overrides(self) -> forks.Overrides:
        data = self.cleaned_data
        as_shown = self.fields["message"].to_python(self.initial["message"])
        return forks.Overrides(
            data["model"],
            {"effort": data["effort"]} if data["effort"] else {},
            data["named"] or {"named": [], "newest": self._newest}.get(data["skills"]),
            match_skills=data["skills"] == "auto",
            message="" if data["message"] == as_shown else data["message"],
        )


def _label_step(position: int, step: Step) -> str:
    what = step.type.replace("_", " ")
    if isinstance(step, ToolStep):
        what += f" {step.name[:60]}"
    start = " ".join(step.text[:200].split())[:60]
    return make_storable(f"Step {position}, {what}{': ' if start else ''}{start}")


def fork_run(request: HttpRequest, id: UUID) -> HttpResponse:
    parent = get_run(request, id)
    try:
        plan, steps = load_trace(parent)
    except RequestError as error:
        return _redirect_with_error(request, parent, error)
    form = ForkForm(request.POST or None, plan, steps, request.GET.get("position", "0"))
    if form.is_valid():
        position = int(form.cleaned_data["position"] or 0)
        caller = replace(get_caller(request), team_id=get_team_id(parent))
        try:
            run = async_to_sync(forks.fork)(parent, position, form.to_overrides(), caller)
            return redirect(f"{reverse('admin:sotto_app_run_compare', args=[id])}?with={run.id}")
        except SottoError as error:
            form.add_error(None, make_storable(str(error)))
    settings = timeline.find_effective_settings(parent, steps)
    return render_page(
        request, "review/fork", "Fork a run", form=form, run=parent, settings=settings
    )


def compare_runs(request: HttpRequest, id: UUID) -> HttpResponse:
    """Compare with the run whose id or address is in `with`. Without that, ask for one."""
    left, given = get_run(request, id), request.GET.get("with", "")
    visible, right = list_visible_runs(request), None
    if named := RUN_ID.search(given):
        right = visible.filter(pk=named[0]).first()
    if right is None:
        related = [run.id for run in forks.find_related_runs(left)]
        context = {
            "run": left,
            "given": make_storable(given),
            "relatives": load_in_order(visible, related),
        }
        return render_page(request, "review/choose_run", "Compare with another run", **context)
    try:
        compared = comparison.compare(left, right)
    except RequestError as error:
        return _redirect_with_error(request, left, error)
    is_live = any(run.status in Run.UNFINISHED for run in (left, right))
    context = {"runs": [left, right], "comparison": compared, "is_live": is_live}
    return render_page(request, "review/compare", "Two runs side by side", **context)


def _redirect_with_error(request: HttpRequest, run: Run, error: RequestError) -> HttpResponse:
    messages.error(request, str(error))
    return redirect("admin:sotto_app_run_change", run.id)
