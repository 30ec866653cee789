"""Trying a request, and turning a wrong result into an example or a counter-example."""

from typing import Any
from uuid import UUID

from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404

from sotto_app.admin.skills.editor import base_of
from sotto_app.admin.skills.form import SkillForm
from sotto_app.admin.skills.pages import author_of, fragment, log, page, require
from sotto_app.core.messages import last_user_text
from sotto_app.models import Run, Skill, SkillVersion
from sotto_app.models.fields import storable
from sotto_app.services.runs.storage.plans import messages_of
from sotto_app.services.skills import editing
from sotto_app.services.skills.checks import Invalid, findings_for
from sotto_app.services.skills.trials import Trial, matcher_status, try_request
from sotto_app.skills.matching.pieces import both_ends
from sotto_app.skills.rules import Finding

_UNNAMED = "this skill"


def trial(request: HttpRequest, pk: int | None = None) -> HttpResponse:
    """The editor sends its form along, and what is in that stands in for the saved skill."""
    require(request, "view")
    if request.method != "POST":
        return page(request, "try", "Try a request", status=matcher_status())
    text = storable(request.POST.get("text", ""))
    skill = Skill.objects.filter(pk=pk or 0).first()
    edited = _edited(request, skill)
    context: dict[str, Any] = {"text": text}
    try:
        if lesson := request.POST.get("lesson"):
            context |= _teach(request, lesson, text, skill, edited)
        result = _try(text, skill, edited, context.get("taught", ""))
    except (Invalid, editing.Conflict) as error:
        return fragment(request, "trial", error=error)
    stored = Skill.objects.select_related("current").in_bulk(
        [match.skill.name for match in result.matches], field_name="name"
    )
    rows = [
        {
            "match": match,
            "skill": stored.get(match.skill.name),
            "is_edited": edited and match.skill.name == edited.name,
        }
        for match in result.matches
    ]
    fired = [match.skill.name for match in result.matches if match.fired]
    as_if = edited and not _is_live(edited, skill)
    return fragment(request, "trial", rows=rows, fired=fired, as_if=as_if, **context)


def trial_of_run(request: HttpRequest, id: UUID) -> HttpResponse:
    """A run's last user message, tried on the skills as they are now."""
    require(request, "view")
    text = storable(both_ends(last_user_text(messages_of(get_object_or_404(Run, id=id)))))
    return page(request, "try", "Try a request", text=text, status=matcher_status())


def _edited(request: HttpRequest, skill: Skill | None) -> SkillVersion | None:
    if "based_on" not in request.POST:
        return None
    base = base_of(request, skill)
    changes = SkillForm(base, request.POST).changes()
    return editing.proposed(base, changes | {"name": changes.get("name") or _UNNAMED})


def _teach(
    request: HttpRequest, lesson: str, text: str, skill: Skill | None, edited: SkillVersion | None
) -> dict[str, Any]:
    """`lesson` is `+name` for an example, or `-name` for a counter-example."""
    should_fire, name = lesson.startswith("+"), storable(lesson[1:])
    outcome: dict[str, Any] = {"taught": name, "should_fire": should_fire}
    if edited and name == edited.name:
        target, lists = skill, editing.taught(edited, text, should_fire=should_fire)
        edited.examples, edited.counter_examples = lists["examples"], lists["counter_examples"]
        outcome["fields"] = {
            field: SkillForm.base_fields[field].prepare_value(lists[field]) for field in lists
        }
    elif not (target := Skill.objects.filter(name=name).first()):
        raise editing.Conflict(f"The skill {name} has been deleted or renamed.")
    if target:
        require(request, "change")
        was_newest = target is skill and base_of(request, skill) == target.newest
        outcome["saved"] = editing.teach(target, text, author_of(request), should_fire=should_fire)
        log(request, outcome["saved"])
        target.refresh_from_db()
        if was_newest:
            outcome["fields"]["based_on"] = target.newest.pk
    return outcome


def _try(text: str, skill: Skill | None, edited: SkillVersion | None, taught: str) -> Trial:
    if not text.strip():
        raise Invalid(Finding("text", "Type a request, as a user would write it."))
    if edited is None or _is_live(edited, skill):
        return try_request(text, include=[taught, str(skill or "")])
    findings = findings_for(edited, skill.newest if skill else None)
    if broken := [f for f in findings if not f.advice and f.field != "name"]:
        raise Invalid(*broken)
    return try_request(text, include=[taught], unsaved=edited, replacing=str(skill or ""))


def _is_live(edited: SkillVersion, skill: Skill | None) -> bool:
    """Whether requests get just what the form holds."""
    if skill is None or skill.in_force.draft or not edited.enabled:
        return False
    return edited.content == skill.in_force.content
