import os
import signal
import sys
import threading
import warnings
from argparse import SUPPRESS, ArgumentParser
from typing import Any

from django.conf import settings
from django.core.management import BaseCommand, CommandError

from sotto_app.services.platform import process
from sotto_app.services.worker import heartbeat

# Workers share nothing but the database, so they need not talk to each other.
CELERY_OPTIONS = ("--without-gossip", "--without-mingle", "--without-heartbeat")


class Command(BaseCommand):
    help = "Run `celery -A sotto_site worker`. SIGTERM releases its runs for another worker."
    requires_system_checks: list[str] = []

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--until-stdin-closes", action="store_true", help=SUPPRESS)
        parser.add_argument(
            "-Q", "--queues", default="sotto,sotto.jobs", help="default: sotto,sotto.jobs"
        )
        parser.add_argument(
            "--check", action="store_true", help="only check that a worker on this host is alive"
        )

    def handle(self, *args: Any, **options: Any) -> None:
        if not options["check"]:
            self._run_celery(options["queues"], is_supervised=options["until_stdin_closes"])
        elif not heartbeat.is_alive_on_this_host():
            raise CommandError("No worker on this host has a recent heartbeat.")

    def _run_celery(self, queues: str, is_supervised: bool) -> None:
        from celery import signals
        from celery.exceptions import SecurityWarning

        from sotto_site.celery import app

        known = [queue.name for queue in app.conf.task_queues]
        if not set(queues.split(",")) <= set(known):
            raise CommandError(f"The queues are {' and '.join(known)}.")
        if is_supervised:
            threading.Thread(target=_stop_when_stdin_closes, daemon=True).start()
            app.conf.sotto_starts_small = True  # It may never get a run.
        else:
            signals.worker_ready.connect(self._announce, weak=False)
        # Celery warns root about pickled messages, and this application accepts only JSON.
        warnings.simplefilter("ignore", SecurityWarning)
        name = f"sotto-{os.getpid()}@%h"  # `celery inspect` needs a name for each worker on a host.
        arguments = ["--quiet", "worker", "--queues", queues, "--hostname", name, *CELERY_OPTIONS]
        exit_code = app.start(arguments)
        if exit_code and not process.is_stopping.is_set():  # Celery counts Ctrl-C as a failure.
            sys.exit(exit_code)

    def _announce(self, **details: Any) -> None:
        broker = "Redis" if settings.REDIS_URL else "the filesystem"
        self.stdout.write(f"The worker is ready, with {broker} as its broker.")
        self.stdout.flush()


def _stop_when_stdin_closes() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
