"""Rate limits and budgets: admitting a request, reserving a call's cost, and adding up usage.

Usage is added in the transaction that stores the trace, so every process sees the same totals. A
`key_id` of None stands for the admin's own runs, which share SOTTO_ADMIN_MONTHLY_BUDGET.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from datetime import date, datetime
from math import ceil
from typing import NamedTuple

from django.db import connection
from django.db.models import OuterRef, QuerySet, Subquery
from django.db.models.functions import Coalesce
from django.utils import timezone

from sotto_app.core import codec
from sotto_app.core.dialects.upstream.base import UpstreamRequest
from sotto_app.core.errors import RequestError
from sotto_app.core.messages import Json
from sotto_app.core.plan import Prices, Target
from sotto_app.core.steps import Usage
from sotto_app.models import AdminUsage, ApiKey, DailyUsage, KeyUsage, TeamUsage
from sotto_app.services.access.budgets import (
    BudgetSpent,
    Hold,
    budgets,
    find_spent_budget,
    get_account,
)
from sotto_app.services.access.keys import Caller, KeyLimits
from sotto_app.services.access.rates import MINUTE, find_wait
from sotto_app.services.platform import database, metrics
from sotto_app.services.platform.cache import Cached
from sotto_app.services.platform.database import insert_rows

REFUSAL_REASONS = ("requests_per_minute", "tokens_per_minute", "monthly_budget", "model_not_priced")

# A call's cost is overestimated, since too much only delays other calls when a budget is nearly
# spent, while too little lets them overshoot it.
BYTES_PER_TOKEN = 3
PROMPT_MARGIN_TOKENS = 500  # for the chat template, and an image that is given by its URL
UNCAPPED_OUTPUT_TOKENS = 32_000
OUTPUT_CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_ADD_ADMIN_USAGE = (
    "ON CONFLICT (month) DO UPDATE SET cost = sotto_app_adminusage.cost + excluded.cost"
)
_ADD_TEAM_USAGE = (
    "ON CONFLICT (team_id, month) DO UPDATE SET cost = sotto_app_teamusage.cost + excluded.cost"
)
_ADD_DAILY_USAGE = """
    ON CONFLICT (team_id, day, key_id, model) DO UPDATE SET
        cost = sotto_app_dailyusage.cost + excluded.cost,
        tokens = sotto_app_dailyusage.tokens + excluded.tokens
"""
_ADD_KEY_USAGE = """
    ON CONFLICT (key_id, month) DO UPDATE SET
        cost = {old}.cost + excluded.cost,
        minute_tokens = excluded.minute_tokens
            + CASE WHEN {running} THEN {old}.minute_tokens ELSE 0 END,
        minute_ends_at = CASE WHEN {running}
            THEN {old}.minute_ends_at ELSE excluded.minute_ends_at END
"""


# Usage


class UsageDelta(NamedTuple):
    key_id: int | None
    tokens: int
    cost: float
    model: str


def _load_token_limited() -> frozenset[int]:
    return frozenset(ApiKey.objects.exclude(tokens_per_minute=None).values_list("pk", flat=True))


_token_limited = Cached(_load_token_limited, "keys")


def record_usage(uses: Sequence[UsageDelta], now: datetime) -> None:
    """Add usage to the month's totals, unless it is free and its key has no limit on tokens."""
    limited, month = _token_limited.now(), truncate_to_month(now)
    rows: dict[int, Json] = {}
    admin_cost = 0.0
    for key_id, tokens, cost, _ in uses:
        if key_id is None:
            admin_cost += cost
        elif cost or (tokens and key_id in limited):
            empty = {
                "month": month,
                "cost": 0.0,
                "minute_tokens": 0,
                "minute_ends_at": now + MINUTE,
            }
            row = rows.setdefault(key_id, {"key_id": key_id, **empty})
            row["cost"] += cost
            row["minute_tokens"] += tokens
    if rows:
        old = KeyUsage._meta.db_table
        running = f"{old}.minute_ends_at > '{connection.ops.adapt_datetimefield_value(now)}'"
        ordered = [rows[id] for id in sorted(rows)]  # One order everywhere prevents deadlocks.
        insert_rows(KeyUsage, ordered, _ADD_KEY_USAGE.format(old=old, running=running))
    if admin_cost:
        insert_rows(AdminUsage, [{"month": month, "cost": admin_cost}], _ADD_ADMIN_USAGE)
    if teams := budgets.now().teams:
        _record_team_usage(uses, teams, now)


def _record_team_usage(uses: Sequence[UsageDelta], teams: dict[int, int], now: datetime) -> None:
    days: dict[tuple[int, str], Json] = {}
    months: dict[int, Json] = {}
    for key_id, tokens, cost, model in uses:
        if key_id not in teams or not (tokens or cost):
            continue
        empty = {"team_id": teams[key_id], "cost": 0.0}
        place = {"day": now.date(), "key_id": key_id, "model": codec.make_storable(model)}
        day = days.setdefault((key_id, model), empty | place | {"tokens": 0})
        day["tokens"] += tokens
        day["cost"] += cost
        months.setdefault(teams[key_id], empty | {"month": truncate_to_month(now)})["cost"] += cost
    insert_rows(TeamUsage, [months[id] for id in sorted(months)], _ADD_TEAM_USAGE)
    insert_rows(DailyUsage, [days[id] for id in sorted(days)], _ADD_DAILY_USAGE)


def truncate_to_month(moment: datetime) -> date:
    return moment.date().replace(day=1)


def annotate_spending() -> QuerySet[ApiKey]:
    """Return the keys, each with `spent_this_month` in US dollars."""
    usage = KeyUsage.objects.filter(key=OuterRef("pk"), month=truncate_to_month(timezone.now()))
    keys = ApiKey.objects.select_related("team", "owner")
    return keys.annotate(spent_this_month=Coalesce(Subquery(usage.values("cost")), 0.0))


# Refusals


def load_refusals() -> defaultdict[int, dict[str, int]]:
    """Return how often each key has been refused, by reason."""
    refusals: defaultdict[int, dict[str, int]] = defaultdict(
        lambda: dict.fromkeys(REFUSAL_REASONS, 0)
    )
    for (_, key_id, reason), count in metrics.read_totals("refusals").items():
        refusals[int(key_id)][reason] = int(count)
    return refusals


def _count_refusal(key_id: int | None, reason: str) -> None:
    if key_id is not None:
        metrics.add_totals([(("refusals", str(key_id), reason), 1)])


class _Refusal(NamedTuple):
    reason: str
    error: RequestError

    def record(self, key_id: int | None) -> RequestError:
        """Count the refusal of one request, and return its error."""
        _count_refusal(key_id, self.reason)
        return self.error


def _refuse_rate(limit: int, unit: str, wait: float) -> _Refusal:
    message = (
        f"This API key has reached its limit of {limit:,} {unit} a minute ({unit}_per_minute). "
        f"Try again in {ceil(wait)} s."
    )
    error = RequestError(message, 429, code="rate_limit_exceeded", retry_after=str(ceil(wait)))
    return _Refusal(f"{unit}_per_minute", error)


def _require_price(key_id: int | None, target: Target) -> None:
    """Refuse a key with a budget a model whose cost is unknown. The admin may try any model."""
    if key_id is not None and target.prices is None:
        _count_refusal(key_id, "model_not_priced")
        message = (
            f"This API key has a budget, but the price of '{target.model}' is unknown. An operator "
            "must set a price (input_price and output_price) on the model, or 0 if it is free."
        )
        raise RequestError(message, 403, param="model", code="model_not_priced")


# Admission

_next_checks: dict[tuple[asyncio.AbstractEventLoop, int | None], asyncio.Task[_Refusal | None]] = {}


async def check_limits(caller: Caller, targets: Iterable[Target] = ()) -> None:
    """Raise the error that names a limit in a request's way, before work is spent on it."""
    if caller.key_id is not None and not caller.limits:
        return
    if caller.key_id in (await budgets.get()).payers:
        for target in targets:
            _require_price(caller.key_id, target)
    loop = asyncio.get_running_loop()
    if (loop, caller.key_id) not in _next_checks:
        _next_checks[loop, caller.key_id] = loop.create_task(_run_next_check(caller))
    if refusal := await asyncio.shield(_next_checks[loop, caller.key_id]):
        raise refusal.record(caller.key_id)


async def _run_next_check(caller: Caller) -> _Refusal | None:
    """Check once for all of a key's requests that have asked before the check begins."""
    del _next_checks[asyncio.get_running_loop(), caller.key_id]
    return await database.in_thread(_find_refusal, caller.key_id, caller.limits)


async def count_request(caller: Caller) -> None:
    """Count a request that has been found valid, or raise a 429 if others took its place."""
    key_id, limits = caller.key_id, caller.limits
    if key_id is None or limits is None or not limits.requests_per_minute:
        return
    if refusal := await database.in_thread(_check_requests, key_id, limits, take=True):
        raise refusal.record(key_id)


def _find_refusal(key_id: int | None, limits: KeyLimits | None) -> _Refusal | None:
    if spent := find_spent_budget(key_id):
        return _Refusal("monthly_budget", spent)
    if key_id is None or limits is None:
        return None
    if tokens := limits.tokens_per_minute:
        now = timezone.now()
        used = KeyUsage.objects.filter(key=key_id, month=truncate_to_month(now)).first()
        if used and used.minute_ends_at > now and used.minute_tokens >= tokens:
            return _refuse_rate(tokens, "tokens", (used.minute_ends_at - now).total_seconds())
    return _check_requests(key_id, limits, take=False)


def _check_requests(key_id: int, limits: KeyLimits, take: bool) -> _Refusal | None:
    """Refuse if the last 60 seconds hold the key's limit. Otherwise `take` counts one more."""
    limit = limits.requests_per_minute
    if limit and (wait := find_wait(key_id, limits.counter, limit, take)):
        return _refuse_rate(limit, "requests", wait)
    return None


# Reservations


def estimate_cost(prices: Prices, request: UpstreamRequest) -> float:
    """Return about the most that an upstream could charge for a request."""
    body = request.body
    prompt = len(request.content) // BYTES_PER_TOKEN + PROMPT_MARGIN_TOKENS
    caps = (cap for name in OUTPUT_CAPS if isinstance(cap := body.get(name), int) and cap > 0)
    output, tier = max(caps, default=UNCAPPED_OUTPUT_TOKENS), body.get("service_tier")
    usages = (Usage(prompt, output), Usage(prompt, output, cache_write=prompt))
    return max(prices.compute_cost(usage, tier) for usage in usages)


class RunReservations:
    """The money set aside for one run's model calls, from their start until they are charged."""

    def __init__(self, key_id: int | None) -> None:
        self._key_id = key_id
        self._ended: set[Hold] = set()
        self._waiting = 0

    @asynccontextmanager
    async def reserve(
        self, target: Target, request: UpstreamRequest, save: Callable[[], Awaitable[None]]
    ) -> AsyncIterator[None]:
        """Wait until the budget has room for a call, or raise RequestError if it never will.

        `save` must store the run's ended calls through `settle`. It is used when they would
        otherwise keep another call of the same run waiting for ever.
        """
        known = await budgets.get()
        payers = known.payers.get(self._key_id, [])
        # A missing price is refused only on admission. A run keeps the prices that it began with,
        # so a refusal here could follow an approved tool call, and no new price would prevent it.
        if not payers or not target.prices or not (cost := estimate_cost(target.prices, request)):
            yield
            return
        holds: set[Hold] = set()
        self._waiting += 1
        try:
            if self._ended:
                await save()
            for payer in payers:
                holds.add(await get_account(payer).reserve(cost, known.amounts[payer]))
        except BaseException as error:
            self._release(holds)
            if isinstance(error, BudgetSpent):
                _count_refusal(self._key_id, "monthly_budget")
            raise
        finally:
            self._waiting -= 1
        try:
            yield
        finally:
            self._ended |= holds
        if self._waiting:
            await save()

    async def settle(self, charge: Awaitable[None]) -> None:
        """Await the write that charges the calls that have ended, then free their reservations."""
        charged = set(self._ended)
        await charge
        self._release(charged)

    def close(self) -> None:
        self._release(set(self._ended))

    def _release(self, holds: set[Hold]) -> None:
        self._ended -= holds
        for hold in holds:
            hold.account.release(hold)
