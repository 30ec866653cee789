"""Editing one skill: its live version or its draft, publishing, and trying requests on it."""

from typing import Any
from uuid import UUID

from django.contrib import messages
from django.contrib.admin.models import ADDITION, CHANGE
from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.middleware.csrf import get_token
from django.shortcuts import get_object_or_404, redirect
from django.urls import reverse
from django.views.decorators.http import require_POST

from sotto_app.admin.pages import get_caller
from sotto_app.admin.review.runs import get_run
from sotto_app.admin.scoping import get_current_caller, narrow
from sotto_app.admin.skills.forms import (
    AnswerForm,
    SkillForm,
    get_author,
    get_label,
    get_permissions,
    label_tool,
    list_conflicts,
    list_differences,
    log,
    parse_id,
    render_fragment,
    render_skill_page,
    require,
)
from sotto_app.admin.skills.improving import list_readable
from sotto_app.core.codec import make_storable
from sotto_app.core.messages import estimate_tokens, extract_last_user_text
from sotto_app.models import Skill, SkillVersion
from sotto_app.services.access.visibility import works_in
from sotto_app.services.improvements.jobs import list_quotes
from sotto_app.services.review.scores import load_version_scores
from sotto_app.services.skills import editing
from sotto_app.services.skills.catalog import lacks_memory, to_skill
from sotto_app.services.skills.editing import Clash, Conflict, Deleted, Invalid, check_version
from sotto_app.services.skills.trials import (
    Trial,
    find_competing_skills,
    get_matcher_status,
    try_request,
)
from sotto_app.services.tools.scripts import explain_no_sandbox
from sotto_app.services.traces.serialization import load_messages
from sotto_app.skills.skill import Finding
from sotto_app.skills.words import trim_middle
from sotto_app.templatetags.sotto import markdown

_UNNAMED = "this skill"


def show(request: HttpRequest, skill: Skill | None) -> HttpResponse:
    """Show the draft, or the live version if `?show=live` or if there is no draft."""
    if skill is None:
        return _render_editor(request, None, SkillForm(SkillVersion()), SkillVersion())
    if opened := skill.versions.filter(pk=parse_id(request.GET.get("version", ""))).first():
        merge = editing.preview_publish(skill, opened)
        form, conflicts = SkillForm(merge.version), list_conflicts(skill.live, merge)
        return _render_editor(
            request, skill, form, skill.current, opened=opened, conflicts=conflicts
        )
    base = skill.current
    if skill.draft and request.GET.get("show") != "live":
        base = skill.draft
    conflicts = []
    if base.draft:
        conflicts = list_conflicts(skill.live, editing.preview_publish(skill, base))
    return _render_editor(request, skill, SkillForm(base), base, conflicts=conflicts)


def save(request: HttpRequest, skill: Skill | None) -> HttpResponse:
    """Store the form. Nothing goes live here: the Publish button leads on to `publish`."""
    base = _get_base(request, skill)
    form = SkillForm(base, request.POST, request.FILES.getlist("upload"))
    if not form.is_valid():
        return _render_editor(request, skill, form, base)
    try:
        saved, version = _store(request, skill, base, form.changes())
    except Invalid as invalid:
        form.refuse(invalid)
        return _render_editor(request, skill, form, base)
    except Clash as clash:
        both = list_conflicts(clash.theirs, clash.merge)
        form = SkillForm(clash.merge.version)
        return _render_editor(request, skill, form, clash.theirs, clash=both)
    except Deleted:
        assert skill
        skill.refresh_from_db()
        return _render_editor(request, skill, form, base)
    except Conflict as conflict:
        form.add_error(None, str(conflict))
        return _render_editor(request, skill, form, base)
    if version is None:
        messages.info(request, "Nothing was changed, so nothing was saved.")
        return _redirect_to_editor(saved, "live")
    log(request, saved, f"Saved draft {version.number}.", CHANGE if skill else ADDITION)
    if "_publish" in request.POST:
        return redirect("admin:sotto_app_skill_publish", version.pk)
    messages.success(
        request, f"Saved {version} as a draft. Requests do not get it until you publish it."
    )
    if skill and (theirs := skill.draft or skill.current) != base:
        first = f"Version {theirs.number} by {theirs.saved_by} came first."
        messages.info(request, f"{first} Its changes are kept.")
    for warning in _list_warnings(version):
        messages.warning(request, warning)
    return _redirect_to_editor(saved, "draft")


@transaction.atomic
def _store(
    request: HttpRequest, skill: Skill | None, base: SkillVersion, changes: dict[str, Any]
) -> tuple[Skill, SkillVersion | None]:
    """Return the skill, and the unpublished version that holds the changes, if there are any."""
    author = get_author(request)
    if skill is None:
        skill = editing.create(changes, author, draft=True)
        return skill, skill.draft
    if skill.deleted_at and "undelete" in request.POST:
        require(request, "add")
        skill = editing.undelete(skill, author, name=changes["name"].strip())
    elif not base.draft and not editing.build_version(base, changes).changes_from(base):
        return skill, None
    if (
        "_publish" in request.POST
        and request.POST.get("editing") == "live"
        and not skill.needs_second_person
    ):
        return skill, editing.stage(skill, base, changes, author)
    skill = editing.save_draft(skill, base, changes, author)
    return skill, skill.draft


def publish(request: HttpRequest, pk: int) -> HttpResponse:
    """Show what publishing a version would change, and on POST publish it."""
    version = get_object_or_404(SkillVersion, pk=pk)
    skill, may = version.skill, get_permissions(request)
    is_own_new_skill = not skill.live and version.author == request.user.get_username()
    may_publish = may["change"] or (may["add"] and is_own_new_skill)
    require(request, "view")
    if request.method == "POST" and not may_publish:
        raise PermissionDenied
    if version == skill.live and not skill.deleted_at:
        messages.info(request, f"Version {version.number} is live.")
        return _redirect_to_editor(skill, "live")
    refusal = None
    if request.method == "POST":
        try:
            skill = editing.publish(
                version, get_author(request), state=request.POST.get("state", "")
            )
        except (Conflict, Invalid) as error:
            refusal = error
            skill.refresh_from_db()
        else:
            return _report_published(request, skill)
    merge = editing.preview_publish(skill, version)
    return render_skill_page(
        request,
        "publish",
        f"Publish {skill}",
        original=skill,
        version=version,
        is_restored=editing.is_restored(skill, version),
        differences=list_differences(skill.live, merge.version),
        conflicts=list(map(get_label, merge.conflicts)),
        warnings=_list_warnings(merge.version),
        quotes=list_quotes(skill, merge.version.body),
        improvement=list_readable(request, skill).filter(draft=version).first(),
        stops_scripts=bool(skill.live and skill.live.scripts_enabled)
        and merge.version.files_digest not in skill.approved_files,
        may_publish=may_publish,
        awaits_another=version.awaits_another(request.user.get_username()),
        refusal=refusal,
    )


def _report_published(request: HttpRequest, skill: Skill) -> HttpResponse:
    live = skill.current
    effect = "The next request gets it." if live.enabled else "It is switched off."
    log(request, skill, f"Published version {live.number}.")
    messages.success(request, f"Published {skill} as version {live.number}. {effect}")
    return _redirect_to_editor(skill, "live")


@require_POST
def discard_draft(request: HttpRequest, pk: int) -> HttpResponse:
    require(request, "change")
    skill = get_object_or_404(Skill.with_deleted, pk=pk)
    try:
        editing.discard_draft(skill, parse_id(request.POST.get("draft", "")))
    except Conflict as conflict:
        messages.error(request, str(conflict))
    else:
        log(request, skill, "Discarded the draft.")
        messages.success(request, "The draft is discarded. Its text stays under Versions.")
    return redirect("admin:sotto_app_skill_change", pk)


@require_POST
def dismiss_file_conflict(request: HttpRequest, pk: int) -> HttpResponse:
    require(request, "change")
    skill = get_object_or_404(Skill.with_deleted, pk=pk)
    try:
        editing.dismiss_file_conflict(skill, state=request.POST.get("state", ""))
    except Conflict as conflict:
        messages.error(request, str(conflict))
    return redirect("admin:sotto_app_skill_change", pk)


@require_POST
def attach_files(request: HttpRequest, pk: int | None = None) -> HttpResponse:
    """Store files as soon as they are chosen, and return the form's list of files."""
    require(request, "add" if pk is None else "change")
    base = _get_base(request, Skill.with_deleted.filter(pk=pk or 0).first())
    form = SkillForm(base, request.POST, request.FILES.getlist("upload"))
    form.is_valid()
    return render_fragment(request, "files", form=form, base=base)


@require_POST
def preview(request: HttpRequest) -> HttpResponse:
    require(request, "view")
    body = request.POST.get("body", "")
    return JsonResponse({"html": markdown(body), "size": _describe_size(body)})


def check_session(request: HttpRequest) -> HttpResponse:
    """Return the current CSRF token, which changes when someone signs in again in another tab."""
    require(request, "view")
    return JsonResponse({"token": get_token(request)})


def _get_base(request: HttpRequest, skill: Skill | None) -> SkillVersion:
    """Return the version that the form was filled from. An unknown one is taken as empty."""
    pk = parse_id(request.POST.get("based_on", ""))
    found = skill.versions.filter(pk=pk).first() if skill else None
    return found or SkillVersion()


def _list_warnings(version: SkillVersion) -> list[str]:
    return [finding.message for finding in check_version(version)] + find_competing_skills(
        version, get_current_caller().teams
    )


def _redirect_to_editor(skill: Skill, shown: str) -> HttpResponse:
    return redirect(reverse("admin:sotto_app_skill_change", args=[skill.pk], query={"show": shown}))


def _render_editor(
    request: HttpRequest, skill: Skill | None, form: SkillForm, base: SkillVersion, **context: Any
) -> HttpResponse:
    mode = "live" if base.pk and not base.draft else "draft"
    if form.is_bound and request.POST.get("editing") == "draft":
        mode = "draft"
    if skill:
        context["quotes"] = list_quotes(skill, form["body"].value() or "")
        context["linked_tools"] = [(tool, label_tool(tool.name)) for tool in skill.tools.all()]
    if skill and not skill.deleted_at and request.user.has_perm("sotto_app.add_run"):
        context["answer_form"] = AnswerForm()
    if base.pk and base.scripts and base.scripts_enabled:
        context["no_sandbox"] = explain_no_sandbox()
    if skill and skill.live:
        columns = load_version_scores(skill, get_caller(request))
        live = [each.cells[0] for each in columns if each.is_current]
        context["falls"] = [cell for cell in live if cell.lower_than]
    if skill and skill.file_version:
        shown = skill.draft if skill.source_id and skill.draft else skill.current
        differing = shown.changes_from(skill.file_version)
        context["differs_from_file"] = list(map(get_label, differing))
    return render_skill_page(
        request,
        "editor",
        skill.name if skill else "Add skill",
        original=skill,
        form=form,
        base=base,
        editing=mode,
        editable=get_permissions(request)["change" if skill else "add"],
        size=_describe_size(form["body"].value() or ""),
        lacks_memory=lacks_memory(to_skill(base)),
        status=get_matcher_status(),
        **context,
    )


def _describe_size(body: str) -> str:
    return f"About {estimate_tokens(body):,} tokens"


def try_text(request: HttpRequest, pk: int | None = None) -> HttpResponse:
    """Rank skills for a request. The editor's form, if sent, stands in for the saved skill."""
    require(request, "view")
    if request.method != "POST":
        return render_skill_page(request, "try", "Try a request", status=get_matcher_status())
    text = make_storable(request.POST.get("text", ""))
    skill = Skill.objects.filter(pk=pk or 0).first()
    edited = _read_edited(request, skill)
    context: dict[str, Any] = {"text": text}
    try:
        if add_to := request.POST.get("add_to"):
            context |= _add_example(request, add_to, text, edited)
        if (saved := context.get("saved")) and not edited:
            result = _try(text, saved, saved.draft, saved.name)
        else:
            result = _try(text, skill, edited, context.get("added_to", ""))
    except (Invalid, Conflict) as error:
        return render_fragment(request, "trial", error=error)
    names = [match.skill.name for match in result.matches]
    stored = {
        s.name: s for s in narrow(Skill.objects.filter(name__in=names)).select_related("live")
    }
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
    return render_fragment(request, "trial", rows=rows, fired=fired, as_if=as_if, **context)


def try_run_message(request: HttpRequest, id: UUID) -> HttpResponse:
    """Try a run's last user message on the skills as they are now."""
    require(request, "view")
    text = make_storable(trim_middle(extract_last_user_text(load_messages(get_run(request, id)))))
    return render_skill_page(
        request, "try", "Try a request", text=text, status=get_matcher_status()
    )


def _read_edited(request: HttpRequest, skill: Skill | None) -> SkillVersion | None:
    if "based_on" not in request.POST:
        return None
    base = _get_base(request, skill)
    changes = SkillForm(base, request.POST).changes()
    return editing.build_version(base, changes | {"name": changes.get("name") or _UNNAMED})


def _add_example(
    request: HttpRequest, add_to: str, text: str, edited: SkillVersion | None
) -> dict[str, Any]:
    """Add an example if `add_to` is `+name`, or a counter-example if it is `-name`.

    It goes into the form if that skill is being edited, and into the skill's draft otherwise.
    """
    should_fire, name = add_to.startswith("+"), make_storable(add_to[1:])
    outcome: dict[str, Any] = {"added_to": name, "should_fire": should_fire}
    if edited and name == edited.name:
        lists = editing.add_example(edited, text, should_fire=should_fire)
        edited.examples, edited.counter_examples = lists["examples"], lists["counter_examples"]
        fields = {name: SkillForm.base_fields[name].prepare_value(lists[name]) for name in lists}
        return outcome | {"fields": fields}
    require(request, "change")
    if not (target := narrow(Skill.objects.filter(name=name)).first()):
        raise Conflict(f"The skill {name} has been deleted or renamed.")
    if not works_in(get_current_caller(), target.team_id):
        raise Conflict(f"The skill {name} belongs to everyone, so your team cannot change it.")
    saved = editing.add_example_to_draft(target, text, get_author(request), should_fire=should_fire)
    log(request, saved, "Added an example to the draft.")
    return outcome | {"saved": saved}


def _try(text: str, skill: Skill | None, edited: SkillVersion | None, added_to: str) -> Trial:
    if not text.strip():
        raise Invalid(Finding("text", "Type a request, as a user would write it."))
    teams = get_current_caller().teams
    if edited is None or _is_live(edited, skill):
        return try_request(text, include=[added_to, str(skill or "")], teams=teams)
    stored = (skill.live, skill.draft) if skill else ()
    if broken := [f for f in check_version(edited, *stored) if not f.advice and f.field != "name"]:
        raise Invalid(*broken)
    return try_request(
        text, include=[added_to], unsaved=edited, replacing=str(skill or ""), teams=teams
    )


def _is_live(edited: SkillVersion, skill: Skill | None) -> bool:
    """Return whether requests get exactly what the form holds."""
    if skill is None or skill.live is None or not edited.enabled:
        return False
    return edited.content == skill.live.content
