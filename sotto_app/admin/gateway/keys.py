"""API keys: making one, showing it once, and revoking it."""

from datetime import datetime, time
from fnmatch import fnmatchcase
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.contrib.auth.models import User
from django.core.exceptions import PermissionDenied
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import URLPattern
from django.utils import timezone
from django.views.decorators.http import require_POST
from unfold.admin import ModelAdmin
from unfold.widgets import (
    UnfoldAdminSelect2MultipleWidget,
    UnfoldAdminSplitDateTimeWidget,
    UnfoldAdminTextareaWidget,
    UnfoldBooleanSwitchWidget,
)

from sotto_app.admin.pages import admin_route, is_shared, render_badges, render_page
from sotto_app.admin.review.fields import list_model_names
from sotto_app.admin.scoping import ScopedAdmin, ScopedFilter, get_current_caller, narrow
from sotto_app.models import ApiKey, Team, Tool
from sotto_app.services.access import keys
from sotto_app.services.access.limits import annotate_spending, load_refusals
from sotto_app.services.routing.models import model_catalog
from sotto_app.services.runs import webhooks
from sotto_app.services.tools.registry import needs_grant

TONES = {"active": "good", "expired": "warn", "suspended": "warn", "revoked": "bad"}
REFUSALS = {
    "requests_per_minute": "Requests a minute",
    "tokens_per_minute": "Tokens a minute",
    "monthly_budget": "Monthly budget",
    "model_not_priced": "Model has no price",
}


class NamesField(forms.CharField):
    """A list of names, written one on each line or with commas between them."""

    def __init__(self, example: str, meaning: str, **options: Any) -> None:
        widget = UnfoldAdminTextareaWidget({"rows": 2, "placeholder": example})
        help_text = f"One on each line. * stands for any text. {meaning}"
        super().__init__(required=False, widget=widget, help_text=help_text, **options)

    def prepare_value(self, value: Any) -> Any:
        return "\n".join(value) if isinstance(value, list) else value

    def to_python(self, value: Any) -> Any:
        lines = (value or "").replace(",", "\n").splitlines()
        return [line.strip() for line in lines if line.strip()]


class DateOrDateTimeField(forms.SplitDateTimeField):
    def compress(self, parts: Any) -> Any:
        """Take a date with no time as the start of that day."""
        if not parts:
            return None
        return super().compress((parts[0], parts[1] or time()))


def _list_tool_choices() -> list[tuple[str, str]]:
    names = [tool.name for tool in Tool.objects.only("name", "kind") if needs_grant(tool)]
    return [("*", "All tools, including future ones"), *((name, name) for name in names)]


class KeyForm(forms.ModelForm):
    expires_at = DateOrDateTimeField(
        required=False,
        widget=UnfoldAdminSplitDateTimeWidget,
        help_text="In UTC. Empty means never.",
    )
    allowed_models = NamesField("gpt-5*", "Empty allows all.")
    chosen_tools = forms.MultipleChoiceField(
        label="Allowed tools",
        choices=_list_tool_choices,
        required=False,
        widget=UnfoldAdminSelect2MultipleWidget,
        help_text=(
            "Skill files and memory need no grant. With nothing here or below, an ordinary key "
            "gets no other server-side tool, and an administrator's gets all."
        ),
    )
    allowed_tools = NamesField("crm_*", "These are allowed too.", label="More tools, by pattern")
    renew_webhook_secret = forms.BooleanField(
        label="Make a new signing secret",
        required=False,
        widget=UnfoldBooleanSwitchWidget,
        help_text="The old one stops working at once.",
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        choices, allowed = dict(_list_tool_choices()), self.instance.allowed_tools
        self.initial["chosen_tools"] = [name for name in allowed if name in choices]
        self.initial["allowed_tools"] = [name for name in allowed if name not in choices]

    def clean(self) -> None:
        super().clean()
        if {"team", "owner"} & set(self.changed_data):
            keys.check_owner(self.cleaned_data.get("team"), self.cleaned_data.get("owner"))

    def clean_expires_at(self) -> datetime | None:
        expiry = self.cleaned_data["expires_at"]
        if expiry and expiry <= timezone.now() and "expires_at" in self.changed_data:
            raise forms.ValidationError("This is in the past. To stop a key now, revoke it.")
        return expiry

    def clean_allowed_tools(self) -> list[str]:
        typed = self.cleaned_data["allowed_tools"]
        return list(dict.fromkeys([*self["chosen_tools"].data, *typed]))


def _find_warnings(key: ApiKey) -> dict[str, list[str]]:
    """Return the key's models that it would be refused for a price, and names that match none."""
    known, unpriced = list_model_names(), []
    unknown = [
        pattern
        for pattern in key.allowed_models
        if not any(name == pattern or fnmatchcase(name, pattern) for name in known)
    ]
    if keys.has_budget(key):
        unpriced = model_catalog.now().list_unpriced_models()
    allowed = keys.Caller.from_key(key).may_use_model
    return {"unknown": unknown, "unpriced": list(filter(allowed, unpriced))}


def render_secrets(request: HttpRequest, key: ApiKey, **context: Any) -> HttpResponse:
    """Show new secrets in a page. A redirect with a message would leave them in a cookie."""
    context |= {"key": key, "url": request.build_absolute_uri("/v1"), **_find_warnings(key)}
    return render_page(request, "gateway/key_secrets", key.name, **context)


@admin.register(ApiKey)
class KeyAdmin(ScopedAdmin, ModelAdmin):
    form = KeyForm
    list_display = ("name", "team", "key_prefix", "state", "limits", "spent", "created_at")
    list_filter = (("revoked_at", admin.EmptyFieldListFilter), "is_admin", ("team", ScopedFilter))
    search_fields = ("name", "prefix")
    actions = ("revoke",)
    change_form_outer_before_template = "sotto/gateway/key_head.html"

    def get_fieldsets(self, request: HttpRequest, obj: ApiKey | None = None) -> list[Any]:
        webhook = ["webhook_url"]
        if obj and obj.sealed_webhook_secret and self.has_change_permission(request, obj):
            webhook.append("renew_webhook_secret")
        access = ["allowed_models", "chosen_tools", "allowed_tools"]
        access += ["skill_matching", "hide_reasoning"]
        if obj and not self.has_change_permission(request, obj):
            access.remove("chosen_tools")
        limits = ["requests_per_minute", "tokens_per_minute", "monthly_budget"]
        refusal = "Empty means no limit. Past one, requests get a 429 that names it."
        holders = ["owner"] if is_shared() else []
        if Team.objects.exists():
            holders.insert(0, "team")
        return [
            (None, {"fields": ["name", *holders, "is_admin", "expires_at"]}),
            ("Access", {"fields": access}),
            ("Privacy", {"fields": ["keep_no_text", "mask_personal_data", "shared_memory"]}),
            ("Limits", {"fields": limits, "description": refusal}),
            ("Webhook", {"fields": webhook}),
        ]

    def get_queryset(self, request: HttpRequest) -> QuerySet[ApiKey]:
        return narrow(annotate_spending())

    def formfield_for_foreignkey(self, db_field: Any, request: HttpRequest, **kwargs: Any) -> Any:
        teams = get_current_caller().teams
        if db_field.name == "owner" and any(teams):
            kwargs["queryset"] = User.objects.filter(teams__in=teams).distinct()
        return super().formfield_for_foreignkey(db_field, request, **kwargs)

    def get_readonly_fields(self, request: HttpRequest, obj: ApiKey | None = None) -> list[str]:
        return [] if request.user.is_superuser else ["is_admin"]

    def has_change_permission(self, request: HttpRequest, obj: ApiKey | None = None) -> bool:
        # An administrator's key reaches what no group does, so only a superuser manages it.
        if obj and obj.is_admin and not request.user.is_superuser:
            return False
        return super().has_change_permission(request, obj)

    def has_delete_permission(self, request: HttpRequest, obj: ApiKey | None = None) -> bool:
        return False  # Runs name their key, so it is revoked instead.

    @admin.display(description="Prefix")
    def key_prefix(self, key: ApiKey) -> str:
        return "(from the environment)" if key.from_environment else f"{key.prefix}…"

    @admin.display(description="Status")
    def state(self, key: ApiKey) -> str:
        text = key.status.capitalize()
        if key.is_admin:
            text += ", administrator"
        return render_badges((text, TONES[key.status]))

    def limits(self, key: ApiKey) -> str:
        rates = {"requests": key.requests_per_minute, "tokens": key.tokens_per_minute}
        parts = [f"{limit:,} {unit}" for unit, limit in rates.items() if limit]
        return f"{' and '.join(parts)} a minute" if parts else "-"

    @admin.display(description="Spent this month", ordering="spent_this_month")
    def spent(self, key: Any) -> str:
        budget = "" if key.monthly_budget is None else f" of ${key.monthly_budget:,.2f}"
        return f"${key.spent_this_month:,.2f}{budget}"

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        if key := context["original"]:
            counts = load_refusals()[key.pk].items()
            context["refusals"] = {REFUSALS[reason]: count for reason, count in counts if count}
            context |= _find_warnings(key)
        if key and key.sealed_webhook_secret:
            context["undelivered"] = webhooks.list_failed_deliveries(key)
        return super().render_change_form(request, context, *args, **kwargs)

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        obj.webhook_secret = webhooks.issue_webhook_secret(
            obj, form.cleaned_data["renew_webhook_secret"]
        )
        if change:
            keys.save_changes(obj)
        else:
            obj.secret = keys.issue_secret(obj)

    def response_add(self, request: HttpRequest, obj: Any, *args: Any) -> HttpResponse:
        return render_secrets(request, obj)

    def response_change(self, request: HttpRequest, obj: Any) -> HttpResponse:
        if obj.webhook_secret:
            return render_secrets(request, obj)
        return super().response_change(request, obj)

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
        own = admin_route(
            "<int:pk>/revoke/", require_POST(self.revoke_view), "sotto_app_apikey_revoke"
        )
        view = require_POST(self.catalog_view)
        catalog = admin_route(
            "<int:pk>/catalog/", view, "sotto_app_apikey_catalog", "change_apikey"
        )
        return [own, catalog, *super().get_urls()]

    def catalog_view(self, request: HttpRequest, pk: int) -> HttpResponse:
        """Replace or withdraw the private address at which agents read the key's skills."""
        key: Any = get_object_or_404(self.get_queryset(request), pk=pk)
        if not self.has_change_permission(request, key):
            raise PermissionDenied
        if "withdraw" in request.POST:
            keys.withdraw_catalog_path(key)
            self.log_change(request, key, "Withdrew its private address.")
            messages.success(request, "The private address no longer works.")
            return redirect("admin:sotto_app_apikey_change", pk)
        key.catalog_url = request.build_absolute_uri(keys.issue_catalog_path(key))
        self.log_change(request, key, "Made a private address.")
        return render_secrets(request, key)

    def revoke_view(self, request: HttpRequest, pk: int) -> HttpResponse:
        if not self.has_change_permission(request):
            raise PermissionDenied
        self.revoke(request, [get_object_or_404(self.get_queryset(request), pk=pk)])
        return redirect("admin:sotto_app_apikey_changelist")
