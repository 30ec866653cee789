"""Signing in through an OpenID Connect provider, and mapping its groups."""

import logging
from typing import Any

from django.conf import settings
from django.contrib import admin, auth, messages
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import path, reverse
from django.utils.http import url_has_allowed_host_and_scheme
from django.views.decorators.cache import never_cache
from unfold.admin import ModelAdmin

from sotto_app.admin.pages import Checkboxes
from sotto_app.models import ProviderGroup
from sotto_app.services.access.sign_on import admit

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 10
NEXT = "sign_on_next"
UNREACHABLE = "The identity provider did not answer as expected. A local account can still sign in."


@admin.register(ProviderGroup)
class ProviderGroupAdmin(Checkboxes, ModelAdmin):
    list_display = ("name", "gives")
    search_fields = ("name",)

    def gives(self, group: ProviderGroup) -> str:
        return ", ".join(map(str, [*group.teams.all(), *group.roles.all()]))


def _build_client() -> Any:
    if not settings.SOTTO_OIDC_ISSUER:
        raise Http404
    from authlib.integrations.django_client import OAuth  # Few installations need it.

    issuer = settings.SOTTO_OIDC_ISSUER.rstrip("/")
    return OAuth().register(
        "provider",
        client_id=settings.SOTTO_OIDC_CLIENT_ID,
        client_secret=settings.SOTTO_OIDC_CLIENT_SECRET or None,
        server_metadata_url=f"{issuer}/.well-known/openid-configuration",
        client_kwargs={
            "scope": settings.SOTTO_OIDC_SCOPES,
            "code_challenge_method": "S256",
            "default_timeout": TIMEOUT_SECONDS,
        },
    )


@never_cache
def start(request: HttpRequest) -> HttpResponse:
    client, page = _build_client(), request.GET.get("next", "")
    is_own_page = url_has_allowed_host_and_scheme(page, request.get_host())
    request.session[NEXT] = page if is_own_page else reverse("admin:index")
    try:
        return client.authorize_redirect(
            request, request.build_absolute_uri(reverse("sign_on:finish"))
        )
    except (OSError, RuntimeError, ValueError) as error:
        return _report_unreachable(request, error)


@never_cache
def finish(request: HttpRequest) -> HttpResponse:
    client = _build_client()
    from authlib.common.errors import AuthlibBaseError

    try:
        token = client.authorize_access_token(request)
        if "id_token" not in token:
            return _refuse(
                request, "The provider sent no ID token. The scopes must include openid."
            )
        claims = dict(token["userinfo"])
        # Some providers keep the ID token small, and give the rest only when asked.
        has_more = "userinfo_endpoint" in client.server_metadata
        if has_more and settings.SOTTO_OIDC_GROUPS_CLAIM not in claims:
            claims = {**client.userinfo(token=token), **claims}
    except AuthlibBaseError as error:
        logger.warning("A sign-on was refused: %r", str(error.error)[:100])
        return _refuse(request, "The sign-on was refused, or took too long. Try again.")
    except (OSError, RuntimeError, ValueError) as error:
        return _report_unreachable(request, error)
    user = admit(claims)
    if user is None:
        return _refuse(request, "You have no access to Sotto. Ask an administrator for a group.")
    page = request.session.pop(NEXT, "admin:index")
    auth.login(request, user)
    return redirect(page)


def _report_unreachable(request: HttpRequest, error: Exception) -> HttpResponse:
    logger.warning("The identity provider at SOTTO_OIDC_ISSUER failed: %s", type(error).__name__)
    return _refuse(request, UNREACHABLE)


def _refuse(request: HttpRequest, reason: str) -> HttpResponse:
    messages.error(request, reason)
    return redirect("admin:login")


app_name = "sign_on"
urlpatterns = [path("", start, name="start"), path("callback/", finish, name="finish")]
