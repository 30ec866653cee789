"""The frame and the permissions of the workshop's pages."""

from typing import Any

from django.contrib.admin.models import CHANGE, LogEntry
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.template.response import TemplateResponse
from django.utils.http import content_disposition_header

from sotto_app.admin import pages
from sotto_app.models import Skill, SkillVersion
from sotto_app.services.skills.editing import Author


def permissions(request: HttpRequest) -> dict[str, bool]:
    actions = ("view", "add", "change", "delete")
    may = {action: request.user.has_perm(f"sotto_app.{action}_skill") for action in actions}
    return may | {"view": may["view"] or may["change"] or may["add"]}


def require(request: HttpRequest, *actions: str) -> None:
    may = permissions(request)
    if not all(may[action] for action in actions):
        raise PermissionDenied


def author_of(
    request: HttpRequest, source: SkillVersion.Source = SkillVersion.Source.ADMIN
) -> Author:
    return Author(request.user.get_username(), source)


def log(request: HttpRequest, skill: Skill, flag: int = CHANGE) -> None:
    message = f"Saved version {skill.newest.number}."
    LogEntry.objects.log_actions(request.user.pk or 0, [skill], flag, message)


def download(data: bytes, name: str, kind: str = "application/octet-stream") -> HttpResponse:
    headers = {"Content-Disposition": content_disposition_header(True, name)}
    return HttpResponse(data, kind, headers=headers)


def fragment(request: HttpRequest, template: str, **context: Any) -> TemplateResponse:
    context["may"] = permissions(request)
    return TemplateResponse(request, f"sotto/skills/{template}.html", context)


def page(request: HttpRequest, template: str, title: str, **context: Any) -> TemplateResponse:
    frame = {"opts": Skill._meta, "may": permissions(request)}
    return pages.page(request, f"skills/{template}", title, **frame | context)
