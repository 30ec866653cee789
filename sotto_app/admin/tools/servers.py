"""MCP servers: adding one, listing its tools and choosing among them."""

from functools import partial
from typing import Any

from django.conf import settings
from django.contrib import admin, messages
from django.db import transaction
from django.db.models import Count, Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import URLPattern, reverse
from django.utils.html import format_html
from django.utils.text import Truncator
from django.views.decorators.http import require_POST
from unfold.admin import ModelAdmin, TabularInline

from sotto_app.admin.pages import badges, route
from sotto_app.admin.tools.forms import AddressedForm, address_fields
from sotto_app.admin.tools.tools import FLAGS, STYLES, try_button
from sotto_app.models import McpServer, Tool
from sotto_app.models.fields import storable
from sotto_app.services.tools.registration import discover
from sotto_app.tools.tool import ToolError

PAGE = "admin:sotto_app_mcpserver_change"


class ToolChoices(TabularInline):
    model = Tool
    fields = ("tool", "enabled", *FLAGS, "trial")
    readonly_fields = ("tool", "trial")
    can_delete = False
    hide_title = True
    per_page = 100  # A form may have only so many fields.

    def has_add_permission(self, request: HttpRequest, obj: McpServer | None) -> bool:
        return False

    def tool(self, tool: Tool) -> str:
        return format_html(
            '<a class="sotto-link" href="{}">{}</a> {}<p class="sotto-muted">{}</p>',
            reverse("admin:sotto_app_tool_change", args=[tool.pk]),
            tool.name,
            badges(("No longer listed", "bad")) if tool.withdrawn else "",
            Truncator(tool.description).chars(160),
        )

    @admin.display(description="")
    def trial(self, tool: Tool) -> str:
        return try_button(tool)


@admin.register(McpServer)
class McpServerAdmin(ModelAdmin):
    list_display = ("name", "address", "chosen", "discovered_at")
    change_form_outer_before_template = "sotto/tools/server_head.html"

    class Media:
        css = STYLES

    def get_queryset(self, request: HttpRequest) -> QuerySet[McpServer]:
        listed = Q(tools__withdrawn=False)
        on = Count("tools", filter=listed & Q(tools__enabled=True))
        return super().get_queryset(request).annotate(listed=Count("tools", filter=listed), on=on)

    def get_form(self, request: HttpRequest, obj: McpServer | None = None, **kwargs: Any) -> Any:
        form = {} if _is_declared(obj) else {"form": AddressedForm}
        return super().get_form(request, obj, **kwargs | form)

    def get_fields(self, request: HttpRequest, obj: McpServer | None = None) -> list[str]:
        if obj and (_is_declared(obj) or not self.has_change_permission(request, obj)):
            return ["name", "address"]
        return ["name", *address_fields(obj)]

    def get_readonly_fields(self, request: HttpRequest, obj: McpServer | None = None) -> list[str]:
        return ["name", "address"] if _is_declared(obj) else ["address"]

    def get_inlines(self, request: HttpRequest, obj: McpServer | None) -> list[Any]:
        return [ToolChoices] if obj else []

    def address(self, server: McpServer) -> str:
        where = "in" if server.name in settings.SOTTO_MCP_SERVERS else "no longer in"
        return server.url or f"A command, {where} SOTTO_MCP_SERVERS"

    @admin.display(description="Tools on")
    def chosen(self, server: Any) -> str:
        return f"{server.on} of {server.listed}"

    def save_model(self, request: HttpRequest, obj: McpServer, form: Any, change: bool) -> None:
        super().save_model(request, obj, form, change)
        if {"url", "headers", "remove_headers"} & set(form.changed_data):
            # After the commit, since SQLite would hold up every trace while the server is asked.
            transaction.on_commit(partial(_list_tools, request, obj))

    def response_add(self, request: HttpRequest, obj: McpServer, *args: Any) -> HttpResponse:
        response = super().response_add(request, obj, *args)
        return redirect(PAGE, obj.pk) if "_save" in request.POST else response

    def get_urls(self) -> list[URLPattern]:
        view = require_POST(self.discover_view)
        own = route("<int:pk>/discover/", view, "sotto_app_mcpserver_discover", "change_mcpserver")
        return [own, *super().get_urls()]

    def discover_view(self, request: HttpRequest, pk: int) -> HttpResponse:
        _list_tools(request, get_object_or_404(McpServer, pk=pk))
        return redirect(PAGE, pk)


def _is_declared(server: McpServer | None) -> bool:
    return server is not None and not server.url


def _list_tools(request: HttpRequest, server: McpServer) -> None:
    try:
        found = discover(server)
    except ToolError as error:
        messages.error(request, f"Its tools could not be listed. {storable(str(error))[:500]}")
        return
    advice = " Turn on those that models may use." if found.new and server.url else ""
    messages.success(request, f"Tools listed: {found.listed}. New: {found.new}.{advice}")
    for name, reason in found.left_out.items():
        messages.warning(request, f"{name} is left out. {reason[:300]}")
