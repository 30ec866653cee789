"""The list of runs, a run's pages, and what a reviewer can do there: rate, approve or cancel."""

from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, cast
from uuid import UUID

from asgiref.sync import sync_to_async
from django import forms
from django.contrib import messages
from django.contrib.auth.models import User
from django.db import connection, transaction
from django.db.models import QuerySet
from django.http import (
    Http404,
    HttpRequest,
    HttpResponse,
    HttpResponseBadRequest,
    StreamingHttpResponse,
)
from django.http.response import HttpResponseBase
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse
from django.views.decorators.http import require_POST

from sotto_app.admin.pages import get_caller, render_page
from sotto_app.api.middleware import download
from sotto_app.core import codec
from sotto_app.core.codec import compute_checksum, make_storable
from sotto_app.core.errors import RequestError
from sotto_app.core.fields import parse_run_id
from sotto_app.core.messages import extract_text, normalize_arguments
from sotto_app.core.strategies import STRATEGIES
from sotto_app.models import ApiKey, Judge, Model, Rating, Run, Skill, Tool
from sotto_app.models.review import MAX_NOTE_LENGTH, NoteChanged
from sotto_app.services.access import audit
from sotto_app.services.access.visibility import M, visible_to
from sotto_app.services.review import exports, indexing, scores, search, sessions, timeline
from sotto_app.services.review.missing_thinking import explain_missing_thinking
from sotto_app.services.review.statistics import Segment, stack_segments
from sotto_app.services.runs import approvals, background, embeddings
from sotto_app.services.traces.serialization import load_messages, load_steps, read_step

RUNS_PER_PAGE = 50
ALWAYS_SHOWN = ("q", "status", "score")
MAX_SUGGESTIONS = 200

# A page shows about this much of its steps' text. The rest of a step is a click away.
PAGE_CHARACTERS = 1_000_000
MIN_STEP_CHARACTERS, MAX_STEP_CHARACTERS = 400, 50_000
LONG_RUN = 60  # steps, from which on thinking and tool calls start folded
MIN_BAR_PERCENT = 0.6

ORIGINS = {
    "chat": "An application (chat)",
    "responses": "An application (Responses)",
    "messages": "An application (Messages)",
    "compaction": "An application (compaction)",
    "embeddings": "An application (embeddings)",
    scores.ORIGIN: "A judge",
    "improvement": "An improvement of a skill",
}


def narrow_to_visible(request: HttpRequest, rows: QuerySet[M]) -> QuerySet[M]:
    """Keep what the signed-in user may read. Every page reads runs and sessions through this."""
    return visible_to(rows, get_caller(request))


def list_visible_runs(request: HttpRequest) -> QuerySet[Run]:
    return narrow_to_visible(request, Run.objects.all())


def get_run(request: HttpRequest, id: UUID) -> Run:
    return get_object_or_404(list_visible_runs(request), id=id)


def _render(
    request: HttpRequest, template: str, title: str, run: Run | None, **context: Any
) -> HttpResponse:
    """Render a page about runs. The theme makes its breadcrumbs from `opts` and `original`."""
    frame = {"run": run, "opts": Run._meta, "original": run}
    return render_page(request, f"review/{template}", title, **frame | context)


def list_runs(request: HttpRequest) -> HttpResponse:
    form = search.FilterForm(request.GET)
    named: dict[str, QuerySet[Any]] = {
        "model": Model.objects.all(),
        "skill": narrow_to_visible(request, Skill.objects.all()),
        "tool": Tool.objects.all(),
    }
    context = {
        "form": form,
        "query": _extract_filter(request),
        "formats": exports.FORMATS,
        "always_shown": ALWAYS_SHOWN,
        "keys": narrow_to_visible(request, ApiKey.objects.all()).values_list("id", "name"),
        "judges": narrow_to_visible(request, Judge.objects.all()).values_list("id", "name"),
        "suggestions": {
            name: rows.values_list("name", flat=True)[:MAX_SUGGESTIONS]
            for name, rows in named.items()
        },
        "further": sum(bool(form.data.get(n)) for n in form.fields if n not in ALWAYS_SHOWN),
    }
    if form.is_valid():
        filters, newer = form.to_filters(), _read_run_id(request, "after")
        page = search.find_page(
            list_visible_runs(request),
            filters,
            RUNS_PER_PAGE,
            newer or _read_run_id(request, "before"),
            newer=bool(newer),
        )
        runs = (
            list_visible_runs(request)
            .defer("plan", "details")
            .prefetch_related("skills", "ratings", "judge_scores__judge")
        )
        answers = timeline.load_answer_previews(page.ids)
        rows = [(run, answers.get(run.id)) for run in search.load_in_order(runs, page.ids)]
        context |= {"page": page, "rows": rows}
        context["is_behind"] = bool(filters.q) and indexing.is_behind()
    return _render(request, "list", "Runs", None, **context)


def _extract_filter(request: HttpRequest) -> str:
    """Return the filter, to be carried from the list to a run and on to the next."""
    kept = request.GET.copy()
    for name in list(kept):
        if not kept[name] or name in ("before", "after", "format", "seen"):
            del kept[name]
    return kept.urlencode()


def _redirect_to_run(request: HttpRequest, id: UUID) -> HttpResponse:
    url, query = reverse("admin:sotto_app_run_change", args=[id]), _extract_filter(request)
    return redirect(f"{url}?{query}" if query else url)


def open_neighbour(request: HttpRequest, id: UUID, side: str) -> HttpResponse:
    form = search.FilterForm(request.GET)
    found: list[UUID] = []
    if form.is_valid():
        visible, newer = list_visible_runs(request), side == "previous"
        found = next(search.find_batches(visible, form.to_filters(), 1, id, newer), [])
    if not found:
        messages.info(
            request, f"This is the {'first' if side == 'previous' else 'last'} run in the list."
        )
    return _redirect_to_run(request, found[0] if found else id)


def export_runs(request: HttpRequest) -> HttpResponseBase:
    form, format = (
        search.FilterForm(request.GET),
        exports.FORMATS.get(request.GET.get("format", "jsonl")),
    )
    if format is None or not form.is_valid():
        problem = form.describe_errors() or f"The formats are {', '.join(exports.FORMATS)}."
        return HttpResponseBadRequest(problem, content_type="text/plain; charset=utf-8")
    return StreamingHttpResponse(
        _stream_chunks(exports.export(list_visible_runs(request), form.to_filters(), format)),
        content_type=format.content_type,
        headers={"Content-Disposition": f'attachment; filename="{format.file_name}"'},
    )


async def _stream_chunks(chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
    """Yield each chunk as it is made. Under ASGI, Django would read a plain iterator whole."""

    @sync_to_async
    def next_chunk() -> bytes | None:
        try:
            return next(chunks, None)
        finally:
            connection.close_if_unusable_or_obsolete()  # A slow download holds none of the pool.

    while (chunk := await next_chunk()) is not None:
        yield chunk


def _read_run_id(request: HttpRequest, name: str) -> UUID | None:
    with suppress(ValueError):
        return parse_run_id(request.GET.get(name, ""))
    return None


class Bar(NamedTuple):
    call: timeline.CallCost
    time: Segment
    tokens: list[Segment]


def show_run(request: HttpRequest, id: UUID, refused: dict[str, Any] | None = None) -> HttpResponse:
    run = get_run(request, id)
    ratings, turns = (
        list(run.ratings.all()),
        sessions.list_session_runs(list_visible_runs(request), run),
    )
    context: dict[str, Any] = _describe_progress(request, run) | {
        "refused": refused,
        "asked": timeline.split_request(load_messages(run)),
        "skills": timeline.load_fired_skills(run),
        "origin": ORIGINS.get(run.origin, run.origin.capitalize()),
        "strategy": STRATEGIES[run.strategy].label if run.strategy in STRATEGIES else run.strategy,
        "metadata": list(run.metadata.items()),
        "own_rating": next((r for r in ratings if r.reviewer_id == request.user.pk), None),
        "other_ratings": [rating for rating in ratings if rating.reviewer_id != request.user.pk],
        "judge_scores": [
            (each, scores.measure_agreement(each.judge_id, each.judge_version))
            for each in run.judge_scores.select_related("judge")
        ],
        "scores": Rating.Score.choices,
        "turn": turns.filter(id__lte=run.id).count(),
        "turns": turns.count(),
        "missing_thinking": explain_missing_thinking(run),
    }
    context["settings"] = timeline.find_effective_settings(run, context["steps"])
    return _render(request, "run", str(run), **context)


def download_file(request: HttpRequest, id: UUID) -> HttpResponse:
    file = get_object_or_404(get_run(request, id).readable_files, name=request.GET.get("name", ""))
    return download(bytes(file.data), file.name)


def show_progress(request: HttpRequest, id: UUID) -> HttpResponse:
    """Return the parts of the page that change while a run goes on, or 204 if they have not."""
    run = get_run(request, id)
    if request.GET.get("seen") == f"{run.status}-{run.steps.count()}":
        return HttpResponse(status=204)
    return render(request, "sotto/review/live.html", _describe_progress(request, run))


def _describe_progress(request: HttpRequest, run: Run) -> dict[str, Any]:
    steps = load_steps(run)
    entries = timeline.build_timeline(
        steps, "Choice" if run.plan.get("choices", 1) > 1 else "Sample"
    )
    unapprovable = None
    if run.status == Run.Status.AWAITING_APPROVAL:
        unapprovable = approvals.explain_unapprovable(run, request.user.pk)
    return {
        "unapprovable": unapprovable,
        "run": run,
        "query": _extract_filter(request),
        "seen": f"{run.status}-{len(steps)}",
        "is_unfinished": run.status in Run.UNFINISHED,
        "may_fork": run.may_be_copied
        and run.origin != embeddings.ORIGIN
        and request.user.has_perm("sotto_app.add_run"),
        "entries": entries,
        "steps": steps,
        "problems": [entry for entry in entries if entry.problem],
        "waiting": [s for s in entries if s.awaiting and run.status in Run.UNFINISHED],
        "chart": _build_bars(timeline.measure_calls(entries)),
        "written": max(0, run.completion_tokens - run.reasoning_tokens),
        "is_long": len(steps) >= LONG_RUN,
        "room": max(
            MIN_STEP_CHARACTERS, min(MAX_STEP_CHARACTERS, PAGE_CHARACTERS // (len(steps) or 1))
        ),
    }


def _build_bars(calls: list[timeline.CallCost]) -> list[Bar]:
    longest = max((call.start + call.seconds for call in calls), default=0) or 1
    most = max((call.usage.total for call in calls), default=0) or 1
    bars = []
    for call in calls:
        size, usage = max(MIN_BAR_PERCENT, 100 * call.seconds / longest), call.usage
        start = min(100 * call.start / longest, 100 - size)
        counts = (usage.prompt, usage.reasoning, usage.completion - usage.reasoning)
        tokens = stack_segments(("read", "thought", "written"), counts, most)
        bars.append(Bar(call, Segment(call.kind, round(start, 2), round(size, 2)), tokens))
    return bars


def show_messages(request: HttpRequest, id: UUID) -> HttpResponse:
    run = get_run(request, id)
    text = _format_json(load_messages(run))
    return _render(request, "text", "Every message of the request", run, text=text)


def show_message(request: HttpRequest, id: UUID, from_end: int) -> HttpResponse:
    run = get_run(request, id)
    history = load_messages(run)
    if from_end >= len(history):
        raise Http404
    message = history[-1 - from_end]
    title = f"Message {len(history) - from_end}: {message['role']}"
    return _render(request, "text", title, run, text=extract_text(message))


def show_step(request: HttpRequest, id: UUID, position: int) -> HttpResponse:
    run = get_run(request, id)
    step = read_step(get_object_or_404(run.steps, position=position))
    title = f"Step {position}: {step.type.replace('_', ' ')}"
    return _render(request, "text", title, run, position=position, text=step.text)


def show_request(request: HttpRequest, id: UUID, position: int) -> HttpResponse:
    run = get_run(request, id)
    steps = load_steps(run)
    if position >= len(steps):
        raise Http404
    title, text = f"The request sent at step {position}", ""
    note = "This run did not make that call. If it is a fork, its parent shows it."
    if not run.keeps_text:
        note = "This run's key keeps no text, so its request is not stored."
    elif rebuilt := timeline.rebuild_call(run, steps, position):
        call, sent_digest = rebuilt
        text = _format_json(call.request.body)
        note = f"POST {call.request.path} to the upstream “{call.target.upstream}”."
        if not sent_digest:
            title = f"A reconstruction of the request at step {position}"
            note += " The run is older than the checksums that confirm a request."
        elif sent_digest != compute_checksum(call.request.content):
            title, text = f"The request sent at step {position} is no longer stored whole", ""
            note = (
                "It held text from earlier runs that have been deleted, or another version of "
                "Sotto built it. The run's page still has the messages that the client sent."
            )
    return _render(request, "text", title, run, position=position, text=text, note=note)


def _format_json(value: object) -> str:
    return timeline.indent_json(codec.dumps(value).decode(), max_length=None)


class RatingForm(forms.Form):
    score = forms.TypedChoiceField(
        choices=Rating.Score, coerce=int, empty_value=None, required=False
    )
    note = forms.CharField(max_length=MAX_NOTE_LENGTH, required=False, strip=False)


@require_POST
def rate_run(request: HttpRequest, id: UUID) -> HttpResponse:
    run = get_run(request, id)
    given = {
        name: make_storable(text).replace("\r\n", "\n")
        for name, text in request.POST.dict().items()
    }
    form = RatingForm(given)
    if not form.is_valid():
        return HttpResponseBadRequest(form.errors.as_text(), content_type="text/plain")
    # The page sends only the field that changed, so a stale tab cannot undo the other.
    changes: dict[str, Any] = {
        name: form.cleaned_data[name] for name in ("score", "note") if name in given
    }
    try:
        with transaction.atomic():
            background.lock_run(run.id)
            Rating.objects.rate(run, cast(User, request.user), changes, given.get("replaced_note"))
    except NoteChanged as changed:
        return HttpResponse(str(changed), status=409, content_type="text/plain; charset=utf-8")
    if request.accepts("text/html"):
        return _redirect_to_run(request, id)
    return HttpResponse(status=204)


@require_POST
def decide_call(request: HttpRequest, id: UUID) -> HttpResponse:
    run, given = get_run(request, id), request.POST
    # By position, since a call's id is the model's text and may not survive a form.
    waiting = {str(call.position): call for call in approvals.find_waiting_calls(load_steps(run))}
    call, approved = waiting.get(given.get("position", "")), given.get("decision") == "approve"
    arguments = given.get("arguments")
    try:
        if call is None:
            raise RequestError("That call has been decided on already.")
        shown = normalize_arguments(make_storable(call.arguments))
        is_edited = arguments is not None and normalize_arguments(arguments) != shown
        approvals.decide_call(
            id,
            call.id,
            approved=approved,
            by=request.user.get_username(),
            note=given.get("note", ""),
            arguments=arguments if is_edited else None,
            user_id=request.user.pk,
            position=call.position,
        )
        messages.success(request, f"The call is {'approved' if approved else 'rejected'}.")
    except RequestError as error:
        if call:  # A redirect would put the model's arguments back in place of the edit.
            refused = {"position": call.position, "error": str(error), "form": given.dict()}
            return show_run(request, id, refused=refused)
        messages.error(request, str(error))
    return _redirect_to_run(request, id)


@require_POST
def cancel_run(request: HttpRequest, id: UUID) -> HttpResponse:
    run = get_run(request, id)
    if background.cancel(run.id, request.user.get_username()) != Run.Status.CANCELLED:
        messages.warning(request, "The run had already ended.")
    else:
        audit.record("cancelled", f"run {run.id}")
    return _redirect_to_run(request, id)
