"""Deleting what has expired. Every web process does this, and any number may at once."""

import logging
import threading

from django.conf import settings
from django.db import connection

from sotto_app.services.runs.storage import replays, retention

logger = logging.getLogger(__name__)

EVERY_SECONDS = 60


def start() -> threading.Event:
    """On a thread of its own, since a first pruning can take hours. Set the event to stop it."""
    stopping = threading.Event()
    threading.Thread(target=_repeat, args=[stopping], name="sotto-tidy", daemon=True).start()
    return stopping


def _repeat(stopping: threading.Event) -> None:
    while not stopping.is_set():
        try:
            tidy()
        except Exception:
            logger.exception("Expired runs could not be deleted, and will be tried again")
        connection.close()
        stopping.wait(EVERY_SECONDS)


def tidy() -> None:
    while replays.expire():
        pass
    days = settings.SOTTO_RETENTION_DAYS
    if days and (deleted := retention.delete(retention.older_than(days))):
        logger.info("Old runs were deleted", extra={"fields": {"runs": deleted}})
