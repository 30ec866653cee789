"""What a process does beside its requests: run timers, publish tasks and notice a stop signal."""

import asyncio
import logging
import os
import signal
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache, partial
from ipaddress import ip_address
from queue import SimpleQueue
from types import FrameType
from typing import Any

from django.conf import settings
from django.db import transaction

from sotto_app.services.platform.database import DatabaseDown

logger = logging.getLogger(__name__)

# The names of the Celery tasks in `sotto_app/tasks.py`.
TAKE_RUN = "sotto.take_run"
TAKE_EVALUATION = "sotto.take_evaluation"
SCORE_RUN = "sotto.score_run"
TAKE_IMPROVEMENT = "sotto.take_improvement"
SEND_WEBHOOK = "sotto.send_webhook"
SYNC_SKILL_SOURCE = "sotto.sync_skill_source"

REDIS_TIMEOUT_SECONDS = 2

is_stopping = threading.Event()
is_broker_down = threading.Event()  # The last attempt to publish failed.


class PeriodicTimer:
    """Inside `async with`, call `work` at once and again after each pause, whatever it raises.

    Leaving the block waits for a call that is under way, since it may have taken a lease.
    """

    def __init__(self, subject: str, work: Callable[[], Awaitable[object]], pause: float) -> None:
        self._subject, self._work, self._pause = subject, work, pause
        self._is_due = asyncio.Event()
        self._is_over = False

    def wake(self) -> None:
        """Skip the current pause, or the next pause if `work` is running."""
        self._is_due.set()

    async def __aenter__(self) -> None:
        self._task = asyncio.create_task(self._repeat())

    async def __aexit__(self, *error: object) -> None:
        self._is_over = True
        self.wake()
        await self._task

    async def _repeat(self) -> None:
        while not self._is_over:
            self._is_due.clear()
            try:
                await self._work()
            except DatabaseDown:
                pass  # It is logged where it is found.
            except Exception:
                logger.exception("%s failed, and will be tried again", self._subject)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._is_due.wait(), self._pause)


def publish_on_commit(task: str, row_id: object) -> None:
    transaction.on_commit(partial(publish, task, row_id))


def publish(task: str, row_id: object) -> None:
    """Send a Celery task from another thread, so that a broken broker delays no caller.

    The message may be lost. The workers' sweepers find the row in the database and make up for it.
    """
    _get_outbox().put((task, str(row_id)))


@cache
def _get_outbox() -> SimpleQueue[tuple[str, str]]:
    outbox: SimpleQueue[tuple[str, str]] = SimpleQueue()
    threading.Thread(target=_send_forever, args=[outbox], name="sotto-queue", daemon=True).start()
    return outbox


def _send_forever(outbox: SimpleQueue[tuple[str, str]]) -> None:
    while True:
        task, row_id = outbox.get()
        try:
            from sotto_site.celery import app  # A web process may never need Celery's memory.

            app.send_task(task, [row_id], ignore_result=True)
            is_broker_down.clear()
        except Exception as error:  # Each transport has errors of its own.
            if not is_broker_down.is_set():
                message = "The broker takes no messages (%s). Workers find runs in the database."
                logger.warning(message, type(error).__name__)
            is_broker_down.set()
            while not outbox.empty():  # Each message would wait for the same timeout.
                outbox.get()


def check_broker() -> str | None:
    """Return why the broker cannot take a message, or None. This blocks, and imports no Celery."""
    if not settings.REDIS_URL:
        writable = os.access(settings.SOTTO_DATA_DIR, os.W_OK)
        return None if writable else "SOTTO_DATA_DIR cannot be written to."
    import redis

    limits = dict.fromkeys(["socket_connect_timeout", "socket_timeout"], REDIS_TIMEOUT_SECONDS)
    try:
        with redis.Redis.from_url(settings.REDIS_URL, retry=None, **limits) as client:
            client.ping()
    except redis.RedisError as error:
        return f"Redis does not answer at REDIS_URL ({type(error).__name__})."
    return None


def watch_signals() -> None:
    """Set `is_stopping` on SIGTERM or SIGINT. Call this after the server has set its handlers.

    uvicorn tells the application only once every request has ended, and a stream that follows a
    background run might not end for hours.
    """
    if threading.current_thread() is threading.main_thread():
        for stop in (signal.SIGTERM, signal.SIGINT):
            if callable(handler := signal.getsignal(stop)):
                signal.signal(stop, partial(_handle_stop, handler))


def _handle_stop(handler: Callable[..., Any], number: int, frame: FrameType | None) -> None:
    handler(number, frame)
    is_stopping.set()


def release_free_memory() -> None:
    """Give freed memory back to the system, which glibc does only for the end of a heap."""
    import ctypes

    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
