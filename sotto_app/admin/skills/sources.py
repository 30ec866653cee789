"""The git repositories that skills are synced from."""

from functools import partial
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.core.exceptions import ValidationError
from django.db import transaction
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import URLPattern
from django.views.decorators.http import require_POST
from unfold import widgets
from unfold.admin import ModelAdmin

from sotto_app.admin.pages import PlainDeletion, admin_route, render_badges
from sotto_app.admin.tools.forms import SecretTextarea
from sotto_app.core.errors import SottoError
from sotto_app.models import SkillSource
from sotto_app.services.skills import sources

_SECRETS = ("token", "webhook_secret")


def _make_removal_switch(label: str) -> forms.BooleanField:
    return forms.BooleanField(label=label, required=False, widget=widgets.UnfoldBooleanSwitchWidget)


class SourceForm(forms.ModelForm):
    may_read_local_files = False

    token = forms.CharField(
        required=False,
        widget=SecretTextarea({"rows": 2, "spellcheck": "false"}),
        help_text="A token or user:password for https, or a private key for ssh. "
        "It is stored encrypted, and never shown again. Empty keeps a saved one.",
    )
    remove_token = _make_removal_switch("Remove the saved token")
    webhook_secret = forms.CharField(
        required=False,
        min_length=16,
        widget=widgets.UnfoldAdminPasswordWidget({"autocomplete": "new-password"}),
        help_text="Give the repository's host the same secret. Empty keeps a saved one.",
    )
    remove_webhook_secret = _make_removal_switch("Remove the saved webhook secret")

    def clean(self) -> None:
        super().clean()
        data = self.cleaned_data
        if not {"url", *_SECRETS} <= data.keys():
            return
        if data["url"].startswith("file:") and not self.may_read_local_files:
            self.add_error("url", "Only a superuser can set up a repository on this machine.")
            return
        given = {name: data[name] for name in _SECRETS if data[name] or data[f"remove_{name}"]}
        try:
            self.instance.set_secrets(data["url"], *map(given.get, _SECRETS))
        except ValidationError as error:
            self.add_error("token", error)


@admin.register(SkillSource)
class SourceAdmin(PlainDeletion, ModelAdmin):
    form = SourceForm
    deletion_note = "its skills stay as they are"
    list_display = ("name", "url", "ref", "publish", "state", "synced_at")
    change_form_outer_before_template = "sotto/skills/source_head.html"

    def get_form(self, request: HttpRequest, obj: Any = None, **kwargs: Any) -> Any:
        form = super().get_form(request, obj, **kwargs)  # a new class for each request
        form.may_read_local_files = request.user.is_superuser
        return form

    def get_fields(self, request: HttpRequest, obj: SkillSource | None = None) -> list[str]:
        fields = ["name", "url", "ref", "path", "publish", "interval_minutes"]
        if obj and not self.has_change_permission(request, obj):
            return fields
        for name in _SECRETS:
            fields.append(name)
            if getattr(obj, f"has_{name}", False):
                fields.append(f"remove_{name}")
        return fields

    def state(self, source: SkillSource) -> str:
        if source.error:
            return render_badges(("Failed", "bad"))
        if not source.synced_at:
            return render_badges(("Not synced", "muted"))
        return render_badges(("Has warnings", "warn") if source.problems else ("Synced", "good"))

    def save_model(self, request: HttpRequest, obj: SkillSource, form: Any, change: bool) -> None:
        sources.save_source(obj)
        # After the commit, since SQLite would hold up every trace during the fetch.
        transaction.on_commit(partial(_sync_and_report, request, obj))

    def delete_model(self, request: HttpRequest, obj: SkillSource) -> None:
        sources.delete_source(obj)

    def delete_queryset(self, request: HttpRequest, queryset: QuerySet[SkillSource]) -> None:
        for source in queryset:
            sources.delete_source(source)

    def get_urls(self) -> list[URLPattern]:
        name = "sotto_app_skillsource_sync"
        return [
            admin_route("<int:pk>/sync/", sync, name, "change_skillsource"),
            *super().get_urls(),
        ]


@require_POST
def sync(request: HttpRequest, pk: int) -> HttpResponse:
    _sync_and_report(request, get_object_or_404(SkillSource, pk=pk))
    return redirect("admin:sotto_app_skillsource_change", pk)


def _sync_and_report(request: HttpRequest, source: SkillSource) -> None:
    try:
        messages.success(request, f"Synced {source}: {sources.sync_now(source).summary}.")
    except SottoError as error:
        messages.error(request, f"{source} was not synced. {error}")
