"""What holds for every page of the admin and every route of `/api`."""

import logging

from django.db import DataError
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.utils.deprecation import MiddlewareMixin

from sotto_app.core.errors import Problem
from sotto_app.services.database import OUTAGE, DatabaseDown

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


class DatabaseFaults(MiddlewareMixin):
    """An outage is a 503, and a value that no column can hold is a 400."""

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        if isinstance(error, (*OUTAGE, DatabaseDown)):
            logger.error("The database is unavailable", exc_info=error)
            message = "Sotto's database is unavailable. Try again in a moment."
            return refusal(request.path, Problem(message, 503, retry_after="1"))
        if isinstance(error, DataError | UnicodeEncodeError):
            logger.warning("A request held a value that cannot be stored", exc_info=error)
            message = (
                "The request holds a value that cannot be stored: a NUL character, half a "
                "surrogate pair, or something too large for its field."
            )
            return refusal(request.path, Problem(message))
        return None


def refusal(path: str, problem: Problem) -> HttpResponse:
    """In the shape of DRF's errors for a program, and as plain text for a person."""
    headers = {"Retry-After": problem.retry_after} if problem.retry_after else {}
    if path.startswith("/api/"):
        return JsonResponse({"detail": problem.message}, status=problem.status, headers=headers)
    kind = "text/plain; charset=utf-8"
    return HttpResponse(problem.message, kind, status=problem.status, headers=headers)
