"""A worker inside the tests' process, over the tests' own database and settings."""

import sqlite3
from contextlib import closing

import psutil
from django.conf import settings

from sotto_app.services.platform import process
from sotto_app.services.worker.event_loop import WorkerLoop


class WorkerThread:
    """A worker without a Celery consumer, so its sweeper starts all its work."""

    def __init__(self):
        tasks = [process.TAKE_RUN, process.TAKE_EVALUATION, process.SEND_WEBHOOK]
        tasks += [process.SYNC_SKILL_SOURCE, process.SCORE_RUN, process.TAKE_IMPROVEMENT]
        self.loop = WorkerLoop(settings.SOTTO_WORKER_RUNS, tasks)
        self.loop.start()

    def stop(self):
        """Stop the worker as SIGTERM does."""
        self.loop.stop()
        self.loop.join()


def kill_worker(site, server, *tables):
    """Kill the worker of `sotto serve`, which starts another, and expire its leases in `tables`.

    A lease that is short enough to wait for would also lapse under load.
    """
    (worker,) = psutil.Process(server.pid).children()
    worker.kill()
    worker.wait(30)
    with closing(sqlite3.connect(site.folder / "data/sotto.sqlite3", 30)) as database, database:
        for table in tables:
            expire = f"UPDATE sotto_app_{table} SET lease_expires_at = '2020-01-01 00:00:00'"
            database.execute(f"{expire} WHERE status = 'running'")
