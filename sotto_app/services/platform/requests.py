"""The request that the admin or `/api` is serving, for form fields and signal receivers."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar

from asgiref.sync import markcoroutinefunction
from django.http import HttpRequest
from django.http.response import HttpResponseBase

current_request: ContextVar[HttpRequest] = ContextVar("current_request")


class CurrentRequest:
    """Middleware that sets `current_request`."""

    sync_capable = False
    async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Awaitable[HttpResponseBase]]) -> None:
        self.get_response = get_response
        markcoroutinefunction(self)

    async def __call__(self, request: HttpRequest) -> HttpResponseBase:
        token = current_request.set(request)
        try:
            return await self.get_response(request)
        finally:
            current_request.reset(token)
