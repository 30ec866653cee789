import asyncio
import gc
import os
import signal
import sys
import threading
from argparse import SUPPRESS, ArgumentParser
from typing import Any

import uvloop
from django.conf import settings
from django.core.management import BaseCommand, CommandError

from sotto_app.services.gateway import upstreams
from sotto_app.services.workers import health, start_up
from sotto_app.services.workers.runner import runner

EXIT_SECONDS = 2


class Command(BaseCommand):
    help = "Carry background runs until stopped. SIGTERM hands them back for another worker."
    requires_system_checks: list[str] = []

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--until-stdin-closes", action="store_true", help=SUPPRESS)
        parser.add_argument(
            "--check", action="store_true", help="only check that a worker on this host is alive"
        )

    def handle(self, *args: Any, until_stdin_closes: bool, **options: Any) -> None:
        if options["check"]:
            if not health.is_alive_here():
                raise CommandError("No worker on this host has a recent heartbeat.")
            return
        if until_stdin_closes:
            threading.Thread(target=_stop_with_stdin, daemon=True).start()
        start_up.prepare_database()
        uvloop.run(self._serve(alone=not until_stdin_closes))
        # Python waits at exit for the thread of a tool that hangs, and its run is handed back.
        deadline = threading.Timer(EXIT_SECONDS, os._exit, [0])
        deadline.daemon = True
        deadline.start()

    async def _serve(self, alone: bool) -> None:
        start_up.listen_for_messages()
        gc.freeze()
        gc.set_threshold(20_000, 20, 20)
        for stop in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(stop, runner().stop)
        if alone:  # The one in `sotto serve` may never get a run, so it stays small until then.
            upstreams.client()
            broker = "Redis" if settings.REDIS_URL else "the filesystem"
            self.stdout.write(f"The worker is ready, with {broker} as its broker.")
            self.stdout.flush()
        await runner().serve()


def _stop_with_stdin() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
