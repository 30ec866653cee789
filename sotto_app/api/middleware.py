"""The browser policy, body limit and error replies of the admin and `/api`."""

import logging
from typing import Any

from django.db import DataError
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.utils.deprecation import MiddlewareMixin
from django.utils.http import content_disposition_header
from rest_framework.response import Response
from rest_framework.views import exception_handler

from sotto_app.api.bodies import BodyReader, BodyReservation, Receive, Scope, Send
from sotto_app.core.errors import Problem, RequestError, SottoError
from sotto_app.services.platform.database import OUTAGE_ERRORS, DatabaseDown

logger = logging.getLogger(__name__)

# The admin's theme evaluates its Alpine.js attributes, and writes its colours in a style element.
POLICY = (
    "default-src 'self'; script-src 'self' 'unsafe-eval'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data:; object-src 'none'; base-uri 'none'; form-action 'self'; "
    "frame-ancestors 'none'"
)


class BrowserPolicy(MiddlewareMixin):
    def process_response(self, request: HttpRequest, response: HttpResponse) -> HttpResponse:
        response.headers.setdefault("Content-Security-Policy", POLICY)
        if not request.is_secure():  # A client would never send a secure cookie back this way.
            for cookie in response.cookies.values():
                cookie["secure"] = ""
        return response


def download(data: bytes, path: str, kind: str = "application/octet-stream") -> HttpResponse:
    """Return bytes that a browser saves, and never shows as a page of this origin."""
    headers = {
        "Content-Disposition": content_disposition_header(True, path.rpartition("/")[2]),
        "Content-Security-Policy": f"sandbox; {POLICY}",
    }
    return HttpResponse(data, kind, headers=headers)


class DatabaseFaults(MiddlewareMixin):
    """Turns an outage into a 503, and a value that no column can hold into a 400."""

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        if isinstance(error, (*OUTAGE_ERRORS, DatabaseDown)):
            logger.error("The database is unavailable", exc_info=error)
            message = "Sotto's database is unavailable. Try again in a moment."
            return _build_refusal(request.path, Problem(message, 503, retry_after="1"))
        if isinstance(error, DataError | UnicodeEncodeError):
            logger.warning("A request held a value that cannot be stored", exc_info=error)
            message = (
                "The request holds a value that cannot be stored: a NUL character, half a "
                "surrogate pair, or something too large for its field."
            )
            return _build_refusal(request.path, Problem(message))
        return None


def handle_exception(error: Exception, context: dict[str, Any]) -> HttpResponse | None:
    """Extend DRF's exception handler, so that any view of `/api` may raise a `SottoError`."""
    if not isinstance(error, SottoError):
        return exception_handler(error, context)
    problem = error.problem
    return Response(
        {"detail": problem.message}, problem.status, headers=_build_retry_header(problem)
    )


async def serve_limited(django: Any, scope: Scope, receive: Receive, send: Send) -> None:
    """Pass a request to stock Django, within the limits on its body.

    Django reads a whole body to disk before any check, and ignores one with no declared length.
    """
    declared = dict(scope["headers"]).get(b"content-length", b"").decode("latin-1")
    reader = BodyReader(receive, declared, reservation := BodyReservation())

    async def receive_limited() -> dict[str, Any]:
        message = await reader.read()
        if not declared and message["type"] == "http.request" and not message.get("more_body"):
            scope["headers"] = [*scope["headers"], (b"content-length", b"%d" % reader.size)]
        return message

    try:
        await reader.begin()
        await django(scope, receive_limited, send)
    except RequestError as error:  # Django lets only the reader's errors through.
        await _refuse(scope, send, error.problem)
    finally:
        reservation.shrink()


async def _refuse(scope: Scope, send: Send, problem: Problem) -> None:
    response = _build_refusal(scope["path"], problem)
    response["Content-Length"] = len(response.content)
    headers = [(name.encode(), value.encode()) for name, value in response.items()]
    await send({"type": "http.response.start", "status": response.status_code, "headers": headers})
    await send({"type": "http.response.body", "body": response.content})


def _build_refusal(path: str, problem: Problem) -> HttpResponse:
    """Return an error in DRF's shape for a program, or as plain text for a person."""
    headers = _build_retry_header(problem)
    if path.startswith("/api/"):
        return JsonResponse({"detail": problem.message}, status=problem.status, headers=headers)
    kind = "text/plain; charset=utf-8"
    return HttpResponse(problem.message, kind, status=problem.status, headers=headers)


def _build_retry_header(problem: Problem) -> dict[str, str]:
    return {"Retry-After": problem.retry_after} if problem.retry_after else {}
