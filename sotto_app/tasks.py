"""Celery's tasks."""

from sotto_app.services.runs.queue import TASK
from sotto_app.services.workers.runner import runner
from sotto_site.celery import app


@app.task(name=TASK)
def take_run(run_id: str) -> None:
    """The worker's event loop takes the run, after any that have been queued for longer."""
    runner().wake()
