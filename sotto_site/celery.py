"""The Celery application. Only workers, and a process that queues a run, import it.

A message holds a run's id and nothing else, and the database says whether that run needs a worker.
So messages are neither retried nor kept safe: workers also look for queued runs by themselves.
"""

from queue import Empty
from typing import Any

from celery import Celery
from django.conf import settings
from kombu.transport import filesystem

from sotto_app.services.runs.queue import CONNECT_SECONDS


class FilesystemTransport(filesystem.Transport):
    """kombu may pick up a file before it is written, and the error would end the consumer."""

    class Channel(filesystem.Channel):
        def _get(self, queue: str, timeout: float | None = None) -> Any:
            try:
                return super()._get(queue)
            except ValueError:
                raise Empty from None


app = Celery("sotto", include=["sotto_app.tasks"], fixups=[])
app.conf.update(
    task_default_queue="sotto",
    task_ignore_result=True,
    task_publish_retry=False,
    worker_enable_remote_control=False,
    worker_hijack_root_logger=False,
    worker_prefetch_multiplier=4,
    broker_connection_timeout=CONNECT_SECONDS,
    broker_connection_retry_on_startup=True,
    broker_connection_max_retries=None,
)

if settings.REDIS_URL:
    app.conf.broker_url = settings.REDIS_URL
    app.conf.broker_transport_options = {
        "socket_connect_timeout": CONNECT_SECONDS,
        "socket_timeout": 5,
        "max_retries": 0,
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
        "polling_interval": 0.1,
    }
