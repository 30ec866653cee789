"""The workers' heartbeats, and the state of the queue."""

import os
import secrets
import socket
from dataclasses import dataclass
from datetime import timedelta

from django.conf import settings
from django.db.models import Count, Min, Sum
from django.utils import timezone

from sotto_app.models import Run, Worker

MAX_MISSED_BEATS = 3


@dataclass(frozen=True, slots=True)
class QueueStatus:
    workers: int
    running: int
    queued: int
    longest_wait_seconds: float  # since the oldest queued run was created


def read_status() -> QueueStatus:
    now = timezone.now()
    alive = Worker.objects.filter(alive_until__gt=now).aggregate(n=Count("pk"), held=Sum("runs"))
    queued = Run.objects.filter(status=Run.Status.QUEUED)
    queue = queued.aggregate(n=Count("pk"), oldest=Min("created_at"))
    waited = now - (queue["oldest"] or now)
    return QueueStatus(alive["n"], alive["held"] or 0, queue["n"], waited.total_seconds())


def is_alive_on_this_host() -> bool:
    workers = Worker.objects.filter(name__startswith=f"{_get_host()}:")
    return workers.filter(alive_until__gt=timezone.now()).exists()


def make_worker_name() -> str:
    return f"{_get_host()}:{os.getpid()}:{secrets.token_hex(2)}"


def _get_host() -> str:
    return socket.gethostname()[:150]


def get_beat_seconds() -> float:
    return float(min(5, settings.SOTTO_LEASE_SECONDS / MAX_MISSED_BEATS))


def record_beat(name: str, runs: int) -> None:
    now = timezone.now()
    until = now + timedelta(seconds=get_beat_seconds() * MAX_MISSED_BEATS)
    if not Worker.objects.filter(name=name).update(alive_until=until, runs=runs):
        Worker.objects.filter(alive_until__lt=now).delete()
        Worker.objects.create(name=name, alive_until=until, runs=runs)


def remove_worker(name: str) -> None:
    Worker.objects.filter(name=name).delete()
