"""The list of runs, and what follows its filter: an export, and the way to the next run."""

from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from uuid import UUID

from asgiref.sync import sync_to_async
from django.contrib import messages
from django.db import connection
from django.http import HttpRequest, HttpResponse, HttpResponseBadRequest, StreamingHttpResponse
from django.http.response import HttpResponseBase
from django.shortcuts import redirect
from django.urls import reverse

from sotto_app.admin.review.frame import framed
from sotto_app.models import ApiKey, Model, Run, Skill, Tool
from sotto_app.services.review import exports, indexing
from sotto_app.services.review.filters import FilterForm
from sotto_app.services.review.finding import find, in_order, page_of
from sotto_app.services.review.story import answers_of

PAGE = 50
ALWAYS_SHOWN = ("q", "status", "score")
MOST_SUGGESTIONS = 200


def run_list(request: HttpRequest) -> HttpResponse:
    form = FilterForm(request.GET)
    context = {
        "form": form,
        "query": query_of(request),
        "formats": exports.FORMATS,
        "always_shown": ALWAYS_SHOWN,
        "keys": ApiKey.objects.values_list("id", "name"),
        "suggestions": {
            name: model._default_manager.values_list("name", flat=True)[:MOST_SUGGESTIONS]
            for name, model in (("model", Model), ("skill", Skill), ("tool", Tool))
        },
        "further": sum(bool(form.data.get(n)) for n in form.fields if n not in ALWAYS_SHOWN),
    }
    if form.is_valid():
        filters, newer = form.filters(), _run_id(request, "after")
        page = page_of(filters, PAGE, newer or _run_id(request, "before"), newer=bool(newer))
        runs = Run.objects.defer("plan", "details").prefetch_related("skills", "ratings")
        answers = answers_of(page.ids)
        rows = [(run, answers.get(run.id)) for run in in_order(runs, page.ids)]
        context |= {"page": page, "rows": rows}
        context["is_behind"] = bool(filters.q) and indexing.is_behind()
    return framed(request, "list", "Runs", None, **context)


def query_of(request: HttpRequest) -> str:
    """The filter, to be carried from the list to a run and on to the next."""
    kept = request.GET.copy()
    for name in list(kept):
        if not kept[name] or name in ("before", "after", "format", "seen"):
            del kept[name]
    return kept.urlencode()


def to_run(request: HttpRequest, id: UUID) -> HttpResponse:
    url, query = reverse("admin:sotto_app_run_change", args=[id]), query_of(request)
    return redirect(f"{url}?{query}" if query else url)


def neighbour(request: HttpRequest, id: UUID, side: str) -> HttpResponse:
    form = FilterForm(request.GET)
    found = find(form.filters(), 1, id, newer=side == "previous") if form.is_valid() else []
    if not found:
        messages.info(
            request, f"This is the {'first' if side == 'previous' else 'last'} run in the list."
        )
    return to_run(request, found[0] if found else id)


def export(request: HttpRequest) -> HttpResponseBase:
    form, format = FilterForm(request.GET), exports.FORMATS.get(request.GET.get("format", "jsonl"))
    if format is None or not form.is_valid():
        problem = form.problems() or f"The formats are {', '.join(exports.FORMATS)}."
        return HttpResponseBadRequest(problem, content_type="text/plain; charset=utf-8")
    return StreamingHttpResponse(
        _streamed(exports.export(form.filters(), format)),
        content_type=format.content_type,
        headers={"Content-Disposition": f'attachment; filename="{format.file_name}"'},
    )


async def _streamed(chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
    """Under ASGI, Django would read a plain iterator to its end before it sent a byte."""

    @sync_to_async
    def next_chunk() -> bytes | None:
        try:
            return next(chunks, None)
        finally:
            connection.close_if_unusable_or_obsolete()  # A slow download holds none of the pool.

    while (chunk := await next_chunk()) is not None:
        yield chunk


def _run_id(request: HttpRequest, name: str) -> UUID | None:
    with suppress(ValueError):
        return UUID(request.GET.get(name, ""))
    return None
