"""API keys as DRF sees them. A view finds its `Caller` in `request.auth`."""

from typing import Any

from rest_framework.authentication import BaseAuthentication
from rest_framework.exceptions import AuthenticationFailed
from rest_framework.permissions import BasePermission
from rest_framework.request import Request

from sotto_app.core.errors import RequestError
from sotto_app.services.gateway.keys import Caller, identify, keyring


class KeyAuthentication(BaseAuthentication):
    def authenticate(self, request: Request) -> tuple[None, Caller]:
        try:
            return None, identify(keyring.now(), request.META.get("HTTP_AUTHORIZATION", ""))
        except RequestError as error:
            raise AuthenticationFailed(str(error)) from None

    def authenticate_header(self, request: Request) -> str:
        return "Bearer"


class LoadedKeyAuthentication(BaseAuthentication):
    """For a view on the event loop, which has awaited the keys and must not query."""

    def __init__(self, callers: dict[str, Caller]) -> None:
        self._callers = callers

    def authenticate(self, request: Request) -> tuple[None, Caller]:
        meta = request._request.META
        # Azure's clients send the key in a header of its own.
        azure = f"Bearer {meta['HTTP_API_KEY']}" if "HTTP_API_KEY" in meta else ""
        return None, identify(self._callers, meta.get("HTTP_AUTHORIZATION") or azure)


def caller_of(request: Request) -> Caller:
    assert isinstance(request.auth, Caller)
    return request.auth


class HasKey(BasePermission):
    def has_permission(self, request: Request, view: Any) -> bool:
        return isinstance(request.auth, Caller)


class IsAdministrator(BasePermission):
    message = "This needs an administrator's key."

    def has_permission(self, request: Request, view: Any) -> bool:
        return isinstance(request.auth, Caller) and request.auth.is_admin
