"""The admin's home page. Each part shows only to those whose permissions open it."""

from typing import Any

from django.conf import settings
from django.http import HttpRequest

from sotto_app.admin.navigation import sidebar
from sotto_app.admin.review.charts import legend_of, traffic_charts
from sotto_app.models import Run
from sotto_app.services.review import indexing, overview

MOST_LISTED = 8
MOST_ROWS = 20


def home(request: HttpRequest, context: dict[str, Any]) -> dict[str, Any]:
    may = request.user.has_perm
    context |= {"title": "Home", "sections": sidebar(request)}
    if not Run.objects.exists():
        model = "MODEL" if settings.UPSTREAM_BASE_URL else "demo"
        context["first_call"] = {"url": request.build_absolute_uri("/v1"), "model": model}
        return context
    chosen = request.GET.get("period", "")
    chosen = chosen if chosen in overview.PERIODS else "day"
    period = overview.PERIODS[chosen]
    if may("sotto_app.view_tally"):
        subject = "skill" if request.GET.get("by") == "skill" else "model"
        traffic = overview.traffic(period)
        context |= {
            "periods": overview.PERIODS,
            "chosen": chosen,
            "period": period,
            "by": subject,
            "charts": traffic_charts(traffic, subject),
            "legend": legend_of(list(traffic.totals[subject])),
            "tables": {
                name: list(rows.items())[:MOST_ROWS] for name, rows in traffic.totals.items()
            },
            "is_behind": indexing.is_behind(),
        }
    if may("sotto_app.view_run"):
        waiting = Run.objects.filter(status=Run.Status.AWAITING_APPROVAL).order_by("id")
        context["waiting"] = waiting.defer("plan", "details")[:MOST_LISTED]
    if may("sotto_app.view_skill"):
        idle = overview.idle_skills(overview.PERIODS["month"].starts()[0])
        context["idle"] = list(idle[: MOST_ROWS + 1])
    return context
