"""The admin's home page, with its traffic charts. A template draws them, so they need no script."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from django.conf import settings
from django.http import HttpRequest

from sotto_app.admin.pages import build_sidebar
from sotto_app.admin.review.runs import list_visible_runs, narrow_to_visible
from sotto_app.models import Run, RunSkill, Tally
from sotto_app.services.review import indexing, search, statistics
from sotto_app.services.review.statistics import Segment, Sums, Traffic, stack_segments
from sotto_app.templatetags.review import dollars, figure, seconds

COLOURS = 5  # The names after these share one more.

MAX_WAITING = 8
MAX_ROWS = 20


class Column(NamedTuple):
    when: str
    label: str
    segments: list[Segment]


@dataclass(frozen=True, slots=True)
class Chart:
    title: str
    headline: str
    note: str
    top: str
    columns: list[Column]
    is_stacked: bool


class Measure(NamedTuple):
    title: str
    read: Callable[[Sums], float | None]
    show: Callable[[float | None], str]
    note: Callable[[Sums], str]
    is_stacked: bool = True


def _average(value: float | None, sums: Sums) -> float:
    return (value or 0) / (sums.runs or 1)


MEASURES = (
    Measure("Runs", lambda s: s.runs, figure, lambda s: ""),
    Measure("Errors", lambda s: s.failures, figure, lambda s: f"{s.failure_percent:.1f}% of runs"),
    Measure("p50 latency", lambda s: s.p50_seconds, seconds, lambda s: "half take less", False),
    Measure("p95 latency", lambda s: s.p95_seconds, seconds, lambda s: "19 in 20 take less", False),
    Measure(
        "Tokens", lambda s: s.tokens, figure, lambda s: f"{figure(_average(s.tokens, s))} a run"
    ),
    Measure(
        "Cost",
        lambda s: s.cost,
        dollars,
        lambda s: (
            "no model has prices" if s.cost is None else f"{dollars(_average(s.cost, s))} a run"
        ),
    ),
)


def _build_charts(traffic: Traffic, subject: str) -> list[Chart]:
    """Return a chart of each measure, with a colour for each of the busiest models or skills."""
    names = list(traffic.totals[subject])
    cells = {start: [Sums() for _ in names[: COLOURS + 1]] for start in traffic.starts}
    for rank, name in enumerate(names):
        for start, tally in traffic.series[subject, name].items():
            if start in cells:
                cells[start][min(rank, COLOURS)].add(tally)
    return [_build_chart(measure, cells, traffic.total) for measure in MEASURES]


def _build_legend(names: list[str]) -> list[str]:
    return [*names[:COLOURS], "Others"] if len(names) > COLOURS + 1 else names


def _build_chart(measure: Measure, cells: dict[datetime, list[Sums]], total: Sums) -> Chart:
    values = {start: [measure.read(sums) or 0 for sums in row] for start, row in cells.items()}
    heights = {
        at: sum(row) if measure.is_stacked else max(row, default=0) for at, row in values.items()
    }
    top = max(heights.values())
    by_hour = any(start.hour for start in cells)
    columns = []
    for start, row in values.items():
        segments = stack_segments([f"colour-{rank}" for rank in range(len(row))], row, top)
        if not measure.is_stacked:  # Times do not add up, so each is a mark at its own height.
            segments = [Segment(segment.kind, segment.size, 0) for segment in segments]
        when = f"{start.day} {start:%b}"
        if by_hour:
            when += f", {start:%H:%M}"
        columns.append(Column(when, measure.show(heights[start]), segments))
    headline, scale = measure.show(measure.read(total)), measure.show(top) if top else ""
    return Chart(measure.title, headline, measure.note(total), scale, columns, measure.is_stacked)


def build_home(request: HttpRequest, context: dict[str, Any]) -> dict[str, Any]:
    """Fill the page's context with the parts that the user's permissions open."""
    may, visible = request.user.has_perm, list_visible_runs(request)
    context |= {"title": "Home", "sections": build_sidebar(request)}
    if not visible.exists():
        model = "MODEL" if settings.UPSTREAM_BASE_URL else "demo"
        context["first_call"] = {"url": request.build_absolute_uri("/v1"), "model": model}
        return context
    chosen = request.GET.get("period", "")
    chosen = chosen if chosen in statistics.PERIODS else "day"
    period = statistics.PERIODS[chosen]
    if may("sotto_app.view_tally"):
        subject = "skill" if request.GET.get("by") == "skill" else "model"
        indexing.catch_up()
        traffic = statistics.load_traffic(narrow_to_visible(request, Tally.objects.all()), period)
        context |= {
            "periods": statistics.PERIODS,
            "chosen": chosen,
            "period": period,
            "by": subject,
            "charts": _build_charts(traffic, subject),
            "legend": _build_legend(list(traffic.totals[subject])),
            "tables": {
                name: list(rows.items())[:MAX_ROWS] for name, rows in traffic.totals.items()
            },
            "is_behind": indexing.is_behind(),
        }
    if may("sotto_app.view_run"):
        waiting = visible.filter(status=Run.Status.AWAITING_APPROVAL).order_by("id")
        context["waiting"] = waiting.defer("plan", "details")[:MAX_WAITING]
    if may("sotto_app.view_skill"):
        uses = narrow_to_visible(request, RunSkill.objects.all())
        idle = search.find_idle_skills(uses, statistics.PERIODS["month"].list_starts()[0])
        context["idle"] = list(narrow_to_visible(request, idle)[: MAX_ROWS + 1])
    return context
