"""Which team's skill a page is for, and moving a skill to another team."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect

from sotto_app.admin.pages import get_caller
from sotto_app.admin.scoping import ScopedForm, make_team_choice, narrow
from sotto_app.admin.skills.forms import parse_id, render_skill_page, require
from sotto_app.models import Skill
from sotto_app.services.access.visibility import works_in
from sotto_app.skills.bundle import Bundle
from sotto_app.skills.skill import Problem


def open_skill(request: HttpRequest, **lookup: int) -> Skill:
    """Return a skill that the person sees. One that is not their team's is read-only from here."""
    skill = get_object_or_404(narrow(Skill.with_deleted.all()), **lookup)
    vars(request)["skill_is_read_only"] = not works_in(get_caller(request), skill.team_id)
    return skill


def guard_route(address: str, view: Callable[..., Any]) -> Callable[..., Any]:
    """Make a view whose address has the `pk` of a skill, or of a version, open that skill first."""

    @wraps(view)
    def guarded(request: HttpRequest, **parts: Any) -> Any:
        if "pk" in parts:
            lookup = "versions" if address.startswith("versions/") else "pk"
            open_skill(request, **{lookup: parse_id(str(parts["pk"]))})
        return view(request, **parts)

    return guarded


def refuse_others_skills(request: HttpRequest, bundle: Bundle) -> Bundle:
    """Leave out of an import the skills that would replace a skill the person may not change."""
    caller, stored = get_caller(request), Skill.objects.values_list("name", "team")
    taken = {name for name, team_id in stored if not works_in(caller, team_id)}
    message = "A skill that is not your team's has this name. Choose another."
    refused = [
        Problem(bundle.paths[skill.name], message, refused=True)
        for skill in bundle.skills
        if skill.name in taken
    ]
    kept = [skill for skill in bundle.skills if skill.name not in taken]
    return replace(bundle, skills=kept, problems=[*bundle.problems, *refused])


class MoveForm(ScopedForm, forms.Form):
    team = make_team_choice(
        empty_label="Everyone", help_text="Only its members see it, and only its keys get it."
    )


def move_skill(request: HttpRequest, pk: int) -> HttpResponse:
    require(request, "change")
    skill = open_skill(request, pk=pk)
    form = MoveForm(request.POST if request.method == "POST" else None)
    form.initial["team"] = skill.team_id
    if form.is_valid():
        # Otherwise an author could move it out, publish it alone, and move it back.
        if skill.needs_second_person and not request.user.is_superuser:
            form.add_error("team", f"{skill.team} reviews its skills, so a superuser moves them.")
        else:
            skill.team = form.cleaned_data["team"]
            skill.save(update_fields=["team"])
            messages.success(request, f"{skill} now belongs to {skill.team or 'everyone'}.")
            return redirect("admin:sotto_app_skill_change", pk)
    return render_skill_page(request, "team", f"Move {skill}", original=skill, form=form)
