"""Upstreams, whose keys go in and never come out."""

from typing import Any

from django import forms
from django.conf import settings
from django.contrib import admin
from django.core.exceptions import ValidationError
from django.db.models import QuerySet
from django.http import HttpRequest
from unfold import widgets
from unfold.admin import ModelAdmin

from sotto_app.models import Upstream
from sotto_app.models.validators import validate_upstream_key


class UpstreamForm(forms.ModelForm):
    api_key = forms.CharField(
        label="API key",
        required=False,
        validators=[validate_upstream_key],
        widget=widgets.UnfoldAdminPasswordWidget({"autocomplete": "new-password"}),
        help_text="Stored encrypted, and never shown again. A local server may need none.",
    )
    remove_api_key = forms.BooleanField(
        label="Remove the saved key", required=False, widget=widgets.UnfoldBooleanSwitchWidget
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.instance.has_api_key:
            self.fields["api_key"].help_text = "A key is saved. Leave this empty to keep it."

    def clean(self) -> None:
        super().clean()
        given = self.cleaned_data
        if "base_url" in given and "api_key" in given:
            key = given["api_key"] or ("" if given["remove_api_key"] else None)
            try:
                self.instance.set_api_key(key, given["base_url"])
            except ValidationError as error:
                self.add_error("api_key", error)

    def full_clean(self) -> None:
        super().full_clean()
        if self.errors and self.cleaned_data.get("api_key"):
            self.add_error("api_key", "Enter it again: a key is never sent back to the page.")


@admin.register(Upstream)
class UpstreamAdmin(ModelAdmin):
    form = UpstreamForm
    list_display = ("name", "base_url", "rules", "keyed", "serves", "enabled")
    search_fields = ("name", "base_url")
    list_before_template = "sotto/gateway/upstreams_head.html"

    def get_queryset(self, request: HttpRequest) -> QuerySet[Upstream]:
        return super().get_queryset(request).prefetch_related("routes__model")

    def get_fieldsets(self, request: HttpRequest, obj: Upstream | None = None) -> list[Any]:
        key = ["api_key", *["remove_api_key"] * bool(obj and obj.has_api_key)]
        if obj and not self.has_change_permission(request, obj):
            key = []
        return [
            (None, {"fields": ["name", "base_url", *key, "provider", "enabled"]}),
            ("When it is slow or fails", {"fields": ["timeout_seconds", "retries"]}),
        ]

    def formfield_for_choice_field(self, db_field: Any, request: HttpRequest, **kwargs: Any) -> Any:
        kwargs["choices"] = db_field.get_choices(blank_choice=[("", "Tell it from the URL")])
        return super().formfield_for_choice_field(db_field, request, **kwargs)

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> Any:
        return super().changelist_view(request, {"has_default": bool(settings.UPSTREAM_BASE_URL)})

    @admin.display(description="Provider")
    def rules(self, upstream: Upstream) -> str:
        return upstream.provider_in_force

    @admin.display(description="API key")
    def keyed(self, upstream: Upstream) -> str:
        return "Saved" if upstream.has_api_key else "None"

    @admin.display(description="Models")
    def serves(self, upstream: Upstream) -> str:
        return ", ".join(sorted({route.model.name for route in upstream.routes.all()})) or "-"
