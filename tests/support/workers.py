"""A worker inside the tests' process, over the tests' own database and settings."""

import asyncio
import threading

from sotto_app.services.workers.runner import Runner


class WorkerThread:
    def __init__(self):
        self._runner, self._loop = Runner(poll_seconds=0.05), asyncio.new_event_loop()
        serve = self._runner.serve()
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=[serve])
        self._thread.start()

    def stop(self):
        """As SIGTERM does."""
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._runner.stop)
            self._thread.join()
            self._loop.close()
