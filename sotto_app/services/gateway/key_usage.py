"""What each key has used, added up in the transaction that stores the trace.

So every process sees the same totals, and they include what workers spend.
"""

from collections.abc import Iterable
from datetime import date, datetime, timedelta
from typing import NamedTuple

from django.db import connection
from django.db.models import QuerySet, Subquery
from django.db.models.expressions import OuterRef
from django.db.models.functions import Coalesce
from django.utils import timezone

from sotto_app.core.messages import Json
from sotto_app.models import ApiKey, KeyUsage
from sotto_app.services.cache import Cached
from sotto_app.services.runs.storage.bulk import insert

MINUTE = timedelta(minutes=1)

_ADD = """
    ON CONFLICT (key_id, month) DO UPDATE SET
        cost = {old}.cost + excluded.cost,
        minute_requests = excluded.minute_requests
            + CASE WHEN {running} THEN {old}.minute_requests ELSE 0 END,
        minute_tokens = excluded.minute_tokens
            + CASE WHEN {running} THEN {old}.minute_tokens ELSE 0 END,
        minute_ends_at = CASE WHEN {running}
            THEN {old}.minute_ends_at ELSE excluded.minute_ends_at END
"""


class Use(NamedTuple):
    key_id: int
    requests: int
    tokens: int
    cost: float


def _load() -> frozenset[int]:
    limited = ApiKey.objects.exclude(requests_per_minute=None, tokens_per_minute=None)
    return frozenset(limited.values_list("pk", flat=True))


_rate_limited = Cached(_load, "keys")


def record(uses: Iterable[Use], now: datetime) -> None:
    """Nothing is written for a key that has no rate limit and spent no money."""
    limited = _rate_limited.now()
    rows: dict[int, Json] = {}
    for use in uses:
        if use.cost or (use.key_id in limited and (use.requests or use.tokens)):
            row = rows.setdefault(use.key_id, _empty_row(use.key_id, now))
            row["cost"] += use.cost
            row["minute_requests"] += use.requests
            row["minute_tokens"] += use.tokens
    if rows:
        old = KeyUsage._meta.db_table
        running = f"{old}.minute_ends_at > '{connection.ops.adapt_datetimefield_value(now)}'"
        # In one order everywhere, or two processes could deadlock.
        insert(KeyUsage, [rows[id] for id in sorted(rows)], _ADD.format(old=old, running=running))


def _empty_row(key_id: int, now: datetime) -> Json:
    counts = {"cost": 0.0, "minute_requests": 0, "minute_tokens": 0}
    return {"key_id": key_id, "month": month_of(now), "minute_ends_at": now + MINUTE, **counts}


def month_of(moment: datetime) -> date:
    return moment.date().replace(day=1)


def keys_with_spending() -> QuerySet[ApiKey]:
    """Each key with `spent_this_month`, in US dollars."""
    usage = KeyUsage.objects.filter(key=OuterRef("pk"), month=month_of(timezone.now()))
    return ApiKey.objects.annotate(spent_this_month=Coalesce(Subquery(usage.values("cost")), 0.0))
