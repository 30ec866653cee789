"""The monthly budgets of keys, teams and the admin, and what processes reserve from them."""

import asyncio
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from math import ceil
from time import monotonic
from typing import NamedTuple

from django.conf import settings
from django.db import connection, transaction
from django.utils import timezone

from sotto_app.core.errors import RequestError
from sotto_app.models import ApiKey, Reservation
from sotto_app.services.platform import database
from sotto_app.services.platform.cache import Cached
from sotto_app.services.platform.database import DatabaseDown

CREDIT_SHARE = 1 / 8
SYNC_SECONDS = 0.2

_KEY_LOCKS, _TEAM_LOCKS = 0x536F74, 0x536F75

# Requests wait for these queries, which the ORM would take ten times as long to write as to run.
_ADMIN_SPENDING = "SELECT cost FROM sotto_app_adminusage WHERE month = %s"
_KEY_SPENDING = "SELECT cost FROM sotto_app_keyusage WHERE month = %s AND key_id = %s"
_TEAM_SPENDING = "SELECT cost FROM sotto_app_teamusage WHERE month = %s AND team_id = %s"
_RELEASE = "DELETE FROM sotto_app_reservation WHERE {} AND (holder = %s OR expires_at <= %s)"
_RESERVED = "SELECT coalesce(sum(amount), 0) FROM sotto_app_reservation WHERE {}"


class Payer(NamedTuple):
    """A key or a team. With neither it is the admin, whose runs have no key."""

    key_id: int | None = None
    team_id: int | None = None

    def lock(self) -> None:
        if self.team_id:
            database.lock_until_commit(_TEAM_LOCKS, self.team_id)
        else:
            database.lock_until_commit(_KEY_LOCKS, self.key_id or 0)


ADMIN = Payer()


class Budgets(NamedTuple):
    amounts: dict[Payer, float]
    # By key, those whose budgets bind it. The key comes before its team, so waits form no circle.
    payers: dict[int | None, list[Payer]]
    teams: dict[int, int]  # by key


def _load_budgets() -> Budgets:
    found = Budgets({ADMIN: settings.SOTTO_ADMIN_MONTHLY_BUDGET}, {None: [ADMIN]}, {})
    keys = ApiKey.objects.values_list("pk", "monthly_budget", "team", "team__monthly_budget")
    for key_id, own, team_id, shared in keys:
        if team_id:
            found.teams[key_id] = team_id
        for payer, amount in ((Payer(key_id), own), (Payer(team_id=team_id), shared)):
            if amount is not None:
                found.amounts[payer] = amount
                found.payers.setdefault(key_id, []).append(payer)
    return found


budgets = Cached(_load_budgets, "keys")


def load_spending(payer: Payer) -> float:
    """Return the US dollars spent this month."""
    query, owner = _ADMIN_SPENDING, []
    if payer.key_id:
        query, owner = _KEY_SPENDING, [payer.key_id]
    elif payer.team_id:
        query, owner = _TEAM_SPENDING, [payer.team_id]
    month = timezone.now().date().replace(day=1).isoformat()
    with connection.cursor() as cursor:
        row = cursor.execute(query, [month, *owner]).fetchone()
    return row[0] if row else 0.0


def is_spent(spent: float, budget: float) -> bool:
    return round(spent, 9) >= budget  # Ten times 0.1 falls a hair short of 1.


def find_spent_budget(key_id: int | None) -> "BudgetSpent | None":
    """Return the error that a key's next model call would get for a budget, if it would get one."""
    known = budgets.now()
    for payer in known.payers.get(key_id, ()):
        if is_spent(load_spending(payer), known.amounts[payer]):
            return BudgetSpent(payer, known.amounts[payer])
    return None


class BudgetSpent(RequestError):
    def __init__(self, payer: Payer, budget: float) -> None:
        now = timezone.now()
        renewal = datetime(now.year + now.month // 12, now.month % 12 + 1, 1, tzinfo=UTC)
        spender, setting = "This API key has spent its", "monthly_budget"
        if payer.team_id:
            spender = "This API key's team has spent its"
        elif payer == ADMIN:
            spender = "The playground, forks and evaluations have spent their"
            setting = "SOTTO_ADMIN_MONTHLY_BUDGET"
        message = (
            f"{spender} monthly budget of ${budget:,.10g} ({setting}). "
            f"It starts again on {renewal:%Y-%m-%d}, or when an operator raises it."
        )
        wait = str(ceil((renewal - now).total_seconds()))
        super().__init__(message, 429, code="insufficient_quota", retry_after=wait)


@dataclass(frozen=True, slots=True, eq=False)
class Hold:
    account: "_Account"
    amount: float
    granted: "asyncio.Future[None]"


class _Account:
    """One event loop's reservations against one budget, stored as one row that expires.

    A call may start while the spending and all reservations together are below the budget, so only
    the last call can overshoot it. While calls keep coming, the row also holds a credit: a share of
    the free budget, from which they reserve without a query.
    """

    def __init__(self, payer: Payer) -> None:
        self._payer, self._holder = payer, secrets.token_hex(16)
        self._held: set[Hold] = set()
        self._waiting: dict[Hold, None] = {}  # an ordered set
        self._budget = self._credit = 0.0
        self._wants_credit = self._has_changed = False
        self._wake = asyncio.Event()
        self._task = asyncio.create_task(self._keep_stored())

    async def reserve(self, amount: float, budget: float) -> Hold:
        hold = Hold(self, amount, asyncio.get_running_loop().create_future())
        self._wants_credit = True
        if budget == self._budget and amount <= self._credit and not self._waiting:
            self._credit -= amount
            self._held.add(hold)
            return hold
        self._waiting[hold] = None
        self._wake.set()
        try:
            await hold.granted
        except BaseException:
            self.release(hold)
            raise
        return hold

    def release(self, hold: Hold) -> None:
        self._held.discard(hold)
        self._waiting.pop(hold, None)
        self._has_changed = True
        if self._waiting:
            self._wake.set()

    async def _keep_stored(self) -> None:
        renew_at = 0.0
        try:
            while self._held or self._waiting or self._wants_credit:
                self._wake.clear()
                if self._waiting or self._credit or self._has_changed or monotonic() > renew_at:
                    await self._sync()
                    renew_at = monotonic() + settings.SOTTO_LEASE_SECONDS / 4
                with suppress(TimeoutError):
                    async with asyncio.timeout(SYNC_SECONDS):
                        await self._wake.wait()
        finally:
            del _accounts[asyncio.get_running_loop(), self._payer]
            with suppress(DatabaseDown):  # The row expires instead.
                await database.in_thread(Reservation.objects.filter(pk=self._holder).delete)

    async def _sync(self) -> None:
        """Store this account's total, and answer the calls that wait."""
        waiting, share = list(self._waiting), CREDIT_SHARE if self._wants_credit else 0
        held, amounts = sum(hold.amount for hold in self._held), [h.amount for h in waiting]
        kept = self._credit if share and not waiting else 0
        self._credit, self._wants_credit, self._has_changed = kept, False, False
        try:
            grant = await database.in_thread(
                _claim, self._holder, self._payer, held, amounts, share, kept
            )
        except Exception as error:
            self._credit, self._has_changed = 0, True
            for hold in waiting:
                if not hold.granted.done():
                    hold.granted.set_exception(error)
            return
        drawn = kept - self._credit
        self._budget, self._credit = grant.budget, max(0, grant.credit - drawn)
        for position, hold in enumerate(waiting):
            if hold.granted.done():  # Its client has left.
                continue
            if grant.is_spent:
                hold.granted.set_exception(BudgetSpent(self._payer, grant.budget))
            elif position < grant.calls:
                del self._waiting[hold]
                self._held.add(hold)
                hold.granted.set_result(None)


_accounts: dict[tuple[asyncio.AbstractEventLoop, Payer], _Account] = {}


def get_account(payer: Payer) -> _Account:
    """Return this event loop's reservations against a budget. The first call opens them."""
    place = asyncio.get_running_loop(), payer
    if place not in _accounts:
        _accounts[place] = _Account(payer)
    return _accounts[place]


class _Grant(NamedTuple):
    calls: int  # how many of the waiting calls may start
    budget: float = 0
    credit: float = 0
    is_spent: bool = False


@transaction.atomic
def _claim(
    holder: str, payer: Payer, held: float, amounts: Sequence[float], share: float, kept: float
) -> _Grant:
    """Reserve `held`, as many of the `amounts` as may start, and a `share` of what is then free.

    Calls go on drawing on the `kept` credit meanwhile, so at least that much stays reserved.
    """
    if (budget := budgets.now().amounts.get(payer)) is None:
        return _Grant(len(amounts))
    payer.lock()
    now = database.read_clock()
    of_payer = " AND ".join(
        f"{column} = {id:d}" if id else f"{column} IS NULL"
        for column, id in payer._asdict().items()
    )
    stored_now = connection.ops.adapt_datetimefield_value(now)
    with connection.cursor() as cursor:
        cursor.execute(_RELEASE.format(of_payer), [holder, stored_now])
        spent = load_spending(payer)
        taken = spent + cursor.execute(_RESERVED.format(of_payer)).fetchone()[0]
    count = 0
    while count < len(amounts) and not is_spent(taken + held, budget):
        held += amounts[count]
        count += 1
    credit = max(0, budget - taken - held) * share
    if amount := held + max(credit, kept):
        expiry = now + timedelta(seconds=settings.SOTTO_LEASE_SECONDS)
        row = {"holder": holder, "amount": amount, "expires_at": expiry}
        database.insert_rows(Reservation, [row | payer._asdict()])
    return _Grant(count, budget, credit, is_spent(spent, budget))
