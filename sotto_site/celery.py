"""The Celery application, as in `celery -A sotto_site worker`.

A message holds a row's id and nothing else, and the database says whether that row needs a worker.
So messages are acknowledged early and never retried: the workers' sweepers make up for lost ones.
"""

import os
import ssl
import time
from pathlib import Path
from queue import Empty
from typing import Any

import django
from celery import Celery, signals
from django.apps import apps
from django.conf import settings
from kombu import Queue
from kombu.transport import filesystem

from sotto_site.cli import drop_page_apps, raise_open_file_limit

os.environ["DJANGO_SETTINGS_MODULE"] = "sotto_site.settings"

CONNECT_SECONDS = 2
POLL_SECONDS, POLLS = 0.025, 4  # for one call of `drain_events`


class FilesystemTransport(filesystem.Transport):
    class Channel(filesystem.Channel):
        # Fanout needs a file of bindings. A full disk leaves that empty, and then no worker starts.
        supports_fanout = False

        def _get(self, queue: str, timeout: float | None = None) -> Any:
            """Skip a message that is half written or, on a full disk, cannot be moved.

            Either would end the consumer. The sweeper publishes a lost message again.
            """
            try:
                return super()._get(queue)
            except (ValueError, OSError):
                raise Empty from None

    def drain_events(self, connection: Any, *args: Any, **kwargs: Any) -> None:
        """Return early, since Celery acknowledges and notices a stop only between these calls.

        Listing the folder costs far less than kombu's own polling, so it can be done more often.
        """
        try:
            super().drain_events(connection, 0)
        except TimeoutError:
            folder = app.conf.broker_transport_options["data_folder_in"]
            for _ in range(POLLS):
                time.sleep(POLL_SECONDS)
                if _has_messages(folder):
                    break
            raise


def _has_messages(folder: str) -> bool:
    """Tell whether a message is waiting. An empty file is one that is still being written."""
    try:
        return any(file.stat().st_size for file in Path(folder).iterdir())
    except OSError:
        return False


# Celery's Django fixup is left out: it manages database connections, and task threads have none.
app = Celery("sotto", include=["sotto_app.tasks"], fixups=[])
app.conf.update(
    task_default_queue="sotto",
    task_queues=[Queue(name, routing_key=name) for name in ("sotto", "sotto.jobs")],
    task_routes={
        "sotto.take_run": {"queue": "sotto"},
        "sotto.take_evaluation": {"queue": "sotto.jobs"},
        "sotto.take_improvement": {"queue": "sotto.jobs"},
        "sotto.sync_skill_source": {"queue": "sotto.jobs"},
        "sotto.score_run": {"queue": "sotto.jobs"},
        "sotto.send_webhook": {"queue": "sotto.jobs"},
    },
    task_ignore_result=True,
    task_publish_retry=False,
    worker_pool="threads",
    worker_concurrency=settings.SOTTO_WORKER_RUNS,
    worker_prefetch_multiplier=1,
    worker_enable_prefetch_count_reduction=False,
    worker_cancel_long_running_tasks_on_connection_loss=True,  # It only silences a warning.
    worker_enable_remote_control=bool(settings.REDIS_URL),
    broker_connection_timeout=CONNECT_SECONDS,
    broker_connection_retry_on_startup=True,
    broker_connection_max_retries=None,
)

if settings.REDIS_URL:
    from kombu.transport import redis

    # kombu would put prefetched messages back when its connection closes. If Redis has died, that
    # attempt ends the worker.
    redis.Channel.do_restore = False
    app.conf.broker_url = settings.REDIS_URL
    if settings.REDIS_URL.lower().startswith("rediss:"):
        # Without this, kombu accepts any certificate. Options in the URL still take precedence.
        app.conf.broker_use_ssl = {"ssl_cert_reqs": ssl.CERT_REQUIRED}
    app.conf.broker_transport_options = {
        "socket_connect_timeout": CONNECT_SECONDS,
        "socket_timeout": 5,
        "max_retries": 0,
        "ack_emulation": False,
    }
else:
    _folder = settings.SOTTO_DATA_DIR / "queue"
    (_folder / "messages").mkdir(parents=True, exist_ok=True)
    app.conf.broker_url = "filesystem://localhost"
    app.conf.broker_transport = f"{__name__}:FilesystemTransport"
    app.conf.broker_transport_options = {
        "data_folder_in": str(_folder / "messages"),
        "data_folder_out": str(_folder / "messages"),
        "control_folder": str(_folder),
    }


@signals.import_modules.connect
def _set_up_django(**details: Any) -> None:
    """Do for the `celery` command what `sotto worker` has already done."""
    if not apps.ready:
        raise_open_file_limit()
        drop_page_apps()
        django.setup()


@signals.setup_logging.connect
def _keep_django_logging(**details: Any) -> None:
    """Keep Celery from replacing Django's log handlers, which remove secrets."""
