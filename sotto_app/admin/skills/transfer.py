"""Importing skills, after a preview, and exporting them."""

from collections.abc import Iterable

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect

from sotto_app.admin.skills.differences import differences, label_of
from sotto_app.admin.skills.pages import author_of, download, fragment, page, require
from sotto_app.models import Skill, SkillVersion
from sotto_app.services.skills import importing
from sotto_app.services.skills.editing import Conflict
from sotto_app.services.skills.exporting import exported, versions_named
from sotto_app.skills.bundle import Bundle, read_upload
from sotto_app.skills.export import export_zip
from sotto_app.skills.problems import Problem, size_in_words
from sotto_app.skills.rules import standard_name

_DIFFERENCES_SHOWN, _REFUSALS_SHOWN = 20, 5


def upload(request: HttpRequest) -> HttpResponse:
    """The browser sends the files twice, so that nothing is held between preview and import."""
    require(request, "add", "change")
    if request.method != "POST":
        limits = importing.import_limits()
        return page(request, "import", "Import skills", limits=limits, too_large=_too_large())
    bundle = _read(request)
    if "preview" in request.POST:
        return _preview(request, importing.preview(bundle))
    try:
        report = importing.import_bundle(bundle, author_of(request, SkillVersion.Source.IMPORT))
    except Conflict as conflict:
        messages.error(request, str(conflict))
        return redirect("admin:sotto_app_skill_import")
    level = messages.SUCCESS if bundle.skills else messages.ERROR
    messages.add_message(request, level, f"Imported: {report.summary}.")
    for problem in [problem for problem in report.problems if problem.refused][:_REFUSALS_SHOWN]:
        messages.warning(request, str(problem))
    return redirect("admin:sotto_app_skill_changelist")


def export(request: HttpRequest, pk: int | None = None) -> HttpResponse:
    require(request, "view")
    return archive(versions_named([]) if pk is None else [get_object_or_404(Skill, pk=pk).in_force])


def archive(versions: Iterable[SkillVersion]) -> HttpResponse:
    skills = list(exported(versions))
    name = standard_name(skills[0].name) if len(skills) == 1 else "skills"
    return download(export_zip(skills), f"{name}.zip", "application/zip")


def _read(request: HttpRequest) -> Bundle:
    limits, folder = importing.import_limits(), request.FILES.getlist("folder")
    uploads = folder or request.FILES.getlist("file")
    # Django keeps only a file's name, so the page sends a folder's paths beside the files.
    paths = request.POST.get("paths", "").splitlines() if folder else [str(u.name) for u in uploads]
    if not uploads or len(set(paths)) != len(uploads) or len(paths) != len(uploads):
        message = "Choose a SKILL.md, a zip or a folder. If a folder cannot be read, zip it."
        return Bundle(problems=[Problem("", message, refused=True)])
    if sum(upload.size or 0 for upload in uploads) > limits.total_bytes:
        return Bundle(problems=[Problem("", _too_large(), refused=True)])
    files = {path: upload.read() for path, upload in zip(paths, uploads, strict=True)}
    return read_upload(files, limits) if folder else importing.read_uploads(files)


def _preview(request: HttpRequest, report: importing.Report) -> HttpResponse:
    changes = [change for change in report.changes if change.action != "unchanged"]
    changes.sort(key=lambda change: change.skill is None)
    rows = [
        {
            "change": change,
            "fields": list(map(label_of, change.fields)),
            "differences": differences(change.skill.in_force, change.version)
            if change.skill and at < _DIFFERENCES_SHOWN
            else None,
        }
        for at, change in enumerate(changes)
    ]
    problems = sorted(report.problems, key=lambda problem: not problem.refused)
    return fragment(request, "import_preview", report=report, rows=rows, problems=problems)


def _too_large() -> str:
    limits = importing.import_limits()
    return (
        f"One import takes up to {size_in_words(limits.total_bytes)} and {limits.files:,} files "
        "(SOTTO_MAX_IMPORT_BYTES, SOTTO_MAX_IMPORT_FILES). Import it in parts."
    )
