"""The list of tools, a tool's form, and the page on which it is tried."""

import json
from time import monotonic
from typing import Any

from django.contrib import admin
from django.db.models import QuerySet, TextField
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.urls import URLPattern, reverse
from django.utils.html import format_html
from django.utils.text import Truncator
from unfold.admin import ModelAdmin
from unfold.widgets import UnfoldAdminTextareaWidget

from sotto_app.admin.deleting import PlainDeletion
from sotto_app.admin.pages import badges, page, route
from sotto_app.admin.tools.forms import HttpToolForm, ToolForm, address_fields
from sotto_app.core.messages import Json, parse_json
from sotto_app.models import Tool
from sotto_app.models.fields import storable
from sotto_app.services.skills.shelf import shelf
from sotto_app.services.tools.calling import try_tool
from sotto_app.services.tools.toolbox import why_off

FLAGS = ("read_only", "retry_safe", "needs_approval")
STYLES = {"all": ["sotto/tools.css"]}
_BLANKS = {"string": "", "integer": 0, "number": 0, "boolean": False, "array": []}


def try_button(tool: Tool) -> str:
    link = reverse("admin:sotto_app_tool_try", args=[tool.pk])
    return format_html('<a class="sotto-button" href="{}">Try</a>', link)


@admin.register(Tool)
class ToolAdmin(PlainDeletion, ModelAdmin):
    deletion_note = "with its links to models and skills"
    list_display = ("name", "summary", "source", "state", "given_to", "trial")
    list_filter = ("kind", "enabled", "needs_approval", "server")
    search_fields = ("name", "description")
    formfield_overrides = {TextField: {"widget": UnfoldAdminTextareaWidget({"rows": 3})}}
    change_form_before_template = "sotto/tools/tool_head.html"

    class Media:
        css = STYLES

    def get_queryset(self, request: HttpRequest) -> QuerySet[Tool]:
        tools = super().get_queryset(request)
        return tools.select_related("server").prefetch_related("offered_by", "skills")

    def get_form(self, request: HttpRequest, obj: Tool | None = None, **kwargs: Any) -> Any:
        form = HttpToolForm if _is_defined_here(obj) else ToolForm
        return super().get_form(request, obj, **kwargs | {"form": form})

    def get_readonly_fields(self, request: HttpRequest, obj: Tool | None = None) -> list[str]:
        return ["source", "schema", "given_to", *([] if _is_defined_here(obj) else ["description"])]

    def get_fieldsets(self, request: HttpRequest, obj: Tool | None = None) -> list[Any]:
        seen, called, offered = ["schema"], ["source"], ["given_to"]
        if obj is None or self.has_change_permission(request, obj):
            offered = ["models", "skills"]
            if _is_defined_here(obj):
                seen, called = ["parameters"], address_fields(obj)
        return [
            ("What the model sees", {"fields": ["name", "description", *seen]}),
            ("How it is called", {"fields": [*called, "timeout_seconds", *FLAGS]}),
            ("Where it is offered", {"fields": ["enabled", *offered]}),
        ]

    def save_related(self, request: HttpRequest, form: Any, formsets: Any, change: bool) -> None:
        super().save_related(request, form, formsets, change)
        form.instance.offered_by.set(form.cleaned_data["models"])

    @admin.display(description="Description")
    def summary(self, tool: Tool) -> str:
        return Truncator(tool.description).chars(80)

    @admin.display(description="From", ordering="kind")
    def source(self, tool: Tool) -> str:
        if tool.server:
            return f"MCP: {tool.server}"
        return f"Python: {tool.source_name}" if tool.kind == "python" else tool.get_kind_display()

    @admin.display(description="Parameters")
    def schema(self, tool: Tool) -> str:
        return format_html('<pre class="sotto-code">{}</pre>', _indented(tool.parameters))

    @admin.display(description="State")
    def state(self, tool: Tool) -> str:
        if why_off(tool):
            return badges(("Unavailable", "bad") if tool.withdrawn else ("Off", "muted"))
        approval = [("Needs approval", "warn")] if tool.needs_approval else []
        return badges(("On", "good"), *[("Read only", "info")] * tool.read_only, *approval)

    @admin.display(description="Offered with")
    def given_to(self, tool: Tool) -> str:
        skills = {*map(str, tool.skills.all()), *shelf.now().by_tool.get(tool.name, ())}
        names = [*map(str, tool.offered_by.all()), *(f"skill {name}" for name in sorted(skills))]
        return Truncator(", ".join(names)).chars(60) or "-"

    @admin.display(description="")
    def trial(self, tool: Tool) -> str:
        return try_button(tool)

    def get_list_display(self, request: HttpRequest) -> tuple[str, ...]:
        return self.list_display if self.has_change_permission(request) else self.list_display[:-1]

    def render_change_form(
        self, request: HttpRequest, context: Json, *args: Any, **kwargs: Any
    ) -> HttpResponse:
        context["why_off"] = context["original"] and why_off(context["original"])
        return super().render_change_form(request, context, *args, **kwargs)

    def get_urls(self) -> list[URLPattern]:
        own = route("<int:pk>/try/", self.try_view, "sotto_app_tool_try", "change_tool")
        return [own, *super().get_urls()]

    def try_view(self, request: HttpRequest, pk: int) -> HttpResponse:
        tool = get_object_or_404(Tool.objects.select_related("server"), pk=pk)
        arguments = request.POST.get("arguments", _indented(_blank(tool.spec.parameters)))
        context: Json = {"arguments": arguments, "schema": _indented(tool.parameters)}
        if request.method == "POST":
            self.log_change(request, tool, "Tried the tool.")
            began, result = monotonic(), try_tool(tool, arguments)
            error = parse_json(result.text) if result.failed else None
            context["result"] = {
                "failed": result.failed,
                "text": storable(error["error"] if error else result.text),
                "seconds": monotonic() - began,
            }
        return page(request, "tools/try", f"Try {tool}", opts=self.opts, original=tool, **context)


def _is_defined_here(tool: Tool | None) -> bool:
    return tool is None or tool.kind == Tool.Kind.HTTP


def _indented(value: Any) -> str:
    return storable(json.dumps(value, indent=2, ensure_ascii=False))


def _blank(schema: Any) -> Any:
    """A value to fill in, with the arguments that the schema requires."""
    if not isinstance(schema, dict):
        return None
    if choices := schema.get("enum"):
        return choices[0]
    if schema.get("type") == "object":
        properties, required = schema.get("properties", {}), schema.get("required")
        names = required if isinstance(required, list) else ()  # In draft 3 it is a boolean.
        return {name: _blank(properties.get(name)) for name in names}
    return _BLANKS.get(str(schema.get("type")))
