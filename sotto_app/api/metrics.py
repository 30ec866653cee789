"""`GET /metrics`, for Prometheus with an administrator's key."""

from typing import Any

from django.http import HttpResponse
from rest_framework.request import Request
from rest_framework.views import APIView


class MetricsView(APIView):
    schema = None

    def perform_content_negotiation(self, request: Request, force: bool = False) -> Any:
        """A scraper need not accept JSON, which only errors are written in."""
        return super().perform_content_negotiation(request, force=True)

    def get(self, request: Request) -> HttpResponse:
        from sotto_app.services.operations.prometheus import exposition

        return HttpResponse(exposition(), "text/plain; version=0.0.4; charset=utf-8")
