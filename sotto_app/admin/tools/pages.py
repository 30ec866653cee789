"""The admin pages for tools, MCP servers and memory."""

import json
from functools import partial
from time import monotonic
from typing import Any

from django.conf import settings
from django.contrib import admin, messages
from django.db import transaction
from django.db.models import Count, Q, QuerySet, TextField
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import URLPattern, reverse
from django.utils.html import format_html
from django.utils.text import Truncator
from django.views.decorators.http import require_POST
from unfold.admin import ModelAdmin, TabularInline
from unfold.widgets import UnfoldAdminTextareaWidget

from sotto_app.admin.pages import PlainDeletion, admin_route, render_badges, render_page
from sotto_app.admin.scoping import ScopedFormAdmin, narrow
from sotto_app.admin.tools.forms import (
    EndpointForm,
    FlagsForm,
    HttpToolForm,
    MemoryForm,
    ToolForm,
    find_memory_tools,
    list_endpoint_fields,
)
from sotto_app.core.codec import make_storable
from sotto_app.core.messages import Json
from sotto_app.models import McpServer, Memory, Skill, Tool
from sotto_app.models.tools import FLAGS
from sotto_app.services.access import audit
from sotto_app.services.skills.catalog import skill_catalog
from sotto_app.services.tools.kinds import MEMORY_KIND
from sotto_app.services.tools.registration import (
    check_tools,
    register_declared,
    register_server_tools,
)
from sotto_app.services.tools.registry import (
    TOOL_KINDS,
    describe_source,
    explain_unavailable,
    list_kind_choices,
    try_tool,
)
from sotto_app.tools.tool import ToolError

STYLES = {"all": ["sotto/tools.css"]}
_BLANK_VALUES = {"string": "", "integer": 0, "number": 0, "boolean": False, "array": []}


def _render_try_button(tool: Tool) -> str:
    link = reverse("admin:sotto_app_tool_try", args=[tool.pk])
    return format_html('<a class="sotto-button" href="{}">Try</a>', link)


class KindFilter(admin.SimpleListFilter):
    title = "kind"
    parameter_name = "kind__exact"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return list_kind_choices()

    def queryset(self, request: HttpRequest, queryset: QuerySet[Tool]) -> QuerySet[Tool]:
        if self.value():
            return queryset.filter(kind=self.value())
        return queryset


@admin.register(Tool)
class ToolAdmin(ScopedFormAdmin, PlainDeletion, ModelAdmin):
    deletion_note = "with its links to models and skills"
    list_display = ("name", "summary", "source", "status", "offered_with", "try_button")
    list_filter = (KindFilter, "enabled", "needs_approval", "server")
    search_fields = ("name", "description")
    formfield_overrides = {TextField: {"widget": UnfoldAdminTextareaWidget({"rows": 3})}}
    change_form_before_template = "sotto/tools/tool_head.html"

    class Media:
        css = STYLES

    def get_queryset(self, request: HttpRequest) -> QuerySet[Tool]:
        tools = super().get_queryset(request)
        return tools.select_related("server").prefetch_related("offered_by", "skills")

    def get_form(self, request: HttpRequest, obj: Tool | None = None, **kwargs: Any) -> Any:
        form = HttpToolForm if _has_editable_definition(obj) else ToolForm
        return super().get_form(request, obj, **kwargs | {"form": form})

    def get_readonly_fields(self, request: HttpRequest, obj: Tool | None = None) -> list[str]:
        fields = ["source", "schema", "offered_with"]
        if not _has_editable_definition(obj):
            fields.append("description")
        return fields

    def get_fieldsets(self, request: HttpRequest, obj: Tool | None = None) -> list[Any]:
        definition, address, offered = ["schema"], ["source"], ["offered_with"]
        if obj is None or self.has_change_permission(request, obj):
            offered = ["models", "skills"]
            if _has_editable_definition(obj):
                definition, address = ["parameters"], list_endpoint_fields(obj)
        flags = ["read_only", "retry_safe", "needs_approval"]
        if not (obj and obj.kind in TOOL_KINDS and TOOL_KINDS[obj.kind].has_own_limits):
            flags.insert(0, "timeout_seconds")
        return [
            ("What the model sees", {"fields": ["name", "description", *definition]}),
            ("How it is called", {"fields": [*address, *flags]}),
            ("Where it is offered", {"fields": ["enabled", *offered]}),
        ]

    def save_related(self, request: HttpRequest, form: Any, formsets: Any, change: bool) -> None:
        super().save_related(request, form, formsets, change)
        form.instance.offered_by.set(form.cleaned_data["models"])

    @admin.display(description="Description")
    def summary(self, tool: Tool) -> str:
        return Truncator(tool.description).chars(80)

    @admin.display(description="Source", ordering="kind")
    def source(self, tool: Tool) -> str:
        return describe_source(tool)

    @admin.display(description="Parameters")
    def schema(self, tool: Tool) -> str:
        return format_html('<pre class="sotto-code">{}</pre>', _format_json(tool.parameters))

    @admin.display(description="Status")
    def status(self, tool: Tool) -> str:
        if tool.withdrawn:
            return render_badges(("Unavailable", "bad"))
        if explain_unavailable(tool):
            return render_badges(("Off", "muted"))
        badges = [("On", "good")]
        if tool.read_only:
            badges.append(("Read only", "info"))
        if tool.needs_approval:
            badges.append(("Needs approval", "warn"))
        return render_badges(*badges)

    @admin.display(description="Offered with")
    def offered_with(self, tool: Tool) -> str:
        """Return the names of the models and skills that offer the tool."""
        skills = {*map(str, tool.skills.all()), *skill_catalog.now().by_tool.get(tool.name, ())}
        skills = set(narrow(Skill.objects.filter(name__in=skills)).values_list("name", flat=True))
        names = [*map(str, tool.offered_by.all()), *(f"skill {name}" for name in sorted(skills))]
        return Truncator(", ".join(names)).chars(60) or "-"

    @admin.display(description="")
    def try_button(self, tool: Tool) -> str:
        return _render_try_button(tool)

    def get_list_display(self, request: HttpRequest) -> tuple[str, ...]:
        if self.has_change_permission(request):
            return self.list_display
        return tuple(column for column in self.list_display if column != "try_button")

    def render_change_form(
        self, request: HttpRequest, context: Json, *args: Any, **kwargs: Any
    ) -> HttpResponse:
        if tool := context["original"]:
            context["unavailable_reason"] = explain_unavailable(tool)
        return super().render_change_form(request, context, *args, **kwargs)

    def get_urls(self) -> list[URLPattern]:
        route = admin_route("<int:pk>/try/", self.try_view, "sotto_app_tool_try", "change_tool")
        return [route, *super().get_urls()]

    def try_view(self, request: HttpRequest, pk: int) -> HttpResponse:
        """Show a form for a tool's arguments, and on POST call the tool and show its result."""
        tool = get_object_or_404(Tool.objects.select_related("server"), pk=pk)
        arguments = request.POST.get(
            "arguments", _format_json(_build_blank_value(tool.spec.parameters))
        )
        context: Json = {"arguments": arguments, "schema": _format_json(tool.parameters)}
        if request.method == "POST":
            self.log_change(request, tool, "Tried the tool.")
            audit.record("called", tool)
            started = monotonic()
            result = try_tool(tool, arguments)
            text = result.text
            if result.failed:
                text = json.loads(text)["error"]
            context["result"] = {
                "failed": result.failed,
                "text": make_storable(text),
                "seconds": monotonic() - started,
            }
        return render_page(
            request, "tools/try", f"Try {tool}", opts=self.opts, original=tool, **context
        )


def _has_editable_definition(tool: Tool | None) -> bool:
    """Return whether the form edits the tool's whole definition, as for a new or an HTTP tool."""
    return tool is None or not tool.is_declared


def _format_json(value: Any) -> str:
    return make_storable(json.dumps(value, indent=2, ensure_ascii=False))


def _build_blank_value(schema: Any) -> Any:
    """Return a value for a person to fill in, with the arguments that the schema requires."""
    if not isinstance(schema, dict):
        return None
    if choices := schema.get("enum"):
        return choices[0]
    if schema.get("type") == "object":
        properties, required = schema.get("properties", {}), schema.get("required")
        if not isinstance(required, list):  # In draft 3 it is a boolean.
            return {}
        return {name: _build_blank_value(properties.get(name)) for name in required}
    return _BLANK_VALUES.get(str(schema.get("type")))


SERVER_PAGE = "admin:sotto_app_mcpserver_change"


class ServerToolInline(TabularInline):
    model = Tool
    form = FlagsForm
    fields = ("tool", *FLAGS, "try_button")
    readonly_fields = ("tool", "try_button")
    can_delete = False
    hide_title = True
    per_page = 100  # A form may have only so many fields.

    def has_add_permission(self, request: HttpRequest, obj: McpServer | None) -> bool:
        return False

    def tool(self, tool: Tool) -> str:
        """Return the tool's linked name, with the start of its description."""
        badge = ""
        if tool.withdrawn:
            badge = render_badges(("No longer listed", "bad"))
        return format_html(
            '<a class="sotto-link" href="{}">{}</a> {}<p class="sotto-muted">{}</p>',
            reverse("admin:sotto_app_tool_change", args=[tool.pk]),
            tool.name,
            badge,
            Truncator(tool.description).chars(160),
        )

    @admin.display(description="")
    def try_button(self, tool: Tool) -> str:
        return _render_try_button(tool)


@admin.register(McpServer)
class McpServerAdmin(ModelAdmin):
    list_display = ("name", "address", "enabled_tools", "discovered_at")
    change_form_outer_before_template = "sotto/tools/server_head.html"

    class Media:
        css = STYLES

    def get_queryset(self, request: HttpRequest) -> QuerySet[McpServer]:
        listed = Q(tools__withdrawn=False)
        servers = super().get_queryset(request)
        return servers.annotate(
            listed_count=Count("tools", filter=listed),
            enabled_count=Count("tools", filter=listed & Q(tools__enabled=True)),
        )

    def get_form(self, request: HttpRequest, obj: McpServer | None = None, **kwargs: Any) -> Any:
        if not _is_stdio_server(obj):
            kwargs["form"] = EndpointForm
        return super().get_form(request, obj, **kwargs)

    def get_fields(self, request: HttpRequest, obj: McpServer | None = None) -> list[str]:
        if obj and (_is_stdio_server(obj) or not self.has_change_permission(request, obj)):
            return ["name", "address"]
        return ["name", *list_endpoint_fields(obj)]

    def get_readonly_fields(self, request: HttpRequest, obj: McpServer | None = None) -> list[str]:
        if _is_stdio_server(obj):
            return ["name", "address"]
        return ["address"]

    def get_inlines(self, request: HttpRequest, obj: McpServer | None) -> list[Any]:
        return [ServerToolInline] if obj else []

    def address(self, server: McpServer) -> str:
        if server.url:
            return server.url
        if server.name in settings.SOTTO_MCP_SERVERS:
            return "A command, in SOTTO_MCP_SERVERS"
        return "A command, no longer in SOTTO_MCP_SERVERS"

    @admin.display(description="Enabled tools")
    def enabled_tools(self, server: Any) -> str:
        return f"{server.enabled_count} of {server.listed_count}"

    def save_model(self, request: HttpRequest, obj: McpServer, form: Any, change: bool) -> None:
        super().save_model(request, obj, form, change)
        if {"url", "headers", "remove_headers"} & set(form.changed_data):
            # After the commit, since SQLite would hold up every trace while the server is asked.
            transaction.on_commit(partial(_discover_and_report, request, obj))

    def response_add(self, request: HttpRequest, obj: McpServer, *args: Any) -> HttpResponse:
        """Go to the new server's page after Save, where its tools are chosen."""
        response = super().response_add(request, obj, *args)
        if "_save" in request.POST:
            return redirect(SERVER_PAGE, obj.pk)
        return response

    def get_urls(self) -> list[URLPattern]:
        view = require_POST(self.discover_view)
        route = admin_route(
            "<int:pk>/discover/", view, "sotto_app_mcpserver_discover", "change_mcpserver"
        )
        return [route, *super().get_urls()]

    def discover_view(self, request: HttpRequest, pk: int) -> HttpResponse:
        """List a server's tools again, and return to its page."""
        _discover_and_report(request, get_object_or_404(McpServer, pk=pk))
        return redirect(SERVER_PAGE, pk)


def _is_stdio_server(server: McpServer | None) -> bool:
    """Return whether the server is a command in the settings, which the admin cannot edit."""
    return server is not None and not server.url


def _discover_and_report(request: HttpRequest, server: McpServer) -> None:
    """Register the server's tools, and show the outcome as messages on the next page."""
    try:
        found = register_server_tools(server)
    except ToolError as error:
        messages.error(request, f"Its tools could not be listed. {make_storable(str(error))[:500]}")
        return
    summary = f"Tools listed: {found.listed}. New: {found.new}."
    if found.new and server.url:
        summary += " Turn on those that models may use."
    messages.success(request, summary)
    for name, reason in found.skipped.items():
        messages.warning(request, f"{name} is left out. {reason[:300]}")


@admin.register(Memory)
class MemoryAdmin(ModelAdmin):
    form = MemoryForm
    change_form_before_template = "sotto/tools/memory_head.html"

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Memory | None = None) -> bool:
        return False

    def get_object(self, request: HttpRequest, *args: Any) -> Memory:
        return Memory.objects.first() or Memory(pk=1)

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        """Show the form of the only row in place of a list."""
        return self.change_view(request, "1")

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> HttpResponse:
        context |= {
            "title": "Memory",
            "show_save_and_continue": False,
            "from_settings": bool(settings.STIGMEM_URL),
            "tools": find_memory_tools().filter(withdrawn=False),
        }
        return super().render_change_form(request, context, *args, **kwargs)

    def get_fields(self, request: HttpRequest, obj: Any = None) -> list[str]:
        may_change = self.has_change_permission(request)
        if settings.STIGMEM_URL:
            return ["models"] if may_change else []
        if not may_change:
            return ["url", "source_entity"]
        if obj.sealed_api_key:
            return ["url", "api_key", "remove_api_key", "source_entity", "models"]
        return ["url", "api_key", "source_entity", "models"]

    def save_model(self, request: HttpRequest, obj: Memory, form: Any, change: bool) -> None:
        obj.save()
        register_declared([MEMORY_KIND])
        form.attach_tools()
        if Memory.is_on():
            transaction.on_commit(partial(_report_health, request))


def _report_health(request: HttpRequest) -> None:
    """Check the memory node, and show the result as a message on the next page."""
    for check in check_tools([MEMORY_KIND]):
        level = messages.SUCCESS if check.ok else messages.ERROR
        messages.add_message(request, level, check.detail)
