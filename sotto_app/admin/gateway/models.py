"""Models: the public names, the routes behind each, and checking one for real."""

import json
from dataclasses import asdict
from typing import Any

from django.conf import settings
from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied, ValidationError
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import URLPattern
from django.utils.html import format_html, format_html_join
from django.views.decorators.http import require_POST
from unfold.admin import ModelAdmin, TabularInline
from unfold.widgets import UnfoldAdminSelect2MultipleWidget

from sotto_app.admin import pages
from sotto_app.admin.gateway.model_form import THINKING_FIELDS, ModelForm
from sotto_app.core.errors import SottoError
from sotto_app.models import Model, Route
from sotto_app.services.checks.models import Fit, check_model, save_fit
from sotto_app.services.gateway.routing import public_model

PAGE = "admin:sotto_app_model_change"
FORM_ONLY = (*THINKING_FIELDS, "prompted_tools")
SECTIONS: dict[str | None, tuple[str, ...]] = {
    None: ("name", "enabled"),
    "Thinking": ("strategy", "effort", "budget_tokens"),
    "Skills and tools": ("skills", "tools", "skill_tools", "prompted_tools"),
    "Prices": ("input_price", "cached_input_price", "output_price"),
    "Advanced": ("mode", "samples", "max_tool_iterations", "context_tokens", "profile"),
}


class Routes(TabularInline):
    """They are part of their model, and so need no permissions of their own."""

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
class PublicModelAdmin(ModelAdmin):
    form = ModelForm
    inlines = (Routes,)
    list_display = ("name", "served_by", "thinks", "prices", "enabled")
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
            (title, {"fields": names, "classes": ["collapse"] * (title == "Advanced")})
            for title, names in sections.items()
        ]

    def formfield_for_manytomany(self, db_field: Any, request: HttpRequest, **kwargs: Any) -> Any:
        return db_field.formfield(widget=UnfoldAdminSelect2MultipleWidget)

    def served_by(self, model: Model) -> str:
        routes = model.routes.all()
        lines = [(route, _share(route, routes)) for route in routes]
        listed = format_html_join("", '<div>{} <span class="sotto-muted">{}</span></div>', lines)
        return listed or ("The default upstream" if settings.UPSTREAM_BASE_URL else "Nothing yet")

    def thinks(self, model: Model) -> str:
        strategies = {way.target.profile.strategy for way in public_model(model).ways}
        return ", ".join(sorted(strategies)) or "-"

    @admin.display(description="Price of a million tokens")
    def prices(self, model: Model) -> str:
        if model.input_price is None and model.output_price is None:
            return "Unknown"
        return f"${model.input_price or 0:g} in, ${model.output_price or 0:g} out"

    def profile_in_force(self, model: Model) -> str:
        blocks = []
        for way in public_model(Model.objects.get(pk=model.pk)).ways:
            fields = asdict(way.target.profile).items()
            text = "\n".join(f'"{name}": {json.dumps(value)}' for name, value in fields)
            blocks.append((way.target.upstream, way.target.model, text))
        listed = format_html_join("", '<p>{}: {}</p><pre class="sotto-code">{}</pre>', blocks)
        return format_html('<div class="sotto-stack">{}</div>', listed)

    def get_urls(self) -> list[URLPattern]:
        return [
            pages.route("<int:pk>/check/", require_POST(self.check_view), "sotto_app_model_check"),
            pages.route("<int:pk>/fit/", require_POST(self.fit_view), "sotto_app_model_fit"),
            *super().get_urls(),
        ]

    def _to_change(self, request: HttpRequest, pk: int) -> Model:
        if not self.has_change_permission(request):
            raise PermissionDenied
        return get_object_or_404(Model, pk=pk)

    def check_view(self, request: HttpRequest, pk: int) -> HttpResponse:
        model = self._to_change(request, pk)
        try:
            report = check_model(model.name)
        except SottoError as error:
            messages.error(request, str(error))
            return redirect(PAGE, pk)
        title = f"Check of {model}"
        return pages.page(request, "gateway/model_check", title, model=model, report=report)

    def fit_view(self, request: HttpRequest, pk: int) -> HttpResponse:
        model, given = self._to_change(request, pk), request.POST
        fit = Fit(given.get("strategy", ""), given.get("tools", ""), "opens_block" in given)
        try:
            save_fit(model.name, fit)
        except ValidationError as error:
            messages.error(request, " ".join(error.messages))
        else:
            self.log_change(request, model, f"Saved what its check found: {fit}.")
            messages.success(request, f"Saved: {fit}.")
        return redirect(PAGE, pk)


def _share(route: Route, routes: QuerySet[Route]) -> str:
    usable = [each for each in routes if each.upstream.enabled]
    if route not in usable:
        return "disabled"
    first = [each for each in usable if each.fallback == usable[0].fallback]
    total = sum(each.weight for each in first) or 1
    return f"{route.weight / total:.0%}" if route in first else "fallback"
