"""Finding runs, a page at a time, in a time that does not grow with their number.

Nothing is counted and no offset is used. A page walks an index that is already in the order of
the list, starting beside the last run of the page before.
"""

from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple
from uuid import UUID

from django.db.models import Exists, F, OuterRef, Q, QuerySet

from sotto_app.models import Rating, Run, RunLabel, RunSkill, SearchEntry, StoredStep
from sotto_app.services.review import search
from sotto_app.services.review.filters import SCORES, UNRATED, Filters
from sotto_app.services.review.indexing import catch_up
from sotto_app.services.review.words import words_in

FEW = 500  # so few runs are sorted faster than they are come across
FIRST_WINDOW = 500
MOST_WORDS = 64


class Page(NamedTuple):
    ids: list[UUID]  # the newest first
    newer_than: UUID | None  # where the page before it starts, if there is one
    older_than: UUID | None


def find(
    filters: Filters, count: int, beside: UUID | None = None, newer: bool = False
) -> list[UUID]:
    """The ids of matching runs that are older (or newer) than `beside`, the nearest first."""
    runs, marks = _runs(filters), _marks(filters)
    if filters.q:
        if pasted := _as_run_id(filters.q):
            runs = runs.filter(id=pasted)
        else:
            return _search(filters.q, _marked(runs, marks), count, beside, newer)
    bounds = _period(filters)
    if beside:
        bounds["gt" if newer else "lt"] = beside
    rows, column = _marked(runs, marks), "id"
    if marks and not (filters.q or filters.end_user or filters.conversation):
        others = _marked(runs, marks[1:]).filter(id=OuterRef("run"))
        rows, column = marks[0].filter(Exists(others)).distinct(), "run_id"
    rows = rows.filter(**{f"{column}__{side}": id for side, id in bounds.items()})
    ordered = rows.order_by(column if newer else f"-{column}")
    return list(ordered.values_list(column, flat=True)[:count])


def page_of(filters: Filters, size: int, beside: UUID | None = None, newer: bool = False) -> Page:
    ids = find(filters, size + 1, beside, newer)
    has_more, ids = len(ids) > size, ids[:size]
    if not ids:
        return Page([], None, None)
    if newer:
        return Page(ids[::-1], ids[-1] if has_more else None, ids[0])
    return Page(ids, ids[0] if beside else None, ids[-1] if has_more else None)


def batches(filters: Filters, size: int) -> Iterator[list[UUID]]:
    """Every matching run, the newest first."""
    ids = find(filters, size)
    while ids:
        yield ids
        ids = find(filters, size, ids[-1])


def in_order(runs: QuerySet[Run], ids: list[UUID]) -> list[Run]:
    found = runs.in_bulk(ids)
    return [found[id] for id in ids if id in found]


def first_id_at(moment: datetime) -> UUID:
    """A run's id begins with its time, so a period is a range of ids."""
    return UUID(int=max(0, int(moment.timestamp() * 1000)) << 80)


def _period(filters: Filters) -> dict[str, UUID]:
    bounds = {}
    if filters.since:
        bounds["gte"] = first_id_at(filters.since)
    if filters.until:
        bounds["lte"] = first_id_at(filters.until)
    return bounds


def _as_run_id(text: str) -> UUID | None:
    try:
        id = UUID(text)
    except ValueError:
        return None
    return id if Run.objects.filter(id=id).exists() else None


def _runs(filters: Filters) -> QuerySet[Run]:
    """The conditions on a run's own row."""
    names = ("status", "model", "key", "end_user", "conversation")
    equal = {name: value for name in names if (value := getattr(filters, name)) not in ("", None)}
    runs = Run.objects.filter(**equal, **{f"id__{s}": id for s, id in _period(filters).items()})
    if filters.end_user:
        runs = runs.filter(end_user__gt="")  # the condition of its index
    if filters.score == UNRATED:
        runs = runs.filter(~Exists(Rating.objects.filter(run=OuterRef("id"), score__isnull=False)))
    seconds = (filters.min_seconds, filters.max_seconds)
    runs = _between(runs, "duration_ms", *(None if s is None else round(s * 1000) for s in seconds))
    return _between(runs, "cost", filters.min_cost, filters.max_cost)


def _between(
    runs: QuerySet[Run], column: str, low: float | None, high: float | None
) -> QuerySet[Run]:
    """A range that holds few runs is read from its index. A full one is met soon enough."""

    def within(name: str) -> Q:
        sides = {f"{name}__gte": low, f"{name}__lte": high}
        return Q(**{side: value for side, value in sides.items() if value is not None})

    if low is None and high is None:
        return runs
    few = list(Run.objects.filter(within(column)).order_by(column).values_list("id")[:FEW])
    if len(few) < FEW:
        return runs.filter(id__in=[id for (id,) in few])
    # Adding nothing keeps the database from sorting all that the column's index would give it.
    return runs.alias(**{f"plain_{column}": F(column) + 0}).filter(within(f"plain_{column}"))


def _marks(filters: Filters) -> list[QuerySet[Any]]:
    """For each condition on another table, its rows. The likely rarest come first."""
    marks: list[QuerySet[Any]] = [
        RunLabel.objects.filter(digest=RunLabel.digest_of(*pair)) for pair in filters.metadata
    ]
    if filters.score in SCORES:
        marks.append(Rating.objects.filter(score__in=SCORES[filters.score]))
    if filters.tool:
        marks.append(StoredStep.objects.filter(type="tool_call", name=filters.tool))
    if filters.skill:
        version = {} if filters.version is None else {"version": filters.version}
        marks.append(RunSkill.objects.filter(name=filters.skill, **version))
    return marks


def _marked(runs: QuerySet[Run], marks: list[QuerySet[Any]]) -> QuerySet[Any]:
    return runs.filter(*(Exists(rows.filter(run=OuterRef("id"))) for rows in marks))


def _search(
    text: str, runs: QuerySet[Run], count: int, beside: UUID | None, newer: bool
) -> list[UUID]:
    """In the order in which runs ended. A common word fills its page from the first window."""
    words = words_in(text)[:MOST_WORDS]
    if beside is None:
        catch_up()
    found: list[UUID] = []
    for first, last in _windows(beside, newer) if words else ():
        entries = search.entries_with(words, first, last)
        entries = entries.filter(Exists(runs.filter(id=OuterRef("run"))))
        # Past the first window the words are rare, so their index beats a walk in order.
        number = F("id") + 0 if last - first >= FIRST_WINDOW else F("id")
        ordered = entries.order_by(number if newer else number.desc()).values_list("run", flat=True)
        found += ordered[: count - len(found)]
        if len(found) == count:
            break
    return found


def _windows(beside: UUID | None, newer: bool) -> Iterator[tuple[int, int]]:
    """Ranges of entry numbers that lead away from a run, each ten times as wide as the last."""
    numbers = SearchEntry.objects.order_by("-id").values_list("id", flat=True)
    top, width = numbers.first() or 0, FIRST_WINDOW
    edge = numbers.filter(run=beside).first() if beside else top + 1
    if edge is None:  # That run is deleted, or has not ended: take its neighbour's place.
        edge = (numbers.filter(run__lt=beside).order_by("-run_id").first() or 0) + (not newer)
    while edge < top if newer else edge > 1:
        yield (edge + 1, edge + width) if newer else (edge - width, edge - 1)
        edge, width = edge + width if newer else edge - width, width * 10
