"""Holding a key to its limits, before its request costs anything."""

from datetime import UTC, datetime, time, timedelta
from math import ceil

from django.utils import timezone

from sotto_app.core.errors import RequestError
from sotto_app.models import ApiKey, KeyUsage
from sotto_app.services import database
from sotto_app.services.cache import Cached
from sotto_app.services.gateway.key_usage import month_of
from sotto_app.services.gateway.keys import Allowance, Caller


async def admit(caller: Caller) -> None:
    """Count one request, or raise the 429 that names the limit in its way."""
    if caller.allowance:
        await database.in_thread(_admit, caller.key_id, caller.allowance)


async def check_budget(key_id: int | None) -> None:
    """For a run that goes on after it was admitted: out of the queue, or after its tools."""
    if (budget := (await _budgets.get()).get(key_id)) is not None:
        await database.in_thread(_usage_within, budget, key_id, timezone.now())


def _load() -> dict[int | None, float | None]:
    return dict(ApiKey.objects.exclude(monthly_budget=None).values_list("pk", "monthly_budget"))


_budgets = Cached(_load, "keys")


def _usage_within(budget: float | None, key_id: int | None, now: datetime) -> KeyUsage | None:
    used = KeyUsage.objects.filter(key=key_id, month=month_of(now)).first()
    # Sums of floats fall a hair short: ten times 0.1 must reach a budget of 1.
    if budget is not None and round(used.cost if used else 0, 9) >= budget:
        raise _budget_spent(budget, now)
    return used


def _admit(key_id: int | None, allowance: Allowance) -> None:
    now = timezone.now()
    used = _usage_within(allowance.monthly_budget, key_id, now)
    if used and used.minute_ends_at > now:
        _check_minute(used, allowance, (used.minute_ends_at - now).total_seconds())
    if limit := allowance.requests_per_minute:
        from sotto_app.services.gateway.request_counts import counts  # `limits` is slow to import.

        if wait := counts().take(allowance.counter, limit):
            raise _too_fast(limit, "requests", wait)


def _check_minute(used: KeyUsage, allowance: Allowance, wait: float) -> None:
    if (limit := allowance.tokens_per_minute) and used.minute_tokens >= limit:
        raise _too_fast(limit, "tokens", wait)
    # The stored count trails by a moment, but it holds across processes that share no Redis.
    if (limit := allowance.requests_per_minute) and used.minute_requests >= limit:
        raise _too_fast(limit, "requests", wait)


def _too_fast(limit: int, unit: str, wait: float) -> RequestError:
    message = (
        f"This API key has reached its limit of {limit:,} {unit} a minute ({unit}_per_minute). "
        f"Try again in {ceil(wait)} s."
    )
    return RequestError(message, 429, code="rate_limit_exceeded", retry_after=str(ceil(wait)))


def _budget_spent(budget: float, now: datetime) -> RequestError:
    renewal = datetime.combine(month_of(now.replace(day=28) + timedelta(days=4)), time(), UTC)
    message = (
        f"This API key has spent its monthly budget of ${budget:,.10g} (monthly_budget). "
        f"It starts again on {renewal:%Y-%m-%d}, or when an operator raises it."
    )
    wait = str(ceil((renewal - now).total_seconds()))
    return RequestError(message, 429, code="insufficient_quota", retry_after=wait)
