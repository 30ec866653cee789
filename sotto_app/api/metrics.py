"""`GET /metrics`, for Prometheus with an administrator's key."""

from typing import Any

from django.http import HttpResponse
from rest_framework.request import Request
from rest_framework.views import APIView

from sotto_app.services.metrics import Collector


class MetricsView(APIView):
    schema = None

    def perform_content_negotiation(self, request: Request, force: bool = False) -> Any:
        """A scraper need not accept JSON, which only errors are written in."""
        return super().perform_content_negotiation(request, force=True)

    def get(self, request: Request) -> HttpResponse:
        from prometheus_client import generate_latest

        return HttpResponse(
            generate_latest(Collector()), "text/plain; version=0.0.4; charset=utf-8"
        )
