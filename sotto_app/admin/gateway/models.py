"""The pages of upstreams and of models, with each model's routes and its check."""

import json
from dataclasses import asdict
from typing import Any

from django import forms
from django.conf import settings
from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied, ValidationError
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import URLPattern
from django.utils.html import format_html, format_html_join
from django.views.decorators.http import require_POST
from unfold import widgets
from unfold.admin import ModelAdmin, TabularInline

from sotto_app.admin import pages
from sotto_app.admin.scoping import ScopedFormAdmin
from sotto_app.core.codec import make_storable
from sotto_app.core.errors import SottoError
from sotto_app.core.thinking import (
    EFFORTS,
    MAX_REVISIONS,
    MAX_SAMPLES,
    THINKING_TYPES,
    list_model_strategies,
    list_modes,
)
from sotto_app.models import Model, Route, Upstream
from sotto_app.models.fields import validate_profile, validate_upstream_key
from sotto_app.services.operations.model_check import Fit, check_model, save_fit
from sotto_app.services.review.missing_thinking import find_missing_thinking, switch_to_staged
from sotto_app.services.routing.defaults import compute_state, find_model
from sotto_app.services.routing.models import load_public_model, model_catalog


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
            key = given["api_key"] or None
            if given["remove_api_key"]:
                key = given["api_key"]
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
    list_display = ("name", "base_url", "provider_name", "key_status", "model_names", "enabled")
    search_fields = ("name", "base_url")
    list_before_template = "sotto/gateway/upstreams_head.html"

    def get_queryset(self, request: HttpRequest) -> QuerySet[Upstream]:
        return super().get_queryset(request).prefetch_related("routes__model")

    def get_fieldsets(self, request: HttpRequest, obj: Upstream | None = None) -> list[Any]:
        key = ["api_key"]
        if obj and not self.has_change_permission(request, obj):
            key = []
        elif obj and obj.has_api_key:
            key.append("remove_api_key")
        return [
            (None, {"fields": ["name", "base_url", *key, "provider", "enabled"]}),
            ("Timeouts and retries", {"fields": ["timeout_seconds", "retries"]}),
        ]

    def formfield_for_choice_field(self, db_field: Any, request: HttpRequest, **kwargs: Any) -> Any:
        kwargs["choices"] = db_field.get_choices(blank_choice=[("", "Detect from the URL")])
        return super().formfield_for_choice_field(db_field, request, **kwargs)

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> Any:
        return super().changelist_view(request, {"has_default": bool(settings.UPSTREAM_BASE_URL)})

    @admin.display(description="Provider")
    def provider_name(self, upstream: Upstream) -> str:
        return upstream.provider_in_force

    @admin.display(description="API key")
    def key_status(self, upstream: Upstream) -> str:
        return "Saved" if upstream.has_api_key else "None"

    @admin.display(description="Models")
    def model_names(self, upstream: Upstream) -> str:
        return ", ".join(sorted({route.model.name for route in upstream.routes.all()})) or "-"


THINKING_FIELDS = (
    "effort",
    "budget_tokens",
    "mode",
    "samples",
    "select",
    "judge_model",
    "revisions",
    "max_tool_iterations",
)


def _make_choice_field(
    label: str | None, choices: dict[str, str], help_text: str
) -> forms.ChoiceField:
    return forms.ChoiceField(
        label=label,
        choices=list(choices.items()),
        required=False,
        widget=widgets.UnfoldAdminSelectWidget,
        help_text=help_text,
    )


def _make_count_field(label: str, minimum: int, maximum: int, help_text: str) -> forms.IntegerField:
    return forms.IntegerField(
        label=label,
        min_value=minimum,
        max_value=maximum,
        required=False,
        widget=widgets.UnfoldAdminIntegerFieldWidget,
        help_text=help_text,
    )


class OverridesField(forms.JSONField):
    def prepare_value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return json.dumps(value, indent=2) if value else ""
        return "" if value is None else super().prepare_value(value)


class ModelForm(forms.ModelForm):
    """A model's form, with plain inputs for its thinking defaults and one profile field."""

    strategy = _make_choice_field(
        "Thinking strategy",
        {"": "As the provider's profile says", **dict(list_model_strategies())},
        "Unsure? Save, then press Check model.",
    )
    effort = _make_choice_field(
        "Default effort",
        {"": "Sotto's default (medium)", **{e: e for e in EFFORTS}, "none": "none: no thinking"},
        "For requests that do not set one.",
    )
    budget_tokens = _make_count_field(
        "Default thinking budget", 0, 2**31 - 1, "The maximum number of thinking tokens."
    )
    mode = _make_choice_field(
        "Default mode",
        {"": "auto", **{mode: mode for mode in list_modes() if mode != "auto"}},
        "Anything but auto overrules the thinking strategy.",
    )
    samples = _make_count_field(
        "Default samples", 1, MAX_SAMPLES, "Answers to choose among. Empty means 1."
    )
    select = _make_choice_field(
        "Default way to pick a sample",
        {"": "Vote on the final answer", "judge": "Ask a judge"},
        "A judge suits answers that cannot be voted on, such as prose.",
    )
    judge_model = forms.CharField(
        label="Default judge",
        required=False,
        max_length=200,
        widget=widgets.UnfoldAdminTextInputWidget,
        help_text="The name of a model. Empty means this one.",
    )
    revisions = _make_count_field(
        "Default revisions", 0, MAX_REVISIONS, "Rounds of criticising and rewriting the answer."
    )
    max_tool_iterations = _make_count_field(
        "Default tool rounds", 0, settings.SOTTO_MAX_TOOL_ROUNDS, "Empty means 8."
    )
    prompted_tools = forms.BooleanField(
        label="Offer tools through the prompt",
        required=False,
        widget=widgets.UnfoldBooleanSwitchWidget,
        help_text="For a model that ignores tools. Clients still get ordinary tool calls.",
    )
    profile = OverridesField(
        label="Profile overrides",
        required=False,
        validators=[validate_profile],
        widget=widgets.UnfoldAdminTextareaWidget(
            {"rows": 4, "spellcheck": "false", "placeholder": '{"refused": ["seed"]}'}
        ),
        help_text="JSON, for a model whose rules differ from its provider's profile.",
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.state = compute_state(self.instance)
        thinking, profile = self.instance.thinking or {}, dict(self.instance.profile or {})
        self.initial.update({name: thinking[name] for name in THINKING_FIELDS if name in thinking})
        if thinking.get("enabled", THINKING_TYPES.get(thinking.get("type", ""))) is False:
            self.initial["effort"] = "none"
        if profile.get("tools") == "prompted":
            del profile["tools"]
            self.initial.update(prompted_tools=True, profile=profile)

    def clean(self) -> None:
        super().clean()
        if self.instance.pk and self.data.get("seen", self.state) != self.state:
            now = json.dumps({"strategy": self.instance.strategy} | (self.instance.thinking or {}))
            self.add_error(
                None,
                f"This model's thinking settings were changed after you opened the page, to {now}. "
                "Nothing was saved. Save again to replace them, or reopen the model to keep them.",
            )
        given = self.cleaned_data
        filled = (name for name in THINKING_FIELDS if given.get(name) not in (None, ""))
        self.instance.thinking = {name: given[name] for name in filled}
        if "profile" in given:
            prompted = {"tools": "prompted"} if given["prompted_tools"] else {}
            given["profile"] = (given["profile"] or {}) | prompted


PAGE = "admin:sotto_app_model_change"
FORM_ONLY = (*THINKING_FIELDS, "prompted_tools")
SECTIONS: dict[str | None, tuple[str, ...]] = {
    None: ("name", "enabled"),
    "Thinking": ("strategy", "mode", "effort", "budget_tokens"),
    "Skills and tools": ("skills", "skill_matching", "tools", "skill_tools", "prompted_tools"),
    "Prices": ("input_price", "cached_input_price", "cache_write_price", "output_price"),
    "Samples and revisions": ("samples", "select", "judge_model", "revisions"),
    "Advanced": ("max_tool_iterations", "context_tokens", "profile"),
}

SECTION_NOTES: dict[str | None, str] = {
    "Prices": "Leave these empty for a hosted model, whose prices, also for its cache, come from a "
    "built-in table. "
    "Enter 0 for a free model: keys with a budget are refused a model with no price."
}


class Routes(TabularInline):
    """Routes are part of their model, and so need no permissions of their own."""

    model = Route
    fields = ("upstream", "upstream_model", "weight", "fallback")
    hide_title = True

    def get_extra(self, request: HttpRequest, obj: Model | None = None, **kwargs: Any) -> int:
        return 0 if obj else 1

    def has_view_permission(self, request: HttpRequest, obj: Model | None = None) -> bool:
        return True

    def has_change_permission(self, request: HttpRequest, obj: Model | None = None) -> bool:
        return request.user.has_perm(f"sotto_app.{'change' if obj else 'add'}_model")

    has_add_permission = has_delete_permission = has_change_permission


@admin.register(Model)
class PublicModelAdmin(ScopedFormAdmin, ModelAdmin):
    form = ModelForm
    inlines = (Routes,)
    list_display = ("name", "served_by", "thinking_strategy", "prices", "enabled")
    search_fields = ("name",)
    readonly_fields = ("profile_in_force",)
    change_form_template = "sotto/gateway/model_form.html"

    def get_queryset(self, request: HttpRequest) -> QuerySet[Model]:
        return super().get_queryset(request).prefetch_related("routes__upstream", "skills", "tools")

    def get_fieldsets(self, request: HttpRequest, obj: Model | None = None) -> list[Any]:
        sections = {title: list(names) for title, names in SECTIONS.items()}
        if obj:
            sections["Advanced"].append("profile_in_force")
        if obj and not self.has_change_permission(request, obj):
            sections = {t: [n for n in ns if n not in FORM_ONLY] for t, ns in sections.items()}
            sections["Thinking"].append("thinking")
        return [
            (
                title,
                {
                    "fields": names,
                    "description": SECTION_NOTES.get(title, ""),
                    "classes": ["collapse"] if title == "Advanced" else [],
                },
            )
            for title, names in sections.items()
        ]

    def formfield_for_manytomany(self, db_field: Any, request: HttpRequest, **kwargs: Any) -> Any:
        return db_field.formfield(widget=widgets.UnfoldAdminSelect2MultipleWidget)

    @admin.display(description="Routes")
    def served_by(self, model: Model) -> str:
        routes = model.routes.all()
        lines = [(route, _describe_share(route, routes)) for route in routes]
        if not lines:
            return "The default upstream" if settings.UPSTREAM_BASE_URL else "None"
        return format_html_join("", '<div>{} <span class="sotto-muted">{}</span></div>', lines)

    def thinking_strategy(self, model: Model) -> str:
        strategies = {route.target.profile.strategy for route in load_public_model(model).routes}
        return ", ".join(sorted(strategies)) or "-"

    @admin.display(description="Price per million tokens")
    def prices(self, model: Model) -> str:
        routes = model_catalog.now().add_prices(load_public_model(model)).routes
        prices = [route.target.prices for route in routes]
        if None in prices:
            return pages.render_badges(("No price: refused to keys with a budget", "warn"))
        texts = (f"${each.input:g} in, ${each.output:g} out" for each in prices if each)
        return "; ".join(dict.fromkeys(texts)) or "-"

    @admin.display(description="Effective profile")
    def profile_in_force(self, model: Model) -> str:
        blocks = []
        for route in load_public_model(Model.objects.get(pk=model.pk)).routes:
            fields = asdict(route.target.profile).items()
            text = "\n".join(f'"{name}": {json.dumps(value)}' for name, value in fields)
            blocks.append((route.target.upstream, route.target.model, text))
        listed = format_html_join("", '<p>{}: {}</p><pre class="sotto-code">{}</pre>', blocks)
        return format_html('<div class="sotto-stack">{}</div>', listed)

    def get_urls(self) -> list[URLPattern]:
        return [
            pages.admin_route(
                "<int:pk>/check/", require_POST(self.check_view), "sotto_app_model_check"
            ),
            pages.admin_route("<int:pk>/fit/", require_POST(self.fit_view), "sotto_app_model_fit"),
            pages.admin_route(
                "use-staged/",
                require_POST(self.use_staged_view),
                "sotto_app_model_use_staged",
                "change_model",
            ),
            *super().get_urls(),
        ]

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> HttpResponse:
        if kwargs.get("obj") and request.method == "GET":
            context["missing_thinking"] = find_missing_thinking(kwargs["obj"])
        return super().render_change_form(request, context, *args, **kwargs)

    def use_staged_view(self, request: HttpRequest) -> HttpResponse:
        model = find_model(make_storable(request.POST.get("model", "")))
        if not model.pk and not self.has_add_permission(request):
            raise PermissionDenied
        try:
            model = switch_to_staged(model.name, request.POST.get("seen", ""))
        except SottoError as error:
            messages.error(request, str(error))
        else:
            messages.success(request, f"{model} now thinks in a call of its own (staged).")
        if not model.pk:
            return redirect("admin:sotto_app_model_changelist")
        return redirect(PAGE, model.pk)

    def _get_editable_model(self, request: HttpRequest, pk: int) -> Model:
        if not self.has_change_permission(request):
            raise PermissionDenied
        return get_object_or_404(Model, pk=pk)

    def check_view(self, request: HttpRequest, pk: int) -> HttpResponse:
        model = self._get_editable_model(request, pk)
        try:
            report = check_model(model.name)
        except SottoError as error:
            messages.error(request, str(error))
            return redirect(PAGE, pk)
        title = f"Check of {model}"
        return pages.render_page(request, "gateway/model_check", title, model=model, report=report)

    def fit_view(self, request: HttpRequest, pk: int) -> HttpResponse:
        model, given = self._get_editable_model(request, pk), request.POST
        fit = Fit(given.get("strategy", ""), given.get("tools", ""), "opens_block" in given)
        try:
            save_fit(model.name, fit)
        except ValidationError as error:
            messages.error(request, " ".join(error.messages))
        else:
            self.log_change(request, model, f"Saved what its check found: {fit}.")
            messages.success(request, f"Saved: {fit}.")
        return redirect(PAGE, pk)


def _describe_share(route: Route, routes: QuerySet[Route]) -> str:
    usable = [each for each in routes if each.upstream.enabled]
    if route not in usable:
        return "disabled"
    first = [each for each in usable if each.fallback == usable[0].fallback]
    if route not in first:
        return "fallback"
    total = sum(each.weight for each in first) or 1
    return f"{route.weight / total:.0%}"
