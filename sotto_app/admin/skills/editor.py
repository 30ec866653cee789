"""The page on which a skill is written."""

from typing import Any

from django.contrib import messages
from django.contrib.admin.models import ADDITION, CHANGE
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import redirect
from django.views.decorators.http import require_POST

from sotto_app.admin.skills.differences import differences
from sotto_app.admin.skills.form import SkillForm
from sotto_app.admin.skills.pages import author_of, log, page, permissions, require
from sotto_app.core.tokens import estimate_tokens
from sotto_app.models import Skill, SkillVersion
from sotto_app.services.skills import editing
from sotto_app.services.skills.checks import Invalid, findings_for
from sotto_app.services.skills.merging import Clash, save_edit
from sotto_app.services.skills.reading import as_skill
from sotto_app.services.skills.shelf import lacks_memory
from sotto_app.services.skills.trials import matcher_status, rivalries
from sotto_app.templatetags.sotto import markdown


def show(request: HttpRequest, skill: Skill | None) -> HttpResponse:
    base = skill.newest if skill else SkillVersion()
    return _page(request, skill, SkillForm(base), base)


def save(request: HttpRequest, skill: Skill | None) -> HttpResponse:
    base = base_of(request, skill)
    form = SkillForm(base, request.POST, request.FILES.getlist("upload"))
    if not form.is_valid():
        return _page(request, skill, form, base)
    author, draft = author_of(request), "_draft" in request.POST
    try:
        if skill:
            saved = save_edit(skill, base, form.changes(), author, draft=draft)
        else:
            saved = editing.create(form.changes(), author, draft=draft)
    except Invalid as invalid:
        form.refuse(invalid)
        return _page(request, skill, form, base)
    except Clash as clash:
        changed = differences(clash.theirs, clash.merged)
        return _page(request, skill, SkillForm(clash.merged), clash.theirs, clash=changed)
    except editing.Conflict:
        return save_deleted(request)
    log(request, saved, CHANGE if skill else ADDITION)
    _report(request, saved.newest, merged=skill.newest if skill and skill.newest != base else None)
    if draft or "_continue" in request.POST:
        return redirect("admin:sotto_app_skill_change", saved.pk)
    return redirect("admin:sotto_app_skill_changelist")


def save_deleted(request: HttpRequest) -> HttpResponse:
    """The skill went while it was being edited. The text is offered as a new skill."""
    base = base_of(request, None)
    form = SkillForm(base, request.POST, request.FILES.getlist("upload"))
    form.add_error(None, "Someone deleted this skill while you edited it. Save to add it again.")
    return _page(request, None, form, base)


def base_of(request: HttpRequest, skill: Skill | None) -> SkillVersion:
    """The version that the form was filled from."""
    given = request.POST.get("based_on", "")
    pk = int(given) if given.isdecimal() and len(given) < 19 else 0
    found = SkillVersion.objects.filter(pk=pk, skill=skill).first()
    return found or (skill.newest if skill else SkillVersion())


@require_POST
def preview(request: HttpRequest) -> HttpResponse:
    require(request, "view")
    body = request.POST.get("body", "")
    return JsonResponse({"html": markdown(body), "size": _size(body)})


def _report(request: HttpRequest, version: SkillVersion, merged: SkillVersion | None) -> None:
    if version.draft:
        outcome = f"Saved {version} as a draft. Requests do not get it until you publish it."
    elif version.enabled:
        outcome = f"Saved {version.name} as version {version.number}. The next request gets it."
    else:
        outcome = f"Saved {version.name} as version {version.number}. It is switched off."
    messages.success(request, outcome)
    if merged:
        by = f" by {merged.author}" if merged.author else ""
        messages.info(request, f"Version {merged.number}{by} came first. Its changes are kept.")
    for warning in (*(f.message for f in findings_for(version, version)), *rivalries(version)):
        messages.warning(request, warning)


def _page(
    request: HttpRequest, skill: Skill | None, form: SkillForm, base: SkillVersion, **context: Any
) -> HttpResponse:
    return page(
        request,
        "editor",
        skill.name if skill else "Add skill",
        original=skill,
        form=form,
        base=base,
        editable=permissions(request)["change" if skill else "add"],
        size=_size(form["body"].value() or ""),
        lacks_memory=lacks_memory(as_skill(base)),
        status=matcher_status(),
        **context,
    )


def _size(body: str) -> str:
    return f"About {estimate_tokens(body):,} tokens"
