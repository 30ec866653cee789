"""Telling workers, through Celery, that a run is queued."""

import logging
import os
import threading
from functools import cache
from queue import SimpleQueue
from uuid import UUID

from django.conf import settings
from django.db import transaction

logger = logging.getLogger(__name__)

TASK = "sotto.take_run"
CONNECT_SECONDS = 2


def wake_worker(run_id: UUID) -> None:
    """Sends after the commit and from another thread, so a broken broker delays no caller."""
    transaction.on_commit(lambda: _outbox().put(run_id))


def broker_problem() -> str | None:
    """Why the broker cannot take a message, or None. It blocks, and imports no Celery."""
    if not settings.REDIS_URL:
        writable = os.access(settings.SOTTO_DATA_DIR, os.W_OK)
        return None if writable else "SOTTO_DATA_DIR cannot be written to."
    import redis

    limits = {"socket_connect_timeout": CONNECT_SECONDS, "socket_timeout": CONNECT_SECONDS}
    try:
        with redis.Redis.from_url(settings.REDIS_URL, retry=None, **limits) as client:
            client.ping()
    except redis.RedisError as error:
        return f"Redis does not answer at REDIS_URL ({type(error).__name__})."
    return None


@cache
def _outbox() -> SimpleQueue[UUID]:
    outbox: SimpleQueue[UUID] = SimpleQueue()
    threading.Thread(target=_send_all, args=[outbox], name="sotto-queue", daemon=True).start()
    return outbox


def _send_all(outbox: SimpleQueue[UUID]) -> None:
    was_working = True
    while True:
        run_id = outbox.get()
        try:
            from sotto_site.celery import app

            app.send_task(TASK, [str(run_id)], ignore_result=True)
            was_working = True
        except Exception as error:  # Each transport has errors of its own.
            if was_working:
                message = "The broker takes no messages (%s). Workers find runs in the database."
                logger.warning(message, type(error).__name__)
            was_working = False
            while not outbox.empty():  # Each would wait for the same timeout.
                outbox.get()
