import asyncio
import logging
import signal
import threading
import time
from typing import Any

import uvloop
from django.conf import settings
from django.core.management import BaseCommand

from sotto_app.services.workers.runner import runner

logger = logging.getLogger(__name__)


class Command(BaseCommand):
    help = "Carry background runs until stopped. SIGTERM hands them back for another worker."
    requires_system_checks: list[str] = []

    def handle(self, *args: Any, **options: Any) -> None:
        uvloop.run(self._serve())

    async def _serve(self) -> None:
        for stop in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(stop, runner().stop)
        threading.Thread(target=_consume, name="sotto-celery", daemon=True).start()
        broker = "Redis" if settings.REDIS_URL else "the filesystem"
        self.stdout.write(f"A worker is ready for background runs, with {broker} as its broker.")
        self.stdout.flush()
        await runner().serve()


def _consume() -> None:
    """Celery's worker, with no pool: its one task only wakes the event loop."""
    from sotto_site.celery import app

    while True:
        try:
            quiet = {"without_gossip": True, "without_mingle": True, "without_heartbeat": True}
            app.WorkController(pool="solo", concurrency=1, **quiet).start()
        except Exception:
            logger.exception("Celery's consumer failed, and is started again")
        time.sleep(1)
