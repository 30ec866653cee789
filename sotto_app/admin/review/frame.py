"""The admin's frame around the pages of runs."""

from typing import Any

from django.http import HttpRequest, HttpResponse

from sotto_app.admin.pages import page
from sotto_app.models import Run


def framed(
    request: HttpRequest, template: str, title: str, run: Run | None, **context: Any
) -> HttpResponse:
    """The theme makes its breadcrumbs from `opts` and `original`."""
    frame = {"run": run, "opts": Run._meta, "original": run}
    return page(request, f"review/{template}", title, **frame | context)
