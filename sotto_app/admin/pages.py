"""Routing, guarding and framing a page that is none of Django's stock lists and forms."""

from collections.abc import Callable
from typing import Any

from django.contrib import admin
from django.contrib.auth.decorators import permission_required
from django.http import HttpRequest
from django.template.response import TemplateResponse
from django.urls import URLPattern, path
from django.utils.html import format_html_join


def route(address: str, view: Callable[..., Any], name: str, *permissions: str) -> URLPattern:
    """For signed-in staff who have all of these permissions, such as `view_run`."""
    needed = [f"sotto_app.{permission}" for permission in permissions]
    guarded = permission_required(needed, raise_exception=True)(view)
    return path(address, admin.site.admin_view(guarded), name=name)


def page(request: HttpRequest, template: str, title: str, **context: Any) -> TemplateResponse:
    frame = admin.site.each_context(request) | {"title": title}
    return TemplateResponse(request, f"sotto/{template}.html", frame | context)


def badges(*labelled: tuple[str, str]) -> str:
    """Each is a label and its tone: good, warn, bad, info or muted."""
    return format_html_join(" ", '<span class="sotto-badge sotto-{1}">{0}</span>', labelled)
