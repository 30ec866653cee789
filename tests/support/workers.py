"""A worker inside the tests' process, over the tests' own database and settings."""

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
