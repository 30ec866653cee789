"""DRF's view, run on the event loop."""

from typing import Any

from rest_framework.request import Request
from rest_framework.views import APIView

from sotto_app.api.authentication import HasKey, LoadedKeyAuthentication, caller_of
from sotto_app.api.bodies import parse_body
from sotto_app.api.openai.handler import LeanRequest
from sotto_app.api.openai.replies import Reply
from sotto_app.core.errors import RequestError
from sotto_app.core.messages import Json
from sotto_app.services.gateway.keys import keyring
from sotto_app.services.runs.idempotency import Once


class ProtocolView(APIView):
    """Its methods are async, return a `Reply`, raise `SottoError`, and never query directly."""

    permission_classes = [HasKey]
    http_method_names = ["get", "post", "delete"]

    async def dispatch(self, http: Any, **kwargs: Any) -> Reply:  # type: ignore[override]
        request = Request(http, authenticators=[LoadedKeyAuthentication(await keyring.get())])
        self.perform_authentication(request)
        self.check_permissions(request)
        name = http.method.lower()
        if name not in self.http_method_names or not hasattr(self, name):
            raise RequestError(f"This route does not take {http.method}.", 405)
        reply: Reply = await getattr(self, name)(request, **kwargs)
        return reply


async def json_body(request: Request) -> Json:
    assert isinstance(request._request, LeanRequest)
    body = parse_body(await request._request.read_body())
    if not isinstance(body, dict):
        raise RequestError("The request body must be a JSON object.")
    return body


def once_of(request: Request, body: Json) -> Once | None:
    """The route is part of what was asked, so a key never leads to another protocol's run."""
    http = request._request
    if header := http.META.get("HTTP_IDEMPOTENCY_KEY"):
        return Once.of(header, caller_of(request), body | {"": http.path.removesuffix("/")})
    return None
