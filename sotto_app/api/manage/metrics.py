"""`GET /metrics`, for Prometheus with an administrator's key."""

from typing import Any

from django.http import HttpResponse
from rest_framework.request import Request
from rest_framework.views import APIView

from sotto_app.services.operations.monitoring import render_metrics


class MetricsView(APIView):
    schema = None

    def perform_content_negotiation(self, request: Request, force: bool = False) -> Any:
        """Ignore `Accept`: only errors are JSON, and a scraper need not accept that."""
        return super().perform_content_negotiation(request, force=True)

    def get(self, request: Request) -> HttpResponse:
        return HttpResponse(render_metrics(), "text/plain; version=0.0.4; charset=utf-8")
