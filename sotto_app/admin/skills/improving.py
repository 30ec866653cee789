"""The pages that start an improvement of a skill, follow it and show its evidence."""

from typing import Any

from django import forms
from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from unfold import widgets

from sotto_app.admin.pages import get_caller
from sotto_app.admin.review import fields
from sotto_app.admin.scoping import narrow
from sotto_app.admin.skills.forms import (
    get_permissions,
    list_differences,
    parse_id,
    render_skill_page,
    require,
)
from sotto_app.admin.skills.teams import open_skill
from sotto_app.core.errors import SottoError
from sotto_app.models import Improvement, Skill, Team
from sotto_app.services.access import audit
from sotto_app.services.access.caps import describe_spending
from sotto_app.services.improvements import jobs
from sotto_app.services.improvements.cases import find_cases
from sotto_app.services.improvements.search import BETTER
from sotto_app.services.operations import retention
from sotto_app.services.skills import editing

MAX_LISTED = 20


class ImprovementForm(forms.Form):
    model = fields.make_model_field(
        label="Model that answers", help_text="It answers each case, before and after an edit."
    )
    proposer = fields.make_model_field(
        label="Model that proposes edits",
        required=False,
        help_text="It is sent some of the cases. Choose a strong one. Empty: the model above.",
    )
    judge = fields.make_model_field(
        label="Model that judges",
        required=False,
        help_text="It checks an answer against a rating's note. Empty: the model that proposes.",
    )
    rounds = forms.IntegerField(
        initial=Improvement.DEFAULT_ROUNDS,
        min_value=1,
        max_value=Improvement.MAX_ROUNDS,
        widget=widgets.UnfoldAdminIntegerFieldWidget,
        help_text="At most. A round groups the failures, and tests an edit for each cause.",
    )
    spending_cap = fields.make_cap_field(
        initial=Improvement.DEFAULT_SPENDING_CAP,
        help_text="US dollars. Empty it for a model with no price, and only the rounds limit it.",
    )


def list_readable(request: HttpRequest, skill: Skill) -> QuerySet[Improvement]:
    """Return the skill's improvements whose runs and cases the person may read."""
    if not request.user.has_perm("sotto_app.view_evaluation"):
        return Improvement.objects.none()
    improvements = narrow(Improvement.objects.filter(skill=skill))
    if request.user.has_perm("sotto_app.view_run"):
        return improvements
    return improvements.filter(reads_runs=False)


def _may_start(request: HttpRequest) -> bool:
    return get_permissions(request)["change"] and request.user.has_perm("sotto_app.add_evaluation")


def start(request: HttpRequest, pk: int) -> HttpResponse:
    """Show what there is to learn from and the earlier improvements, and on POST start one."""
    require(request, "view")
    skill, may_start = open_skill(request, pk=pk), _may_start(request)
    if skill.deleted_at:
        return redirect("admin:sotto_app_skill_change", pk)
    if request.method == "POST" and not may_start:
        raise PermissionDenied
    context: dict[str, Any] = {"improvements": list_readable(request, skill)[:MAX_LISTED]}
    if may_start:
        teams = [] if skill.team_id else list(narrow(Team.objects.all()))
        team_id = skill.team_id or _get_chosen_team(request, teams)
        reads_runs = request.user.has_perm("sotto_app.view_run")
        form = ImprovementForm(request.POST if request.method == "POST" else None)
        if form.is_valid():
            author, user_id = request.user.get_username(), get_caller(request).user_id
            options = jobs.Options(author, user_id, team_id, reads_runs, **form.cleaned_data)
            try:
                return _redirect_to(jobs.start_improvement(skill, options))
            except jobs.UnderWay as refusal:
                if list_readable(request, skill).filter(pk=refusal.improvement.pk).exists():
                    messages.warning(request, f"Nothing new was started. {refusal}")
                    return _redirect_to(refusal.improvement)
                form.add_error(None, str(refusal))
            except SottoError as error:
                form.add_error(None, str(error))
        found = find_cases(skill, team_id, reads_runs)
        form.initial["model"] = found.usual_model
        context |= {"form": form, "found": found, "needs_cases": jobs.NEEDS_CASES}
        context |= {"teams": teams, "team_id": team_id}
    return render_skill_page(request, "improve", f"Improve {skill}", original=skill, **context)


def _get_chosen_team(request: HttpRequest, teams: list[Team]) -> int | None:
    if not (chosen := request.GET.get("team")):
        return None
    if parse_id(chosen) not in [team.pk for team in teams]:
        raise Http404
    return parse_id(chosen)


def _redirect_to(improvement: Improvement) -> HttpResponse:
    return redirect("admin:sotto_app_skill_improvement", improvement.pk)


def show(request: HttpRequest, id: int) -> HttpResponse:
    """Show an improvement's progress or evidence. A POST cancels or deletes it."""
    require(request, "view")
    skill = open_skill(request, improvements=parse_id(str(id)))
    improvement = get_object_or_404(list_readable(request, skill), pk=id)
    if request.method == "POST":
        if not _may_start(request):
            raise PermissionDenied
        if "delete" in request.POST:
            return _delete(request, improvement)
        return _cancel(request, improvement)
    base, draft = improvement.base, improvement.draft
    context: dict[str, Any] = {
        "improvement": improvement,
        "is_proven": improvement.finding == BETTER,
        "may_start": _may_start(request),
        "held_out": improvement.cases.filter(after__isnull=False),
        "runs": improvement.runs.count(),
        "last_error": jobs.find_last_error(improvement),
        "spending": describe_spending(improvement),
    }
    # The note on calls whose cost is unknown would count those that are still under way.
    if improvement.status in (*Improvement.UNFINISHED, Improvement.Status.CANCELLED):
        context["spending"] = context["spending"][:1]
    if draft:
        context["differences"] = list_differences(base, draft)
        context["is_published"] = not draft.draft or draft.derived.filter(draft=False).exists()
    elif improvement.body:
        best = editing.build_version(base, {"body": improvement.body})
        context["differences"] = list_differences(base, best)
    return render_skill_page(request, "improvement", str(improvement), original=skill, **context)


def _cancel(request: HttpRequest, improvement: Improvement) -> HttpResponse:
    if improvement.status in Improvement.UNFINISHED:
        jobs.cancel(improvement)
        audit.record("cancelled", str(improvement))
    else:
        messages.info(request, "It had already ended, so there was nothing to cancel.")
    return _redirect_to(improvement)


def _delete(request: HttpRequest, improvement: Improvement) -> HttpResponse:
    audit.record("deleted", str(improvement))
    messages.success(request, f"Deleted {improvement}, and its runs.")
    retention.delete_improvement(improvement)
    return redirect("admin:sotto_app_skill_improve", improvement.skill_id)
