"""Whether background runs can be carried: the workers' heartbeats, the queue and the broker."""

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
BROKER_SECONDS = 2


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


def broker_problem() -> str | None:
    """Why the broker cannot take a message, or None. It blocks, and imports no Celery."""
    if not settings.REDIS_URL:
        writable = os.access(settings.SOTTO_DATA_DIR, os.W_OK)
        return None if writable else "SOTTO_DATA_DIR cannot be written to."
    import redis

    limits = {"socket_connect_timeout": BROKER_SECONDS, "socket_timeout": BROKER_SECONDS}
    try:
        with redis.Redis.from_url(settings.REDIS_URL, retry=None, **limits) as client:
            client.ping()
    except redis.RedisError as error:
        return f"Redis does not answer at REDIS_URL ({type(error).__name__})."
    return None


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
