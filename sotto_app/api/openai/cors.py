"""Letting pages from the origins in `SOTTO_CORS_ORIGINS` call `/v1`."""

from django.conf import settings
from django.http import HttpRequest


def headers_for(request: HttpRequest) -> dict[str, str]:
    allowed = settings.SOTTO_CORS_ORIGINS
    if not allowed:
        return {}
    origin = request.META.get("HTTP_ORIGIN")
    if not origin or not any(each.rstrip("/") in (origin, "*") for each in allowed):
        return {"Vary": "Origin"}
    headers = {
        "Vary": "Origin",
        "Access-Control-Allow-Origin": origin,
        "Access-Control-Expose-Headers": "X-Sotto-Run-Id, X-Sotto-Run-Status, Retry-After",
    }
    if request.method == "OPTIONS":
        asked = request.META.get("HTTP_ACCESS_CONTROL_REQUEST_HEADERS", "authorization")
        headers["Access-Control-Allow-Headers"] = asked
        headers["Access-Control-Allow-Methods"] = "GET, POST, DELETE"
        headers["Access-Control-Max-Age"] = "600"
    return headers
