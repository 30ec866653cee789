"""The pages that read runs: the list, a run, and the home page."""

from collections.abc import Callable
from typing import Any

from django.contrib import admin
from django.http import HttpRequest
from django.urls import URLPattern

from sotto_app.admin.pages import route
from sotto_app.admin.review import actions, run_list, run_page, texts
from sotto_app.models import Run


@admin.register(Run)
class RunAdmin(admin.ModelAdmin):
    """None of Django's forms is served, so nothing can edit a run or its steps."""

    def get_urls(self) -> list[URLPattern]:
        def page(address: str, view: Callable[..., Any], name: str, *more: str) -> URLPattern:
            return route(address, view, f"sotto_app_run_{name}", "view_run", *more)

        return [
            page("", run_list.run_list, "changelist"),
            page("export/", run_list.export, "export"),
            page("<uuid:id>/", run_page.run_page, "change"),
            page("<uuid:id>/change/", run_page.run_page, "stock_address"),
            page("<uuid:id>/live/", run_page.live, "live"),
            page("<uuid:id>/conversation/", run_page.conversation, "conversation"),
            page("<uuid:id>/messages/", texts.messages, "messages"),
            page("<uuid:id>/steps/<int:position>/", texts.whole_step, "step"),
            page("<uuid:id>/steps/<int:position>/request/", texts.upstream_request, "request"),
            page("<uuid:id>/neighbour/<slug:side>/", run_list.neighbour, "neighbour"),
            page("<uuid:id>/rate/", actions.rate, "rate", "add_rating"),
            page("<uuid:id>/decide/", actions.decide, "decide", "change_run"),
            page("<uuid:id>/cancel/", actions.cancel, "cancel", "change_run"),
        ]

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Run | None = None) -> bool:
        return False
