"""The catalogue's routes. Each is served at the root, and under a key's private address."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from django.http import HttpRequest, HttpResponse, JsonResponse
from django.urls import path
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_POST, require_safe

from sotto_app.api.middleware import download
from sotto_app.core.errors import RequestError
from sotto_app.services.access import keys
from sotto_app.services.access.keys import Caller
from sotto_app.services.skills import sharing
from sotto_app.skills.skill import standardize_name

SCHEMA = "https://schemas.agentskills.io/discovery/0.2.0/schema.json"


def _with_caller(view: Callable[..., HttpResponse]) -> Callable[..., HttpResponse]:
    """Pass the view its caller, or None for a visitor. A wrong key or address is refused."""

    @wraps(view)
    def serve(request: HttpRequest, token: str = "", **arguments: Any) -> HttpResponse:
        caller = None
        try:
            if token:
                caller = keys.authenticate_catalog(token)
            elif header := request.headers.get("Authorization"):
                caller = keys.authenticate(keys.active_keys.now(), header)
            response = view(request, caller, **arguments)
        except RequestError as error:
            response = JsonResponse({"detail": str(error)}, status=error.problem.status)
        response["Cache-Control"] = "private, no-cache"
        return response

    return csrf_exempt(serve)


@require_safe
@_with_caller
def show_index(request: HttpRequest, caller: Caller | None) -> HttpResponse:
    skills = [
        {
            "name": name,
            "description": sharing.describe(entry.skill),
            "type": "archive",
            "url": f"{name}.zip",
            "digest": sharing.compute_digest(entry),
        }
        for name, entry in sharing.list_shared(caller).items()
        if name.isascii() and name == standardize_name(name)  # The format allows no other.
    ]
    return JsonResponse({"$schema": SCHEMA, "skills": skills})


@require_safe
@_with_caller
def download_skill(request: HttpRequest, caller: Caller | None, name: str) -> HttpResponse:
    entry = sharing.list_shared(caller).get(name)
    if entry is None:
        raise RequestError("There is no such skill in this catalogue.", 404)
    return download(sharing.build_archive(entry), f"{name}.zip", "application/zip")


@_with_caller
@require_POST
def serve_mcp(request: HttpRequest, caller: Caller | None) -> HttpResponse:
    from sotto_app.api.catalog import mcp_server  # The SDK is large, and few servers need it.

    return mcp_server.answer(request, caller)


urlpatterns = [
    path(".well-known/agent-skills/index.json", show_index),
    path(".well-known/agent-skills/<slug:name>.zip", download_skill),
    path("mcp", serve_mcp),
]
