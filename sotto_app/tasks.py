"""Celery's tasks, and the start and stop of the event loop that does their work."""

import gc
import logging
import os
import threading
import time
from typing import Any
from uuid import UUID

from celery import bootsteps, signals
from celery.concurrency.thread import TaskPool
from django.conf import settings
from django.db import connection
from django.db.backends.signals import connection_created

from sotto_app.services.operations.restores import check_for_restore
from sotto_app.services.platform import database, process
from sotto_app.services.platform.database import DatabaseDown
from sotto_app.services.worker.background_run import load_model_client
from sotto_app.services.worker.event_loop import WorkerLoop
from sotto_site.celery import app

logger = logging.getLogger(__name__)

EXIT_SECONDS = 2

_loop: WorkerLoop


@app.task(name=process.TAKE_RUN)
def take_run(run_id: str) -> None:
    """Claim a queued run, and execute it until it ends, pauses or is released."""
    _loop.execute(process.TAKE_RUN, UUID(run_id))


@app.task(name=process.TAKE_EVALUATION)
def take_evaluation(evaluation_id: str) -> None:
    """Claim an evaluation, and run its pending trials."""
    _loop.execute(process.TAKE_EVALUATION, int(evaluation_id))


@app.task(name=process.SCORE_RUN)
def score_run(score_id: str) -> None:
    """Claim a queued score, and have its judge give it."""
    _loop.execute(process.SCORE_RUN, int(score_id))


@app.task(name=process.TAKE_IMPROVEMENT)
def take_improvement(improvement_id: str) -> None:
    """Claim an improvement of a skill, and run it to its end."""
    _loop.execute(process.TAKE_IMPROVEMENT, int(improvement_id))


@app.task(name=process.SEND_WEBHOOK)
def send_webhook(row_id: str) -> None:
    """Make one attempt to deliver an alert, or the webhook of a run that has ended."""
    _loop.execute(process.SEND_WEBHOOK, UUID(row_id))


@app.task(name=process.SYNC_SKILL_SOURCE)
def sync_skill_source(source_id: str) -> None:
    """Claim a skill source that is due, and sync it."""
    _loop.execute(process.SYNC_SKILL_SOURCE, int(source_id))


class EventLoopStep(bootsteps.StartStopStep):
    """Start the event loop after Celery's pool, and stop it first, since the pool's tasks wait."""

    requires = ("celery.worker.components:Pool",)

    def __init__(self, worker: Any, **options: Any) -> None:
        global _loop
        super().__init__(worker, **options)
        if not issubclass(worker.pool_cls, TaskPool):
            raise SystemExit("Sotto's worker needs the threads pool. Leave out --pool.")
        connection_created.connect(_limit_idle_transactions)
        _wait_for_migrations()
        if not app.conf.get("sotto_starts_small"):
            load_model_client()
        queues = app.amqp.queues.consume_from
        routes = app.conf.task_routes
        consumed = [task for task, route in routes.items() if route["queue"] in queues]
        _loop = WorkerLoop(worker.concurrency, consumed)

    def start(self, worker: Any) -> None:
        # What is loaded by now lives as long as the process, so the collector need not walk it.
        gc.freeze()
        gc.set_threshold(20_000, 20, 20)
        _loop.start()

    def stop(self, worker: Any) -> None:
        _loop.stop()
        _loop.join()

    terminate = stop


app.steps["worker"].add(EventLoopStep)


@signals.worker_shutting_down.connect
def _release_runs(**details: Any) -> None:
    """Start releasing runs on the signal itself. Celery's own shutdown may begin seconds later."""
    process.is_stopping.set()
    _loop.stop()


@signals.worker_shutdown.connect
def _limit_exit_time(sender: Any, **details: Any) -> None:
    """End the process even if a tool hangs on a thread, which Python would wait for at exit."""
    deadline = threading.Timer(EXIT_SECONDS, os._exit, [sender.exitcode or 0])
    deadline.daemon = True
    deadline.start()


def _wait_for_migrations() -> None:
    """Wait for `sotto serve`, which may be starting at the same moment, to migrate the database."""
    if not _prepare_database():
        logger.warning("The worker waits for the database, which `sotto serve` sets up.")
        while not _prepare_database():
            time.sleep(1)
    connection.close()


def _prepare_database() -> bool:
    """Check for a restore if the database is up and migrated, and return whether it is."""
    try:
        if database.call_with_reconnect(database.has_pending_migrations):
            return False
        database.call_with_reconnect(check_for_restore)
    except DatabaseDown:
        return False
    return True


def _limit_idle_transactions(connection: Any, **details: Any) -> None:
    """Have PostgreSQL free the locks of a frozen worker, so that its runs can be recovered."""
    if connection.vendor == "postgresql":
        limit = str(round(settings.SOTTO_LEASE_SECONDS / 2 * 1000))
        with connection.cursor() as cursor:
            setting = "idle_in_transaction_session_timeout"
            cursor.execute("SELECT set_config(%s, %s, false)", [setting, limit])
