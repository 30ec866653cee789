"""A run's page, and the pages that show more of it."""

from contextlib import suppress
from typing import Any
from uuid import UUID

from django.contrib import admin
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, render

from sotto_app.admin.review.charts import spending_chart
from sotto_app.admin.review.run_list import query_of
from sotto_app.models import Rating, Run, Skill
from sotto_app.runtime import codec
from sotto_app.services.review import sent, story
from sotto_app.services.review.spending import spending_of
from sotto_app.services.runs.plans import load_run, messages_of, steps_of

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


def run_page(request: HttpRequest, id: UUID) -> HttpResponse:
    run = get_object_or_404(Run.objects.select_related("key"), id=id)
    ratings = list(run.ratings.all())
    turns = Run.objects.filter(conversation=run.conversation)
    names = [skill["name"] for skill in _skills(run)]
    pages = dict(Skill.objects.filter(name__in=names).values_list("name", "pk"))
    context = _progress(request, run) | {
        "asked": story.request_of(messages_of(run)),
        "skills": [skill | {"pk": pages.get(skill["name"])} for skill in _skills(run)],
        "strategy": STRATEGIES.get(run.strategy, run.strategy),
        "metadata": list(run.metadata.items()),
        "own_rating": next((r for r in ratings if r.reviewer_id == request.user.pk), None),
        "other_ratings": [rating for rating in ratings if rating.reviewer_id != request.user.pk],
        "scores": Rating.Score.choices,
        "turn": turns.filter(id__lte=run.id).count(),
        "turns": turns.count(),
    }
    return _page(request, "run", run, str(run), context)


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


def _skills(run: Run) -> list[dict[str, Any]]:
    """Each skill that fired, with the text that the model was given."""
    texts = run.setup.body.get("skill_texts", []) if run.setup else []
    fired = zip(run.plan.get("skills", []), texts, strict=True)
    return [skill | {"text": text} for skill, text in fired]


def conversation(request: HttpRequest, id: UUID) -> HttpResponse:
    run = get_object_or_404(Run, id=id)
    runs = Run.objects.filter(conversation=run.conversation).order_by("id")
    with suppress(ValueError):
        runs = runs.filter(id__gt=UUID(request.GET.get("after", "")))
    page = list(runs.select_related("last_message").prefetch_related("skills")[: TURNS_A_PAGE + 1])
    turns = [
        (
            each,
            each.last_message and story.said(0, each.last_message.body),
            story.gist_of(steps_of(each)),
        )
        for each in page[:TURNS_A_PAGE]
    ]
    later = page[-2].id if len(page) > TURNS_A_PAGE else None
    return _page(request, "conversation", run, "Conversation", {"turns": turns, "later": later})


def messages(request: HttpRequest, id: UUID) -> HttpResponse:
    run = get_object_or_404(Run, id=id)
    return _text(request, run, "Every message of the request", _as_json(messages_of(run)))


def whole_step(request: HttpRequest, id: UUID, position: int) -> HttpResponse:
    run = get_object_or_404(Run, id=id)
    step = get_object_or_404(run.steps, position=position).as_step()
    return _text(
        request, run, f"Step {position}: {step.type.replace('_', ' ')}", step.text, position
    )


def upstream_request(request: HttpRequest, id: UUID, position: int) -> HttpResponse:
    run = get_object_or_404(Run, id=id)
    steps = steps_of(run)
    if position >= len(steps):
        raise Http404
    title = f"The request sent at step {position}"
    made = sent.request_at(load_run(run).plan, steps, position) if run.setup_id else None
    if made is None or ("parent" in run.details and _is_inherited(run, steps[position].data)):
        note = "This run did not make that call. If it is a fork, its parent shows the request."
        return _text(request, run, title, "", position, note)
    note = f"POST {made.path} to the upstream “{steps[position].data['upstream']}”."
    return _text(request, run, title, _as_json(made.body), position, note)


def _is_inherited(run: Run, call: dict[str, Any]) -> bool:
    return bool(call.get("started", 0) < run.created_at.timestamp())


def _as_json(value: object) -> str:
    return story.indented(codec.dumps(value).decode(), longest=None)


def _text(
    request: HttpRequest, run: Run, title: str, text: str, position: int = 0, note: str = ""
) -> HttpResponse:
    return _page(request, "text", run, title, {"text": text, "position": position, "note": note})


def _page(
    request: HttpRequest, name: str, run: Run, title: str, context: dict[str, Any]
) -> HttpResponse:
    frame = admin.site.each_context(request) | {"title": title, "run": run}
    frame |= {"opts": Run._meta, "original": run}
    return render(request, f"sotto/review/{name}.html", frame | context)
