"""What a worker's process needs before it takes runs."""

import logging
import threading
import time
from typing import Any

from django.conf import settings
from django.db import connection
from django.db.backends.signals import connection_created
from django.db.migrations.executor import MigrationExecutor

from sotto_app.services import database
from sotto_app.services.database import DatabaseDown

logger = logging.getLogger(__name__)


def prepare_database() -> None:
    """Waits for `sotto serve`, which may be starting at the same moment, to migrate it."""
    connection_created.connect(_release_locks_if_frozen)
    if not _is_migrated():
        logger.warning("The worker waits for the database, which `sotto serve` sets up.")
        while not _is_migrated():
            time.sleep(1)
    connection.close()


def _is_migrated() -> bool:
    def pending() -> object:
        executor = MigrationExecutor(connection)
        return executor.migration_plan(executor.loader.graph.leaf_nodes())

    try:
        return not database.reconnecting(pending)
    except DatabaseDown:
        return False


def _release_locks_if_frozen(connection: Any, **details: Any) -> None:
    """A worker that freezes inside a transaction would keep its runs' rows from the sweeper."""
    if connection.vendor == "postgresql":
        limit = str(round(settings.SOTTO_LEASE_SECONDS / 2 * 1000))
        with connection.cursor() as cursor:
            setting = "idle_in_transaction_session_timeout"
            cursor.execute("SELECT set_config(%s, %s, false)", [setting, limit])


def listen_for_messages() -> None:
    """Run Celery's worker on a thread, with no pool: its one task only wakes the event loop."""
    from sotto_site.celery import app

    def consume() -> None:
        alone = {"without_gossip": True, "without_mingle": True, "without_heartbeat": True}
        while True:
            try:
                app.WorkController(pool="solo", concurrency=1, **alone).start()
            except Exception:
                logger.exception("Celery's consumer failed, and is started again")
            time.sleep(1)

    threading.Thread(target=consume, name="sotto-celery", daemon=True).start()
