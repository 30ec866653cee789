"""A skill's versions: listing, comparing and restoring them, and reading their files."""

from django.contrib import messages
from django.core.paginator import Paginator
from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.views.decorators.http import require_POST

from sotto_app.admin.skills.differences import differences, label_of
from sotto_app.admin.skills.pages import author_of, download, log, page, require
from sotto_app.models import Skill, SkillVersion
from sotto_app.services.skills import editing
from sotto_app.services.skills.checks import Invalid
from sotto_app.services.skills.files import file_sizes, read_files

PAGE_SIZE = 50
LONGEST_SHOWN_FILE = 2**20


def versions(request: HttpRequest, skill: Skill) -> HttpResponse:
    listed = Paginator(skill.versions.all(), PAGE_SIZE).get_page(request.GET.get("page"))
    older = skill.versions.filter(number__lt=listed[-1].number).first()
    rows = [
        (after, list(map(label_of, after.changes_from(before))) if before else None)
        for after, before in zip(listed, [*listed[1:], older], strict=True)
    ]
    return page(request, "versions", f"Versions of {skill}", original=skill, rows=rows, page=listed)


def version(request: HttpRequest, pk: int) -> HttpResponse:
    require(request, "view")
    shown = get_object_or_404(SkillVersion, pk=pk)
    others = _family(shown).exclude(pk=pk)
    given = request.GET.get("against", "")
    if given.isdecimal() and len(given) < 10:
        against = others.filter(number=given).first()
    else:
        against = others.filter(number__lt=shown.number).first()
    is_later = against and against.number > shown.number
    before, after = (shown, against) if against and is_later else (against, shown)
    return page(
        request,
        "version",
        f"{shown.name}, version {shown.number}",
        original=shown.skill,
        version=shown,
        against=against,
        numbers=others.values_list("number", flat=True),
        left=f"Version {before.number}" if before else "Before",
        right=f"Version {after.number}",
        differences=differences(before, after),
        files=file_sizes(shown.files),
    )


@require_POST
def restore(request: HttpRequest, pk: int) -> HttpResponse:
    chosen = get_object_or_404(SkillVersion, pk=pk)
    require(request, "change" if chosen.skill else "add")
    try:
        skill = editing.restore(chosen, author_of(request))
    except (Invalid, editing.Conflict) as error:
        messages.error(request, str(error))
        return redirect("admin:sotto_app_skill_changelist")
    log(request, skill)
    messages.success(
        request, f"{skill.in_force.note} of {skill} as version {skill.in_force.number}."
    )
    return redirect("admin:sotto_app_skill_change", skill.pk)


def deleted(request: HttpRequest) -> HttpResponse:
    require(request, "view")
    listed = Paginator(editing.deleted_skills(), PAGE_SIZE).get_page(request.GET.get("page"))
    return page(request, "deleted", "Deleted skills", page=listed)


def attached_file(request: HttpRequest, pk: int) -> HttpResponse:
    """Shown as text or downloaded, so that a browser never runs what is in it."""
    require(request, "view")
    shown, path = get_object_or_404(SkillVersion, pk=pk), request.GET.get("path", "")
    if path not in shown.files:
        raise Http404
    data = read_files({path: shown.files[path]})[path]
    if "download" in request.GET:
        return download(data, path.rpartition("/")[2])
    is_text = len(data) <= LONGEST_SHOWN_FILE and b"\0" not in data
    text = data.decode("utf-8-sig", errors="replace") if is_text else None
    context = {"original": shown.skill, "version": shown, "path": path, "size": len(data)}
    return page(request, "file", path, text=text, **context)


def _family(version: SkillVersion) -> QuerySet[SkillVersion]:
    if version.skill:
        return version.skill.versions.all()
    return SkillVersion.objects.filter(skill=None, name=version.name)
