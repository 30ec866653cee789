"""The list of skills, their versions, deletion, import and export, and every page's route."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.models import DELETION
from django.core.exceptions import PermissionDenied
from django.core.paginator import Paginator
from django.db import transaction
from django.db.models import Q, QuerySet
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.template.defaultfilters import date, pluralize
from django.urls import URLPattern
from django.utils.html import format_html
from django.utils.text import Truncator
from django.views.decorators.http import require_POST
from unfold.admin import ModelAdmin

from sotto_app.admin.pages import admin_route, get_caller, render_badges
from sotto_app.admin.scoping import ScopedAdmin, ScopedFilter, narrow
from sotto_app.admin.skills import editor, improving
from sotto_app.admin.skills.forms import (
    get_author,
    get_label,
    get_permissions,
    list_differences,
    log,
    parse_id,
    render_fragment,
    render_skill_page,
    require,
)
from sotto_app.admin.skills.teams import guard_route, move_skill, open_skill, refuse_others_skills
from sotto_app.api.middleware import download
from sotto_app.models import Skill, SkillVersion
from sotto_app.services.access.visibility import works_in
from sotto_app.services.review import scores
from sotto_app.services.skills import editing, scripts, sources, transfer
from sotto_app.services.skills.catalog import (
    UnreadableFile,
    lacks_memory,
    read_file_sizes,
    read_file_text,
    read_files,
    to_skill,
)
from sotto_app.services.skills.editing import Conflict, Invalid
from sotto_app.services.skills.transfer import export_versions
from sotto_app.services.skills.trials import get_matcher_status
from sotto_app.services.tools.registration import register_declared
from sotto_app.services.tools.scripts import SCRIPT_KIND, explain_no_sandbox
from sotto_app.skills.bundle import Bundle, read_upload
from sotto_app.skills.export import export_zip
from sotto_app.skills.skill import Problem, format_size, standardize_name

PAGE_SIZE = 50
MAX_SHOWN_CHARACTERS = 2**20
_MAX_SHOWN_DIFFERENCES, _MAX_SHOWN_REFUSALS = 20, 5


class StateFilter(admin.SimpleListFilter):
    title = parameter_name = "state"
    states = {
        "on": ("On", Q(live__enabled=True)),
        "off": ("Off", Q(live__enabled=False)),
        "always": ("Always on", Q(live__always_on=True)),
        "draft": ("Has a draft", Q(draft__isnull=False)),
    }

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(value, label) for value, (label, _) in self.states.items()]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Skill]) -> QuerySet[Skill]:
        state = self.states.get(self.value() or "")
        return queryset.filter(state[1]) if state else queryset


@admin.register(Skill)
class SkillAdmin(ScopedAdmin, ModelAdmin):
    list_display = ("name", "team", "summary", "state", "version", "saved")
    list_filter = (StateFilter, ("team", ScopedFilter), "source")
    list_per_page = 50
    search_fields = ("name", "live__description", "live__keywords", "draft__description")
    actions = ("export", "delete_selected")
    change_list_template = "sotto/skills/list.html"
    list_before_template = "sotto/skills/list_head.html"

    def get_queryset(self, request: HttpRequest) -> QuerySet[Skill]:
        return super().get_queryset(request).select_related("live", "draft", "team")

    @admin.display(description="Description")
    def summary(self, skill: Skill) -> str:
        return Truncator(skill.current.description).chars(110)

    @admin.display(description="State")
    def state(self, skill: Skill) -> str:
        version = skill.current
        version.skill = skill  # This saves a query for each row.
        states = [_describe_state(version)]
        if version.only_models or version.only_keys:
            states.append(("Limited", "info"))
        if version.public and not version.only_keys:
            states.append(("Public", "info"))
        if skill.live and skill.draft:
            states.append(("Draft waiting", "warn"))
        if version.scripts and version.scripts_enabled:
            states.append(("Scripts on", "info"))
        elif version.scripts:
            states.append(("Scripts off", "warn" if skill.approved_files else "muted"))
        if skill.file_conflict:
            states.append(("Clashes with its file", "bad"))
        return render_badges(*states)

    @admin.display(description="Version", ordering="live__number")
    def version(self, skill: Skill) -> int:
        return skill.current.number

    @admin.display(description="Saved", ordering="live__created_at")
    def saved(self, skill: Skill) -> str:
        version = skill.current
        when, who = date(version.created_at, "j\xa0M\xa0Y"), version.saved_by
        return format_html('{}<br><span class="sotto-muted">{}</span>', when, who)

    @admin.action(description="Export selected skills", permissions=["view"])
    def export(self, request: HttpRequest, queryset: QuerySet[Skill]) -> HttpResponse:
        return download_zip(skill.current for skill in queryset)

    @admin.action(description="Delete selected skills", permissions=["delete"])
    def delete_selected(self, request: HttpRequest, queryset: QuerySet[Skill]) -> HttpResponse:
        if not all(works_in(get_caller(request), skill.team_id) for skill in queryset):
            messages.error(request, "You can delete only your own teams' skills.")
            return redirect("admin:sotto_app_skill_changelist")
        return _delete(request, list(queryset))

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        context = {"title": "Skills", "may": get_permissions(request), "status": get_matcher_status}
        return super().changelist_view(request, context)

    def changeform_view(
        self, request: HttpRequest, object_id: str | None = None, *args: Any, **kwargs: Any
    ) -> HttpResponse:
        """Replace the stock form, because a skill's text is in its versions."""
        is_saving = request.method == "POST"
        if object_id is None:
            require(request, "add")
            skill = None
        else:
            skill = _get_skill(request, object_id)
            require(request, "change" if is_saving else "view")
        return editor.save(request, skill) if is_saving else editor.show(request, skill)

    def history_view(self, request: HttpRequest, object_id: str, *args: Any) -> HttpResponse:
        require(request, "view")
        return _list_versions(request, _get_skill(request, object_id))

    def delete_view(self, request: HttpRequest, object_id: str, *args: Any) -> HttpResponse:
        skill = _get_skill(request, object_id)
        require(request, "delete")
        if skill.deleted_at:
            return redirect("admin:sotto_app_skill_deleted")
        return _delete(request, [skill])

    def get_urls(self) -> list[URLPattern]:
        routes: list[tuple[Any, ...]] = [
            ("try/", editor.try_text, "try"),
            ("<int:pk>/try/", editor.try_text, "try"),
            ("try/<run:id>/", editor.try_run_message, "try_run", "view_run"),
            ("preview/", editor.preview, "preview"),
            ("session/", editor.check_session, "session"),
            ("attach/", editor.attach_files, "attach"),
            ("<int:pk>/attach/", editor.attach_files, "attach"),
            ("<int:pk>/scores/", show_scores, "scores"),
            ("<int:pk>/discard/", editor.discard_draft, "discard"),
            ("<int:pk>/dismiss/", editor.dismiss_file_conflict, "dismiss"),
            ("<int:pk>/undelete/", undelete, "undelete"),
            ("<int:pk>/move/", move_skill, "move"),
            ("<int:pk>/improve/", improving.start, "improve"),
            ("improvements/<int:id>/", improving.show, "improvement"),
            ("import/", import_skills, "import"),
            ("export/", export_skills, "export"),
            ("<int:pk>/export/", export_skills, "export"),
            ("<int:pk>/patch/", download_patch, "patch"),
            ("deleted/", list_deleted, "deleted"),
            ("versions/<int:pk>/", show_version, "version"),
            ("versions/<int:pk>/publish/", editor.publish, "publish"),
            ("versions/<int:pk>/scripts/", review_scripts, "scripts"),
            ("versions/<int:pk>/file/", show_file, "file"),
        ]
        own = [
            admin_route(
                address, guard_route(address, view), f"sotto_app_skill_{name}", *permissions
            )
            for address, view, name, *permissions in routes
        ]
        return own + super().get_urls()


def _get_skill(request: HttpRequest, object_id: str) -> Skill:
    return open_skill(request, pk=parse_id(object_id))


def _describe_state(version: SkillVersion) -> tuple[str, str]:
    if version.draft:
        return "Draft", "warn"
    if not version.enabled:
        return "Off", "muted"
    if lacks_memory(to_skill(version)):
        return "Needs memory tools", "muted"
    if version.by_name_only:
        return "By name only", "info"
    return "Always on" if version.always_on else "On", "good"


def _delete(request: HttpRequest, skills: list[Skill]) -> HttpResponse:
    """Ask before deleting, and ask again if a skill has changed since it was last shown."""
    given = request.POST if request.method == "POST" else request.GET
    changed = [s for s in skills if given.get(f"state-{s.pk}", s.state) != s.state]
    if "post" in request.POST:
        try:
            with transaction.atomic():
                for skill in skills:
                    editing.delete(skill, state=given.get(f"state-{skill.pk}", ""))
                    log(request, skill, "Deleted.", DELETION)
        except Conflict:
            for skill in skills:
                skill.refresh_from_db()
            changed = [skill for skill in skills if given.get(f"state-{skill.pk}") != skill.state]
        else:
            count = f"{len(skills)} skill{pluralize(len(skills))}"
            messages.success(request, f"Deleted {count}. Deleted skills can be restored.")
            return redirect("admin:sotto_app_skill_changelist")
    return render_skill_page(request, "delete", "Delete skills", skills=skills, changed=changed)


def list_deleted(request: HttpRequest) -> HttpResponse:
    require(request, "view")
    deleted = narrow(Skill.with_deleted.exclude(deleted_at=None)).select_related("live", "draft")
    listed = Paginator(deleted.order_by("name", "pk"), PAGE_SIZE).get_page(request.GET.get("page"))
    return render_skill_page(request, "deleted", "Deleted skills", page=listed)


@require_POST
def undelete(request: HttpRequest, pk: int) -> HttpResponse:
    """Bring a skill back unpublished, and offer to publish the version that was live."""
    require(request, "add")
    deleted = get_object_or_404(Skill.with_deleted, pk=pk)
    if not deleted.deleted_at:
        messages.info(request, f"{deleted} has already been restored.")
        return redirect("admin:sotto_app_skill_change", pk)
    try:
        skill = editing.undelete(deleted, get_author(request))
    except (Conflict, Invalid) as error:
        messages.error(request, str(error))
        return redirect("admin:sotto_app_skill_change", pk)
    log(request, skill, "Restored.")
    messages.success(request, f"{skill} is back. Requests do not get it until you publish it.")
    if deleted.live:
        return redirect("admin:sotto_app_skill_publish", deleted.live.pk)
    return redirect("admin:sotto_app_skill_change", pk)


def _list_versions(request: HttpRequest, skill: Skill) -> HttpResponse:
    """List the published versions, or with `?drafts` every unpublished one."""
    shows_drafts = "drafts" in request.GET or not skill.versions.filter(draft=False).exists()
    versions = skill.versions.filter(draft=shows_drafts).select_related("base")
    listed = Paginator(versions, PAGE_SIZE).get_page(request.GET.get("page"))
    rows = []
    for version in listed:
        before = _find_predecessor(version)
        rows.append((version, [*map(get_label, version.changes_from(before))] if before else None))
    context = {"original": skill, "rows": rows, "page": listed, "shows_drafts": shows_drafts}
    return render_skill_page(request, "versions", f"Versions of {skill}", **context)


def _find_predecessor(version: SkillVersion) -> SkillVersion | None:
    """Return the version that a draft was based on, or that a published version replaced."""
    if version.draft:
        return version.base
    earlier = SkillVersion.objects.filter(skill=version.skill_id, number__lt=version.number)
    return earlier.filter(draft=False).first()


def show_scores(request: HttpRequest, pk: int) -> HttpResponse:
    require(request, "view")
    skill = open_skill(request, pk=pk)
    people, *judged = columns = scores.load_version_scores(skill, get_caller(request))
    agreements = [scores.measure_agreement(c.judge.pk, c.judge_version) for c in judged if c.judge]
    return render_skill_page(
        request,
        "scores",
        f"Scores of {skill}",
        original=skill,
        heads=[(people, None), *zip(judged, agreements, strict=True)],
        rows=list(zip(*(column.cells for column in columns), strict=True)),
        max_ratings=scores.RATINGS_FOR_VERSIONS,
    )


def show_version(request: HttpRequest, pk: int) -> HttpResponse:
    require(request, "view")
    shown = get_object_or_404(SkillVersion, pk=pk)
    others = shown.skill.versions.exclude(pk=pk)
    against = others.filter(number=parse_id(request.GET.get("against", ""))).first()
    against = against or _find_predecessor(shown)
    before, after = against, shown
    if against and against.number > shown.number:
        before, after = shown, against
    return render_skill_page(
        request,
        "version",
        f"{shown.name}, version {shown.number}",
        original=shown.skill,
        version=shown,
        against=against,
        others=others.values_list("number", "draft"),
        left=f"Version {before.number}" if before else "Before",
        right=f"Version {after.number}",
        differences=list_differences(before, after),
        files=read_file_sizes(shown.files),
    )


def show_file(request: HttpRequest, pk: int) -> HttpResponse:
    """Show a file as text or download it, so that a browser never runs its content."""
    require(request, "view")
    shown, path = get_object_or_404(SkillVersion, pk=pk), request.GET.get("path", "")
    if path not in shown.files:
        raise Http404
    data = read_files({path: shown.files[path]})[path]
    if "download" in request.GET:
        return download(data, path)
    try:
        text, problem = read_file_text(shown.files[path]), ""
    except UnreadableFile as error:
        text, problem = "", f"The model cannot read this file. {error}"
    if len(text) > MAX_SHOWN_CHARACTERS:
        text, problem = "", "This file is too large to show."
    context = {"original": shown.skill, "version": shown, "path": path, "size": len(data)}
    return render_skill_page(request, "file", path, text=text, problem=problem, **context)


def review_scripts(request: HttpRequest, pk: int) -> HttpResponse:
    """Show a version's scripts, and on POST let an administrator enable or disable them."""
    require(request, "view")
    version = get_object_or_404(SkillVersion, pk=pk, skill__deleted_at=None)
    if not version.scripts:
        raise Http404
    if request.method == "POST":
        if not request.user.is_superuser:
            raise PermissionDenied
        if "enable" in request.POST:
            scripts.enable_scripts(version)
            register_declared([SCRIPT_KIND])
            outcome = f"Enabled the scripts of {version}."
        else:
            scripts.disable_scripts(version.skill)
            outcome = f"Disabled the scripts of {version.skill}."
        log(request, version.skill, outcome)
        messages.success(request, outcome)
        return redirect("admin:sotto_app_skill_change", version.skill_id)
    sources = read_files({path: version.files[path] for path in version.scripts})
    return render_skill_page(
        request,
        "scripts",
        f"Scripts of {version}",
        original=version.skill,
        version=version,
        sources=[(path, data.decode(errors="replace")) for path, data in sources.items()],
        other_files=sorted(version.files.keys() - sources.keys()),
        no_sandbox=explain_no_sandbox(),
    )


def import_skills(request: HttpRequest) -> HttpResponse:
    """Preview or import files. The browser sends them twice, so the server holds nothing."""
    require(request, "add", "change")
    if request.method != "POST":
        limits = transfer.get_import_limits()
        return render_skill_page(
            request, "import", "Import skills", limits=limits, too_large=_describe_limits()
        )
    bundle = refuse_others_skills(request, _read_bundle(request))
    if "preview" in request.POST:
        problems = [*bundle.problems, *transfer.check_documents(bundle)]
        return _render_import_preview(
            request,
            transfer.preview(replace(bundle, problems=problems), get_caller(request).team_id),
        )
    author = get_author(request, SkillVersion.Source.IMPORT)
    state = request.POST.get("state", "") if bundle.skills else None
    try:
        report = transfer.import_bundle(bundle, author, state=state)
    except Conflict as conflict:
        messages.error(request, f"{conflict} Nothing was imported. Choose the files again.")
        return redirect("admin:sotto_app_skill_import")
    level = messages.SUCCESS if bundle.skills else messages.ERROR
    messages.add_message(request, level, f"Imported: {report.summary}.")
    for problem in [problem for problem in report.problems if problem.refused][
        :_MAX_SHOWN_REFUSALS
    ]:
        messages.warning(request, str(problem))
    return redirect("admin:sotto_app_skill_changelist")


def export_skills(request: HttpRequest, pk: int | None = None) -> HttpResponse:
    require(request, "view")
    if pk is None:
        return download_zip(
            s.current for s in narrow(Skill.objects.select_related("live", "draft"))
        )
    return download_zip([get_object_or_404(Skill.with_deleted, pk=pk).current])


def download_patch(request: HttpRequest, pk: int) -> HttpResponse:
    require(request, "view")
    skill = _get_skill(request, str(pk))
    if not (skill.source and skill.file_path):
        raise Http404
    try:
        return download(sources.make_patch(skill), f"{standardize_name(skill.name)}.patch")
    except sources.SyncFailed as error:
        messages.error(request, str(error))
        return redirect("admin:sotto_app_skill_change", pk)


def download_zip(versions: Iterable[SkillVersion]) -> HttpResponse:
    skills = list(export_versions(versions))
    name = standardize_name(skills[0].name) if len(skills) == 1 else "skills"
    return download(export_zip(skills), f"{name}.zip", "application/zip")


def _read_bundle(request: HttpRequest) -> Bundle:
    limits, folder = transfer.get_import_limits(), request.FILES.getlist("folder")
    uploads = folder or request.FILES.getlist("file")
    # Django keeps only a file's name, so the page sends a folder's paths beside the files.
    paths = request.POST.get("paths", "").splitlines() if folder else [str(u.name) for u in uploads]
    if not uploads or len(set(paths)) != len(uploads) or len(paths) != len(uploads):
        message = "Choose a SKILL.md, a zip or a folder. If a folder cannot be read, zip it."
        return Bundle(problems=[Problem("", message, refused=True)])
    if sum(upload.size or 0 for upload in uploads) > limits.total_bytes:
        return Bundle(problems=[Problem("", _describe_limits(), refused=True)])
    files = {path: upload.read() for path, upload in zip(paths, uploads, strict=True)}
    return read_upload(files, limits) if folder else transfer.read_uploads(files)


def _render_import_preview(request: HttpRequest, report: transfer.Report) -> HttpResponse:
    changes = [change for change in report.changes if change.action != "unchanged"]
    changes.sort(key=lambda change: change.skill is None)
    rows = []
    for at, change in enumerate(changes):
        row: dict[str, Any] = {"change": change, "fields": list(map(get_label, change.fields))}
        if at < _MAX_SHOWN_DIFFERENCES:
            row["differences"] = list_differences(change.before, change.version)
        rows.append(row)
    return render_fragment(
        request,
        "import_preview",
        report=report,
        rows=rows,
        published=sum(not change.version.draft for change in changes),
        problems=sorted(report.problems, key=lambda problem: not problem.refused),
    )


def _describe_limits() -> str:
    limits = transfer.get_import_limits()
    return (
        f"One import takes up to {format_size(limits.total_bytes)} and {limits.files:,} files "
        "(SOTTO_MAX_IMPORT_BYTES, SOTTO_MAX_IMPORT_FILES). Import it in parts."
    )
