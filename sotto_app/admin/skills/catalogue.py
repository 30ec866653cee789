"""The list of skills, and the routes to the workshop's other pages."""

from typing import Any

from django.contrib import admin
from django.db.models import F, Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.template.defaultfilters import date
from django.urls import URLPattern
from django.utils.html import format_html
from django.utils.text import Truncator
from unfold.admin import ModelAdmin

from sotto_app.admin.deleting import PlainDeletion
from sotto_app.admin.pages import badges, route
from sotto_app.admin.skills import editor, history, transfer, trying
from sotto_app.admin.skills.pages import permissions, require
from sotto_app.models import Skill, SkillVersion
from sotto_app.services.skills import editing
from sotto_app.services.skills.reading import as_skill
from sotto_app.services.skills.shelf import lacks_memory
from sotto_app.services.skills.trials import matcher_status


class StateFilter(admin.SimpleListFilter):
    title = parameter_name = "state"
    states = {
        "on": ("On", Q(current__enabled=True, current__draft=False)),
        "off": ("Off", Q(current__enabled=False)),
        "always": ("Always on", Q(current__always_on=True)),
        "draft": ("Has a draft", Q(latest__draft=True)),
    }

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(value, label) for value, (label, _) in self.states.items()]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Skill]) -> QuerySet[Skill]:
        state = self.states.get(self.value() or "")
        return queryset.filter(state[1]) if state else queryset


@admin.register(Skill)
class SkillAdmin(PlainDeletion, ModelAdmin):
    deletion_note = "it can be restored from Deleted skills"
    list_display = ("name", "summary", "state", "version", "saved")
    list_filter = (StateFilter,)
    list_per_page = 50
    search_fields = ("name", "current__description", "current__keywords")
    actions = ("export",)
    change_list_template = "sotto/skills/list.html"
    list_before_template = "sotto/skills/list_head.html"

    def get_queryset(self, request: HttpRequest) -> QuerySet[Skill]:
        skills = super().get_queryset(request).exclude(current=None).select_related("current")
        return skills.annotate(has_draft=F("latest__draft"))

    @admin.display(description="Description")
    def summary(self, skill: Skill) -> str:
        return Truncator(skill.in_force.description).chars(110)

    @admin.display(description="State")
    def state(self, skill: Any) -> str:
        version = skill.in_force
        states = [_state(version)]
        if version.only_models or version.only_keys:
            states.append(("Limited", "info"))
        if skill.has_draft and not version.draft:
            states.append(("Draft waiting", "warn"))
        return badges(*states)

    @admin.display(description="Version", ordering="current__number")
    def version(self, skill: Skill) -> int:
        return skill.in_force.number

    @admin.display(description="Saved", ordering="current__created_at")
    def saved(self, skill: Skill) -> str:
        version = skill.in_force
        when, who = date(version.created_at, "j\xa0M\xa0Y"), version.saved_by
        return format_html('{}<br><span class="sotto-muted">{}</span>', when, who)

    @admin.action(description="Export selected skills", permissions=["view"])
    def export(self, request: HttpRequest, queryset: QuerySet[Skill]) -> HttpResponse:
        return transfer.archive(skill.in_force for skill in queryset)

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        context = {"title": "Skills", "may": permissions(request), "status": matcher_status}
        return super().changelist_view(request, context)

    def changeform_view(
        self, request: HttpRequest, object_id: str | None = None, *args: Any, **kwargs: Any
    ) -> HttpResponse:
        """A skill's text is in its versions, so the stock form and its saving do not apply."""
        is_saving = request.method == "POST"
        require(request, "add" if object_id is None else "change" if is_saving else "view")
        skill = self.get_object(request, object_id) if object_id else None
        if object_id and skill is None:
            return editor.save_deleted(request) if is_saving else self._gone(request, object_id)
        return editor.save(request, skill) if is_saving else editor.show(request, skill)

    def history_view(self, request: HttpRequest, object_id: str, *args: Any) -> HttpResponse:
        require(request, "view")
        skill = self.get_object(request, object_id)
        return history.versions(request, skill) if skill else self._gone(request, object_id)

    def delete_model(self, request: HttpRequest, obj: Skill) -> None:
        editing.delete(obj)

    def delete_queryset(self, request: HttpRequest, queryset: QuerySet[Skill]) -> None:
        for skill in queryset:
            editing.delete(skill)

    def _gone(self, request: HttpRequest, object_id: str) -> HttpResponse:
        return self._get_obj_does_not_exist_redirect(request, self.opts, object_id)

    def get_urls(self) -> list[URLPattern]:
        return [
            route("try/", trying.trial, "sotto_app_skill_try"),
            route("<int:pk>/try/", trying.trial, "sotto_app_skill_try"),
            route("try/<uuid:id>/", trying.trial_of_run, "sotto_app_skill_try_run", "view_run"),
            route("preview/", editor.preview, "sotto_app_skill_preview"),
            route("import/", transfer.upload, "sotto_app_skill_import"),
            route("export/", transfer.export, "sotto_app_skill_export"),
            route("<int:pk>/export/", transfer.export, "sotto_app_skill_export"),
            route("deleted/", history.deleted, "sotto_app_skill_deleted"),
            route("versions/<int:pk>/", history.version, "sotto_app_skill_version"),
            route("versions/<int:pk>/restore/", history.restore, "sotto_app_skill_restore"),
            route("versions/<int:pk>/file/", history.attached_file, "sotto_app_skill_file"),
            *super().get_urls(),
        ]


def _state(version: SkillVersion) -> tuple[str, str]:
    if version.draft:
        return "Draft", "warn"
    if not version.enabled:
        return "Off", "muted"
    if lacks_memory(as_skill(version)):
        return "Needs memory tools", "muted"
    if version.by_name_only:
        return "By name only", "info"
    return "Always on" if version.always_on else "On", "good"
