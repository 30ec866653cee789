"""Each key's requests over the last 60 seconds: in Redis where there is one, else in the process.

These calls block, so they are made in a thread.
"""

import logging
from functools import cache
from threading import Lock
from time import monotonic, time

from django.conf import settings
from limits import RateLimitItemPerMinute
from limits.errors import StorageError
from limits.storage import MemoryStorage, RedisStorage
from limits.strategies import MovingWindowRateLimiter

logger = logging.getLogger(__name__)

REDIS_TIMEOUT_SECONDS = 0.25
REDIS_REST_SECONDS = 5


class RequestCounts:
    def __init__(self, redis_url: str) -> None:
        self._own = MovingWindowRateLimiter(MemoryStorage())
        self._shared = MovingWindowRateLimiter(_redis(redis_url)) if redis_url else None
        self._rests_until = 0.0

    def take(self, counter: str, limit: int) -> float:
        """Count a request and return 0, or return the seconds until there is room for one."""
        if self._shared and monotonic() >= self._rests_until:
            try:
                return _take(self._shared, counter, limit)
            except StorageError as error:
                self._rests_until = monotonic() + REDIS_REST_SECONDS
                cause = type(error.storage_error).__name__
                logger.warning("Redis is unavailable (%s); counting requests without it", cause)
        return _take(self._own, counter, limit)


def _redis(url: str) -> RedisStorage:
    return RedisStorage(
        url,
        key_prefix="sotto-requests",
        wrap_exceptions=True,
        socket_timeout=REDIS_TIMEOUT_SECONDS,
        socket_connect_timeout=REDIS_TIMEOUT_SECONDS,
    )


def _take(limiter: MovingWindowRateLimiter, counter: str, limit: int) -> float:
    rate = RateLimitItemPerMinute(limit)
    if limiter.hit(rate, counter):
        return 0
    return max(1, limiter.get_window_stats(rate, counter).reset_time - time())


_counts_at = cache(RequestCounts)
_making = Lock()


def counts() -> RequestCounts:
    with _making:  # `cache` alone lets threads that arrive together each make their own.
        return _counts_at(settings.REDIS_URL)
