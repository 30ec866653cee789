from collections.abc import Callable
from typing import Any

from django.contrib import admin
from django.contrib.auth.decorators import permission_required
from django.urls import URLPattern, path

from sotto_app.admin.trying import forks, playground

RUN = "sotto_app/run/<uuid:id>"


def _page(route: str, view: Callable[..., Any], *permissions: str) -> URLPattern:
    needed = [f"sotto_app.{name}" for name in permissions]
    guarded = permission_required(needed, raise_exception=True)(view)
    return path(route, admin.site.admin_view(guarded), name=view.__name__)


app_name = "trying"
urlpatterns = [
    _page("playground/", playground.playground, "add_run"),
    _page("playground/turn/", playground.turn, "add_run"),
    _page(f"{RUN}/fork/", forks.fork, "view_run", "add_run"),
    _page(f"{RUN}/compare/", forks.compare, "view_run"),
]
