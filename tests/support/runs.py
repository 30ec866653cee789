"""Queueing runs, and reading how far they have come."""

import asyncio

from sotto_app.models import Run
from sotto_app.services.gateway.keys import identify, keyring
from sotto_app.services.runs import background
from sotto_app.services.runs.planned import RunRequest
from sotto_app.services.runs.planning import plan_run
from sotto_app.services.runs.storage.plans import steps_of
from tests.support.client import user
from tests.support.environment import eventually


def planned(client, text="What is two and two?", **fields):
    caller = identify(keyring.now(), f"Bearer {client.key}")
    request = RunRequest("responses", "scripted", [user(text)], skills=(), **fields)
    return asyncio.run(plan_run(request, caller))


def queue(client, text="What is two and two?", **fields):
    return background.enqueue(planned(client, text, **fields))


def reaches(run_id, status):
    return eventually(lambda: Run.objects.filter(id=run_id, status=status).first(), 30)


def steps(run_id, kind=None):
    return [step for step in steps_of(Run.objects.get(id=run_id)) if kind in (None, step.type)]
