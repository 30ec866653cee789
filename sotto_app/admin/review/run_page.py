"""A run's page, and the thread of its conversation."""

from typing import Any
from uuid import UUID

from django.core.paginator import Paginator
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, render

from sotto_app.admin.review.charts import spending_chart
from sotto_app.admin.review.frame import framed
from sotto_app.admin.review.run_list import query_of
from sotto_app.models import Rating, Run
from sotto_app.services.review import asked, story
from sotto_app.services.review.spending import spending_of
from sotto_app.services.runs.storage.plans import messages_of, steps_of

# A page shows about this much of its steps' text. The rest of a step is a click away.
PAGE_CHARACTERS = 1_000_000
LEAST_CHARACTERS, MOST_CHARACTERS = 400, 50_000
LONG_RUN = 60  # steps, from which on thinking and tool calls start folded
TURNS_A_PAGE = 50

STRATEGIES = {
    "prompted": "Asked for in the prompt",
    "staged": "A call of its own",
    "visible_native": "The model's own",
    "hidden_native": "The model's own, hidden",
    "off": "Off",
}
ORIGINS = {"chat": "An application (chat)", "responses": "An application (Responses)"}


def run_page(request: HttpRequest, id: UUID) -> HttpResponse:
    run = get_object_or_404(Run.objects.select_related("key"), id=id)
    ratings, turns = list(run.ratings.all()), _turns_with(run)
    context: dict[str, Any] = _progress(request, run) | {
        "asked": asked.request_of(messages_of(run)),
        "skills": asked.skills_of(run),
        "origin": ORIGINS.get(run.origin, run.origin.capitalize()),
        "strategy": STRATEGIES.get(run.strategy, run.strategy),
        "metadata": list(run.metadata.items()),
        "own_rating": next((r for r in ratings if r.reviewer_id == request.user.pk), None),
        "other_ratings": [rating for rating in ratings if rating.reviewer_id != request.user.pk],
        "scores": Rating.Score.choices,
        "turn": turns.filter(id__lte=run.id).count(),
        "turns": turns.count(),
    }
    return framed(request, "run", str(run), **context)


def live(request: HttpRequest, id: UUID) -> HttpResponse:
    """The parts of the page that change while a run goes on, or 204 if they have not."""
    run = get_object_or_404(Run, id=id)
    if request.GET.get("seen") == f"{run.status}-{run.steps.count()}":
        return HttpResponse(status=204)
    return render(request, "sotto/review/live.html", _progress(request, run))


def _progress(request: HttpRequest, run: Run) -> dict[str, Any]:
    steps = steps_of(run)
    scenes = story.scenes_of(steps, "Choice" if run.plan.get("choices", 1) > 1 else "Sample")
    return {
        "run": run,
        "query": query_of(request),
        "seen": f"{run.status}-{len(steps)}",
        "is_unfinished": run.status in Run.UNFINISHED,
        "may_fork": run.keeps_text and request.user.has_perm("sotto_app.add_run"),
        "scenes": scenes,
        "troubles": [scene for scene in scenes if scene.trouble],
        "waiting": [s for s in scenes if s.awaiting and run.status in Run.UNFINISHED],
        "chart": spending_chart(spending_of(scenes)),
        "written": max(0, run.completion_tokens - run.reasoning_tokens),
        "is_long": len(steps) >= LONG_RUN,
        "room": max(LEAST_CHARACTERS, min(MOST_CHARACTERS, PAGE_CHARACTERS // (len(steps) or 1))),
    }


def conversation(request: HttpRequest, id: UUID) -> HttpResponse:
    """It opens at the page that holds this run."""
    run = get_object_or_404(Run, id=id)
    runs = _turns_with(run).select_related("last_message").prefetch_related("skills")
    own_page = runs.filter(id__lt=run.id).count() // TURNS_A_PAGE + 1
    page = Paginator(runs, TURNS_A_PAGE).get_page(request.GET.get("page", own_page))
    turns = [
        (
            each,
            each.last_message and asked.said(each.last_message.body),
            story.gist_of(steps_of(each)),
        )
        for each in page
    ]
    return framed(request, "conversation", "Conversation", run, turns=turns, page=page)


def _turns_with(run: Run) -> QuerySet[Run]:
    return Run.objects.filter(conversation=run.conversation).order_by("id")
