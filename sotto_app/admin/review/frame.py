"""The admin's frame around the pages of runs."""

from typing import Any

from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from sotto_app.models import Run


def framed(
    request: HttpRequest, template: str, title: str, run: Run | None, **context: Any
) -> HttpResponse:
    """The theme makes its breadcrumbs from `opts` and `original`."""
    frame = {"title": title, "run": run, "opts": Run._meta, "original": run}
    context = admin.site.each_context(request) | frame | context
    return render(request, f"sotto/review/{template}.html", context)
