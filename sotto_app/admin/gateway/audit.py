"""The audit log, which nobody can edit."""

from typing import Any

from django.contrib import admin
from django.http import HttpRequest
from django.utils.html import format_html_join
from unfold.admin import ModelAdmin

from sotto_app.admin.pages import get_caller
from sotto_app.core.codec import make_storable
from sotto_app.models import AuditEntry


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        value = ", ".join(map(str, value))
    return "none" if value in (None, "") else make_storable(str(value))


@admin.register(AuditEntry)
class AuditAdmin(ModelAdmin):
    list_display = fields = ("created_at", "actor", "source", "action", "subject", "details")
    list_display_links = None
    list_filter = ("source", "action", "created_at")
    search_fields = ("actor", "subject", "changes")

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return super().has_view_permission(request) and not get_caller(request).teams

    def has_add_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    has_change_permission = has_delete_permission = has_add_permission

    def details(self, entry: AuditEntry) -> str:
        rows = ((name, *map(_format_value, pair)) for name, pair in entry.changes.items())
        return format_html_join("", "<p>{}: {} → {}</p>", rows)
