"""The workers' heartbeats, and how they are keeping up with the queue."""

import os
import secrets
import socket
from dataclasses import dataclass
from datetime import timedelta

from django.conf import settings
from django.db.models import Count, Min, Sum
from django.utils import timezone

from sotto_app.models import Run, Worker

BEATS_MISSED = 3


@dataclass(frozen=True, slots=True)
class Status:
    workers: int
    running: int
    queued: int
    longest_wait_seconds: float  # since the oldest queued run was created


def status() -> Status:
    now = timezone.now()
    alive = Worker.objects.filter(alive_until__gt=now).aggregate(n=Count("pk"), held=Sum("runs"))
    queued = Run.objects.filter(status=Run.Status.QUEUED)
    queue = queued.aggregate(n=Count("pk"), oldest=Min("created_at"))
    waited = now - (queue["oldest"] or now)
    return Status(alive["n"], alive["held"] or 0, queue["n"], waited.total_seconds())


def _host() -> str:
    return socket.gethostname()[:150]


def is_alive_here() -> bool:
    here = Worker.objects.filter(name__startswith=f"{_host()}:")
    return here.filter(alive_until__gt=timezone.now()).exists()


def new_name() -> str:
    return f"{_host()}:{os.getpid()}:{secrets.token_hex(2)}"


def beat_seconds() -> float:
    return float(min(5, settings.SOTTO_LEASE_SECONDS / BEATS_MISSED))


def beat(name: str, runs: int) -> None:
    now = timezone.now()
    until = now + timedelta(seconds=beat_seconds() * BEATS_MISSED)
    if not Worker.objects.filter(name=name).update(alive_until=until, runs=runs):
        Worker.objects.filter(alive_until__lt=now).delete()
        Worker.objects.create(name=name, alive_until=until, runs=runs)


def leave(name: str) -> None:
    Worker.objects.filter(name=name).delete()
