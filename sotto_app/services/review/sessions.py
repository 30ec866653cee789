"""Which runs make a session, the stored totals of each, and the list that is sorted by them.

A run's figures are added to its session when the run is indexed, and taken off when it is deleted.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple
from uuid import UUID

from django import forms
from django.core.exceptions import ValidationError
from django.db.models import Count, F, Max, Min, Q, QuerySet, Sum

from sotto_app.core.messages import Json
from sotto_app.models import Run, Session, SessionRun
from sotto_app.services.platform.database import list_ids
from sotto_app.services.review.transcripts import load_exchanges

ORDERS = {
    "last_active": "Latest",
    "runs": "Most requests",
    "duration_ms": "Most time",
    "tokens": "Most tokens",
    "cache_percent": "Lowest cache share",
    "cost": "Highest cost",
    "errors": "Most errors",
}
FLAGS = {
    "failed_tools": "Failed tools",
    "repeated_calls": "Loops",
    "cut_off_answers": "Cut-off answers",
    "errors": "Errors",
}
MAX_NUMBER = 2**31 - 1


def match_session(name: str) -> Q:
    """Match the runs that were given this session id, or that have none and this conversation."""
    condition = Q(named_session=name, named_session__gt="")  # the condition of its index
    with suppress(ValueError):
        if str(conversation := UUID(name)) == name:
            condition |= Q(named_session="", conversation=conversation)
    return condition


def list_session_runs(visible: QuerySet[Run], run: Run) -> QuerySet[Run]:
    return visible.filter(match_session(run.session), key=run.key_id).order_by("id")


def sum_runs(runs: QuerySet[Run]) -> Json:
    """Return a session's totals as they are now, unfinished runs included."""
    totals = runs.aggregate(
        runs=Count("id"),
        errors=Count("id", filter=Q(status=Run.Status.FAILED)),
        first=Min("created_at"),
        last=Max("created_at"),
        milliseconds=Sum("duration_ms"),
        dollars=Sum("cost"),
        read=Sum("prompt_tokens", default=0),
        written=Sum("completion_tokens", default=0),
        cached=Sum("cached_tokens", default=0),
    )
    return totals | {
        "tokens": totals["read"] + totals["written"],
        "cache_percent": _compute_percent(totals["cached"], totals["read"]),
    }


def _compute_percent(part: int, whole: int) -> int:
    if not whole:
        return 0
    return round(100 * part / whole)


def inspect_runs(run_ids: Collection[UUID]) -> list[SessionRun]:
    """Return unsaved rows for the runs that belong in a session, and for those they continue."""
    runs = Run.objects.filter(id__in=list_ids(run_ids))
    joined = runs.exclude(named_session="", conversation=F("id"))
    ids = set()
    for id, name, conversation in joined.values_list("id", "named_session", "conversation"):
        ids.add(id)
        if not name:
            ids.add(conversation)
    if not ids:
        return []
    wanted = Run.objects.filter(id__in=ids).exclude(status__in=Run.UNFINISHED)
    wanted = wanted.exclude(in_session__is_counted=True).defer("plan", "details")
    return _inspect(list(wanted.order_by("id").prefetch_related("steps")))


def inspect_old_runs(count: int) -> list[SessionRun]:
    """Return unsaved rows for the newest of the runs that were stored before sessions were."""
    if not (ids := list(list_old_runs()[:count])):
        return []
    return _inspect(list(Run.objects.filter(id__in=ids).order_by("id").prefetch_related("steps")))


def list_old_runs() -> "QuerySet[SessionRun, UUID]":
    return (
        SessionRun.objects.filter(is_counted=False)
        .order_by("-run_id")
        .values_list("run", flat=True)
    )


def _inspect(runs: Sequence[Run]) -> list[SessionRun]:
    # A client that retries sends the same failed result again, which counts only once.
    senders: dict[tuple[str | None, str], UUID] = {}
    rows = []
    exchanges = load_exchanges(runs)
    failing = [each.run.last_message_id for each in exchanges if each.failed_tools]
    alike = Run.objects.filter(last_message__in=failing).defer("plan", "details")
    for other in alike.order_by("-id"):
        senders[other.last_message_id, other.session] = other.id
    for exchange in exchanges:
        run = exchange.run
        if senders.get((run.last_message_id, run.session), run.id) != run.id:
            exchange.messages = []
        row = SessionRun(run=run, has_tools=exchange.has_tools, failed_tools=exchange.failed_tools)
        row.repeated_calls = sum(item.is_repeat for item in exchange.items)
        row.cut_off_answers = int(exchange.was_cut_off)
        rows.append(row)
    return rows


def add_to_sessions(rows: Sequence[SessionRun]) -> None:
    """Count the runs that still exist and are not counted yet. Hold the indexing lock."""
    if not rows:
        return
    uncounted = Run.objects.filter(id__in=[row.run_id for row in rows])
    ids = set(uncounted.exclude(in_session__is_counted=True).values_list("id", flat=True))
    rows = [row for row in rows if row.run_id in ids]
    SessionRun.objects.filter(run__in=ids).delete()
    SessionRun.objects.bulk_create(rows)
    groups = _group_by_session(rows)
    stored = Session.objects.in_bulk(groups)
    titles = SessionRun.objects.in_bulk([session.run_id for session in stored.values()])
    for id, group in groups.items():
        session = stored.setdefault(id, Session(id=id, last_active=group[0].run.created_at))
        _add_figures(session, group, 1)
        session.last_active = max(session.last_active, *(row.run.created_at for row in group))
        if session.run_id in titles:
            group.append(titles[session.run_id])
        # An agent's first request may only ask for a title, and then it has no tools.
        session.run_id = min(group, key=lambda row: (not row.has_tools, row.run_id)).run_id
    _save(stored.values())


def remove_from_sessions(run_ids: Collection[UUID]) -> None:
    """Take runs off their sessions' totals before they are deleted. Hold the indexing lock."""
    rows = SessionRun.objects.filter(run__in=run_ids, is_counted=True).select_related("run")
    groups = _group_by_session(rows)
    stored = Session.objects.in_bulk(groups)
    for id, session in stored.items():
        _add_figures(session, groups[id], -1)
        if session.runs and session.run_id in run_ids:
            others = list_session_runs(Run.objects.exclude(id__in=run_ids), groups[id][0].run)
            session.run = others.filter(in_session__is_counted=True)[0]
    _save(stored.values())  # An emptied session goes with the run that gives its title.


def _group_by_session(rows: Iterable[SessionRun]) -> dict[UUID, list[SessionRun]]:
    groups = defaultdict(list)
    for row in rows:
        groups[Session.compute_id(row.run.key_id, row.run.session)].append(row)
    return groups


def _add_figures(session: Session, rows: Iterable[SessionRun], sign: int) -> None:
    for row in rows:
        run = row.run
        session.runs += sign
        session.duration_ms += sign * (run.duration_ms or 0)
        session.tokens += sign * run.usage.total
        session.prompt_tokens += sign * run.prompt_tokens
        session.cached_tokens += sign * run.cached_tokens
        session.cost = round(session.cost + sign * (run.cost or 0), 10)
        if run.status == Run.Status.FAILED:
            session.errors += sign
        session.failed_tools += sign * row.failed_tools
        session.repeated_calls += sign * row.repeated_calls
        session.cut_off_answers += sign * row.cut_off_answers
    session.cache_percent = _compute_percent(session.cached_tokens, session.prompt_tokens)


def _save(sessions: Iterable[Session]) -> None:
    changing = [field.name for field in Session._meta.concrete_fields if not field.primary_key]
    Session.objects.bulk_create(
        sessions, update_conflicts=True, unique_fields=["id"], update_fields=changing
    )


def _make_limit_field(label: str) -> forms.Field:
    return forms.FloatField(label=label, min_value=0, max_value=MAX_NUMBER, required=False)


class SessionForm(forms.Form):
    order = forms.ChoiceField(label="Sort by", choices=ORDERS, required=False)
    flag = forms.ChoiceField(choices={"": "With or without problems", **FLAGS}, required=False)
    key = forms.IntegerField(label="API key", min_value=0, max_value=MAX_NUMBER, required=False)
    min_runs = _make_limit_field("Requests, at least")
    min_seconds = _make_limit_field("Seconds, at least")
    min_tokens = _make_limit_field("Tokens, at least")
    max_cache_percent = _make_limit_field("Cache share in %, at most")
    min_cost = _make_limit_field("Cost in dollars, at least")


class SessionPage(NamedTuple):
    sessions: list[Session]
    cursor: str  # where the next page starts, if there is one


def find_sessions(visible: QuerySet[Session], given: Json, cursor: str, size: int) -> SessionPage:
    """Return a page for a `SessionForm`'s values. It walks an index, so nothing is counted."""
    seconds = given["min_seconds"]
    conditions = {
        "run__key": given["key"],
        "runs__gte": given["min_runs"],
        "duration_ms__gte": None if seconds is None else seconds * 1000,
        "tokens__gte": given["min_tokens"],
        "cache_percent__lte": given["max_cache_percent"],
        "cost__gte": given["min_cost"],
    }
    if given["flag"]:
        conditions[f"{given['flag']}__gt"] = 0
    rows = visible.filter(
        **{name: value for name, value in conditions.items() if value is not None}
    )
    column = given["order"] or "last_active"
    sign, beyond = ("", "gt") if column == "cache_percent" else ("-", "lt")
    with suppress(ValueError, ValidationError):  # A broken cursor gives the first page.
        id, value = cursor.split("_")
        rows = rows.filter(**{f"{column}__{beyond}e": value}).filter(
            Q(**{f"{column}__{beyond}": value}) | Q(**{f"id__{beyond}": UUID(id)})
        )
    found = list(
        rows.order_by(f"{sign}{column}", f"{sign}id").prefetch_related("run__key")[: size + 1]
    )
    if len(found) <= size:
        return SessionPage(found, "")
    last = found[size - 1]
    return SessionPage(found[:size], f"{last.id}_{getattr(last, column)}")
