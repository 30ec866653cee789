"""API keys: making one, showing it once, and revoking it."""

from datetime import time
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import URLPattern
from django.views.decorators.http import require_POST
from unfold.admin import ModelAdmin
from unfold.widgets import (
    UnfoldAdminSplitDateTimeWidget,
    UnfoldAdminTextareaWidget,
    UnfoldBooleanSwitchWidget,
)

from sotto_app.admin.pages import badges, page, route
from sotto_app.models import ApiKey
from sotto_app.services.gateway import keys
from sotto_app.services.gateway.key_usage import keys_with_spending
from sotto_app.services.workers import webhooks

TONES = {"active": "good", "expired": "warn", "revoked": "bad"}


class NamesField(forms.CharField):
    """A list of names, written one on each line or with commas between them."""

    def __init__(self, example: str) -> None:
        widget = UnfoldAdminTextareaWidget({"rows": 2, "placeholder": example})
        help_text = "One on each line. * stands for any text. Empty allows all."
        super().__init__(required=False, widget=widget, help_text=help_text)

    def prepare_value(self, value: Any) -> Any:
        return "\n".join(value) if isinstance(value, list) else value

    def to_python(self, value: Any) -> Any:
        lines = (value or "").replace(",", "\n").splitlines()
        return [line.strip() for line in lines if line.strip()]


class MomentField(forms.SplitDateTimeField):
    def compress(self, parts: Any) -> Any:
        """A date alone means its start."""
        return super().compress((parts[0], parts[1] or time()) if parts else None)


class KeyForm(forms.ModelForm):
    expires_at = MomentField(
        required=False,
        widget=UnfoldAdminSplitDateTimeWidget,
        help_text="In UTC. Empty means never.",
    )
    allowed_models = NamesField("gpt-5*")
    allowed_tools = NamesField("crm_*")
    renew_webhook_secret = forms.BooleanField(
        label="Make a new signing secret",
        required=False,
        widget=UnfoldBooleanSwitchWidget,
        help_text="The old one stops working at once.",
    )


@admin.register(ApiKey)
class KeyAdmin(ModelAdmin):
    form = KeyForm
    list_display = ("name", "begins", "state", "limits", "spent", "created_at")
    list_filter = (("revoked_at", admin.EmptyFieldListFilter), "is_admin")
    search_fields = ("name", "prefix")
    actions = ("revoke",)
    change_form_outer_before_template = "sotto/gateway/key_head.html"

    def get_fieldsets(self, request: HttpRequest, obj: ApiKey | None = None) -> list[Any]:
        renewable = obj and obj.sealed_webhook_secret and self.has_change_permission(request, obj)
        limits = ["requests_per_minute", "tokens_per_minute", "monthly_budget"]
        refusal = "Empty means no limit. Past one, requests get a 429 that names it."
        return [
            (None, {"fields": ["name", "is_admin", "expires_at"]}),
            ("Access", {"fields": ["allowed_models", "allowed_tools", "hide_reasoning"]}),
            ("Privacy", {"fields": ["keep_no_text"]}),
            ("Limits", {"fields": limits, "description": refusal}),
            ("Webhook", {"fields": ["webhook_url", *["renew_webhook_secret"] * bool(renewable)]}),
        ]

    def get_queryset(self, request: HttpRequest) -> QuerySet[ApiKey]:
        return keys_with_spending()

    def get_readonly_fields(self, request: HttpRequest, obj: ApiKey | None = None) -> list[str]:
        return [] if request.user.is_superuser else ["is_admin"]

    def has_change_permission(self, request: HttpRequest, obj: ApiKey | None = None) -> bool:
        """An administrator's key reaches what no group does, so it is a superuser's to manage."""
        is_barred = bool(obj and obj.is_admin and not request.user.is_superuser)
        return not is_barred and super().has_change_permission(request, obj)

    def has_delete_permission(self, request: HttpRequest, obj: ApiKey | None = None) -> bool:
        return False  # Runs name their key, so it is revoked instead.

    @admin.display(description="Begins with")
    def begins(self, key: ApiKey) -> str:
        return "(from the environment)" if key.from_environment else f"{key.prefix}…"

    @admin.display(description="Status")
    def state(self, key: ApiKey) -> str:
        text = key.status.capitalize() + ", administrator" * key.is_admin
        return badges((text, TONES[key.status]))

    def limits(self, key: ApiKey) -> str:
        rates = {"requests": key.requests_per_minute, "tokens": key.tokens_per_minute}
        set_ones = [f"{limit:,} {unit}" for unit, limit in rates.items() if limit]
        return f"{' and '.join(set_ones)} a minute" if set_ones else "-"

    @admin.display(description="Spent this month", ordering="spent_this_month")
    def spent(self, key: Any) -> str:
        budget = "" if key.monthly_budget is None else f" of ${key.monthly_budget:,.2f}"
        return f"${key.spent_this_month:,.2f}{budget}"

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        if (key := context["original"]) and key.webhook_url:
            context["undelivered"] = webhooks.undelivered(key)
        return super().render_change_form(request, context, *args, **kwargs)

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        obj.webhook_secret = webhooks.new_secret(obj, form.cleaned_data["renew_webhook_secret"])
        if change:
            keys.save_changes(obj)
        else:
            obj.secret = keys.issue(obj)

    def response_add(self, request: HttpRequest, obj: Any, *args: Any) -> HttpResponse:
        return self._secrets_page(request, obj)

    def response_change(self, request: HttpRequest, obj: Any) -> HttpResponse:
        if obj.webhook_secret:
            return self._secrets_page(request, obj)
        return super().response_change(request, obj)

    def _secrets_page(self, request: HttpRequest, key: ApiKey) -> HttpResponse:
        """Not a redirect with a message, which would leave the secret in a cookie."""
        url = request.build_absolute_uri("/v1")
        return page(request, "gateway/key_secrets", key.name, key=key, url=url)

    @admin.action(description="Revoke the selected keys", permissions=["change"])
    def revoke(self, request: HttpRequest, chosen: Any) -> None:
        if not all(self.has_change_permission(request, key) for key in chosen):
            messages.error(request, "Only a superuser can revoke an administrator's key.")
            return
        for key in chosen:
            keys.revoke(key)
            self.log_change(request, key, "Revoked.")
        messages.success(request, f"Revoked: {', '.join(map(str, chosen))}.")

    def get_urls(self) -> list[URLPattern]:
        own = route("<int:pk>/revoke/", require_POST(self.revoke_view), "sotto_app_apikey_revoke")
        return [own, *super().get_urls()]

    def revoke_view(self, request: HttpRequest, pk: int) -> HttpResponse:
        if not self.has_change_permission(request):
            raise PermissionDenied
        self.revoke(request, [get_object_or_404(ApiKey, pk=pk)])
        return redirect("admin:sotto_app_apikey_changelist")
