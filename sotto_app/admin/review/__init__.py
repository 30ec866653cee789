"""The pages that review runs and try them again. Importing this registers the runs' pages."""

from collections.abc import Callable
from typing import Any

from django.contrib import admin
from django.http import HttpRequest
from django.urls import URLPattern

from sotto_app.admin.pages import admin_route
from sotto_app.admin.review import forks, runs
from sotto_app.models import Run


@admin.register(Run)
class RunAdmin(admin.ModelAdmin):
    """None of Django's forms is served, so nothing can edit a run or its steps."""

    def get_urls(self) -> list[URLPattern]:
        def page(address: str, view: Callable[..., Any], name: str, *more: str) -> URLPattern:
            return admin_route(address, view, f"sotto_app_run_{name}", "view_run", *more)

        return [
            page("", runs.list_runs, "changelist"),
            page("export/", runs.export_runs, "export"),
            page("<run:id>/", runs.show_run, "change"),
            page("<run:id>/change/", runs.show_run, "stock_address"),
            page("<run:id>/live/", runs.show_progress, "live"),
            page("<run:id>/messages/", runs.show_messages, "messages"),
            page("<run:id>/messages/<int:from_end>/", runs.show_message, "message"),
            page("<run:id>/steps/<int:position>/", runs.show_step, "step"),
            page("<run:id>/steps/<int:position>/request/", runs.show_request, "request"),
            page("<run:id>/neighbour/<slug:side>/", runs.open_neighbour, "neighbour"),
            page("<run:id>/file/", runs.download_file, "file"),
            page("<run:id>/rate/", runs.rate_run, "rate", "add_rating"),
            page("<run:id>/decide/", runs.decide_call, "decide", "change_run"),
            page("<run:id>/cancel/", runs.cancel_run, "cancel", "change_run"),
            page("<run:id>/fork/", forks.fork_run, "fork", "add_run"),
            page("<run:id>/compare/", forks.compare_runs, "compare"),
        ]

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Run | None = None) -> bool:
        return False
