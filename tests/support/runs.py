"""Queueing runs, and reading their status and steps."""

import asyncio
from datetime import timedelta

from django.utils import timezone

from sotto_app.core.plan import RunRequest
from sotto_app.models import Run
from sotto_app.services.access.keys import active_keys, authenticate
from sotto_app.services.runs import background
from sotto_app.services.runs.planning import plan_run
from sotto_app.services.traces.serialization import load_steps
from tests.support.client import user
from tests.support.environment import eventually


def planned(client, text="What is two and two?", **fields):
    caller = authenticate(active_keys.now(), f"Bearer {client.key}")
    request = RunRequest("responses", "scripted", [user(text)], skills=(), **fields)
    return asyncio.run(plan_run(request, caller))


def queue(client, text="What is two and two?", **fields):
    return background.enqueue(planned(client, text, **fields))


def expire_lease(run_id):
    """Have a run recovered as if its holder had died. A live holder may renew first, so insist."""
    run = Run.objects.filter(id=run_id)
    epoch = run.get().lease_epoch

    def is_recovered():
        past = timezone.now() - timedelta(seconds=1)
        run.filter(lease_epoch=epoch).update(status="running", lease_expires_at=past)
        background.recover_expired()
        return run.exclude(lease_epoch=epoch).exists()

    eventually(is_recovered)


def reaches(run_id, status):
    return eventually(lambda: Run.objects.filter(id=run_id, status=status).first(), 30)


def steps(run_id, kind=None):
    return [step for step in load_steps(Run.objects.get(id=run_id)) if kind in (None, step.type)]
