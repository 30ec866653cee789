"""The list of sessions, and a session's page."""

from collections.abc import Sequence
from typing import NamedTuple
from uuid import UUID

from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse

from sotto_app.admin.pages import admin_route, render_page
from sotto_app.admin.review.runs import get_run, list_visible_runs, narrow_to_visible
from sotto_app.models import ApiKey, Session
from sotto_app.services.review import indexing, sessions, transcripts
from sotto_app.services.review.statistics import Segment, stack_segments
from sotto_app.services.review.transcripts import Exchange
from sotto_app.templatetags.review import dollars, figure, seconds

SESSIONS_PER_PAGE = 50
RUNS_PER_PAGE = 250
# A page shows about this much text. The rest of each is a click away.
PAGE_CHARACTERS = 2_000_000
MIN_CHARACTERS, MAX_CHARACTERS = 400, 20_000
MAX_LISTED_PROBLEMS = 8  # The rest start folded.


def list_sessions(request: HttpRequest) -> HttpResponse:
    form, query = sessions.SessionForm(request.GET), request.GET.copy()
    cursor = query.pop("after", [""])[-1]
    context = {
        "form": form,
        "query": query.urlencode(),
        "is_first_page": not cursor,
        "keys": narrow_to_visible(request, ApiKey.objects.all()).values_list("id", "name"),
        "further": sum(bool(query.get(name)) for name in form.fields.keys() - {"order", "flag"}),
    }
    if form.is_valid():
        indexing.catch_up()
        indexing.count_old_runs()
        visible = narrow_to_visible(request, Session.objects.all())
        context["page"] = sessions.find_sessions(
            visible, form.cleaned_data, cursor, SESSIONS_PER_PAGE
        )
        context["is_behind"] = indexing.is_behind() or sessions.list_old_runs().exists()
    return render_page(request, "review/sessions", "Sessions", **context)


def show_session(request: HttpRequest, id: UUID) -> HttpResponse:
    """Show the run's session, at the page that holds the run."""
    run = get_run(request, id)
    runs = sessions.list_session_runs(list_visible_runs(request), run)
    own_page = runs.filter(id__lt=run.id).count() // RUNS_PER_PAGE + 1
    loaded = runs.defer("plan", "details").prefetch_related("steps", "skills")
    page = Paginator(loaded, RUNS_PER_PAGE).get_page(request.GET.get("page", own_page))
    exchanges = transcripts.build_transcript(list(page), page.start_index())
    problems = transcripts.list_problems(exchanges)
    texts = sum(len(each.items) + len(each.messages) for each in exchanges)
    title = next((each.run.summary for each in exchanges if not each.is_side_call), "")
    context = {
        "run": run,
        "heading": title,
        "totals": sessions.sum_runs(runs),
        "page": page,
        "exchanges": exchanges,
        "problems": problems[:MAX_LISTED_PROBLEMS],
        "more_problems": problems[MAX_LISTED_PROBLEMS:],
        "strips": _build_strips(exchanges, {problem.number for problem in problems}),
        "room": max(MIN_CHARACTERS, min(MAX_CHARACTERS, PAGE_CHARACTERS // (texts or 1))),
    }
    return render_page(request, "review/session", "Session", **context)


class Column(NamedTuple):
    exchange: Exchange
    label: str
    segments: list[Segment]
    has_problem: bool


class Strip(NamedTuple):
    """A chart with one column for each request."""

    title: str
    top: str
    legend: dict[str, str]
    columns: list[Column]


def _build_strips(exchanges: Sequence[Exchange], with_problems: set[int]) -> list[Strip]:
    runs = [exchange.run for exchange in exchanges]
    times = [[(each.run.duration_ms or 0) / 1000, each.client_seconds] for each in exchanges]
    tokens: list[list[float]] = [
        [run.cached_tokens, run.prompt_tokens - run.cached_tokens, run.completion_tokens]
        for run in runs
    ]
    measures = [
        ("Time", seconds, {"model": "The request", "tool": "The agent's tools"}, times),
        ("Tokens", figure, {"cached": "Cached", "read": "Read", "written": "Written"}, tokens),
        ("Cost", dollars, {"colour-3": ""}, [[run.cost or 0] for run in runs]),
    ]
    strips = []
    for title, show, legend, rows in measures:
        if top := max(map(sum, rows), default=0):
            columns = [
                Column(
                    each,
                    show(sum(row)),
                    stack_segments(list(legend), row, top),
                    each.number in with_problems,
                )
                for each, row in zip(exchanges, rows, strict=True)
            ]
            strips.append(Strip(title, show(top), legend, columns))
    return strips


# A session is addressed by any of its runs.
app_name = "sessions"
urlpatterns = [
    admin_route("", list_sessions, "list", "view_run"),
    admin_route("<run:id>/", show_session, "page", "view_run"),
]
