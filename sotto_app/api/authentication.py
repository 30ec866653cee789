"""API keys as DRF sees them. A view finds its `Caller` in `request.auth`."""

from typing import Any

from rest_framework.authentication import BaseAuthentication
from rest_framework.exceptions import AuthenticationFailed
from rest_framework.permissions import BasePermission
from rest_framework.request import Request

from sotto_app.core.errors import RequestError
from sotto_app.services.access.keys import Caller, active_keys, authenticate


class KeyAuthentication(BaseAuthentication):
    def authenticate(self, request: Request) -> tuple[None, Caller]:
        try:
            return None, authenticate(active_keys.now(), request.META.get("HTTP_AUTHORIZATION", ""))
        except RequestError as error:
            raise AuthenticationFailed(str(error)) from None

    def authenticate_header(self, request: Request) -> str:
        return "Bearer"


class LoadedKeyAuthentication(BaseAuthentication):
    """Checks a key against those already loaded, since a view on the event loop cannot query."""

    def __init__(self, callers: dict[str, Caller]) -> None:
        self._callers = callers

    def authenticate(self, request: Request) -> tuple[None, Caller]:
        meta = request._request.META
        # Anthropic's and Azure's clients send the key in headers of their own.
        key = meta.get("HTTP_X_API_KEY") or meta.get("HTTP_API_KEY") or ""
        return None, authenticate(self._callers, meta.get("HTTP_AUTHORIZATION") or f"Bearer {key}")


def get_caller(request: Request) -> Caller:
    assert isinstance(request.auth, Caller)
    return request.auth


class HasKey(BasePermission):
    def has_permission(self, request: Request, view: Any) -> bool:
        return isinstance(request.auth, Caller)


class IsAdministrator(BasePermission):
    message = "This needs an administrator's key."

    def has_permission(self, request: Request, view: Any) -> bool:
        return isinstance(request.auth, Caller) and request.auth.is_admin
