"""Counting a key's requests of the last minute, in Redis or in the database."""

import logging
from datetime import timedelta
from functools import cache
from time import monotonic, time

from django.conf import settings
from django.db import transaction
from django.utils import timezone

from sotto_app.models import AdmittedRequest
from sotto_app.services.platform import database
from sotto_app.services.platform.database import insert_rows

logger = logging.getLogger(__name__)

MINUTE = timedelta(minutes=1)
REDIS_TIMEOUT_SECONDS = 0.25
REDIS_REST_SECONDS = 5
_REQUEST_LOCKS = 0x536F76


def find_wait(key_id: int, counter: str, limit: int, take: bool) -> float:
    """Return the seconds until there is room for a request. With room, `take` counts one."""
    if settings.REDIS_URL:
        wait = _connect_redis(settings.REDIS_URL).find_wait(counter, limit, take)
        if wait is not None:
            return wait
    if take:
        return _take_in_database(key_id, limit)
    return _find_wait_in_database(key_id, limit)


def _find_wait_in_database(key_id: int, limit: int) -> float:
    since = timezone.now() - MINUTE
    recent = AdmittedRequest.objects.filter(key=key_id, admitted_at__gt=since)
    for moment in recent.order_by("-admitted_at").values_list("admitted_at", flat=True)[
        limit - 1 : limit
    ]:
        return (moment - since).total_seconds()
    return 0


@transaction.atomic
def _take_in_database(key_id: int, limit: int) -> float:
    database.lock_until_commit(_REQUEST_LOCKS, key_id)
    if wait := _find_wait_in_database(key_id, limit):
        return wait
    now = timezone.now()
    AdmittedRequest.objects.filter(key=key_id, admitted_at__lte=now - MINUTE).delete()
    insert_rows(AdmittedRequest, [{"key_id": key_id, "admitted_at": now}])
    return 0


class _RedisWindow:
    """Counts requests in Redis, which spares the database a write for each."""

    def __init__(self, url: str) -> None:
        from limits import storage, strategies  # It is slow to import, and few keys need it.

        redis = storage.RedisStorage(
            url,
            key_prefix="sotto-requests",
            wrap_exceptions=True,
            socket_timeout=REDIS_TIMEOUT_SECONDS,
            socket_connect_timeout=REDIS_TIMEOUT_SECONDS,
        )
        self._limiter = strategies.MovingWindowRateLimiter(redis)
        self._rests_until = 0.0

    def find_wait(self, counter: str, limit: int, take: bool) -> float | None:
        """Return the seconds until there is room for a request, or None if Redis is down."""
        from limits import RateLimitItemPerMinute, errors

        if monotonic() < self._rests_until:
            return None
        rate, has_room = (
            RateLimitItemPerMinute(limit),
            self._limiter.hit if take else self._limiter.test,
        )
        try:
            if has_room(rate, counter):
                return 0
            return max(1, self._limiter.get_window_stats(rate, counter).reset_time - time())
        except errors.StorageError as error:
            self._rests_until = monotonic() + REDIS_REST_SECONDS
            cause = type(error.storage_error).__name__
            logger.warning("Redis is unavailable (%s); counting requests in the database", cause)
            return None


_connect_redis = cache(_RedisWindow)
