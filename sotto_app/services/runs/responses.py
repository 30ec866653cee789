"""The runs that a key can reach through `/v1/responses`.

`store: false` and deleting take a run out of that reach. Its trace stays.
"""

from collections.abc import Collection
from dataclasses import dataclass
from uuid import UUID

from django.db import transaction

from sotto_app.core.messages import Message
from sotto_app.models import Run
from sotto_app.services.gateway.keys import Caller
from sotto_app.services.runs import background
from sotto_app.services.runs.storage import plans
from sotto_app.services.runs.stored import StoredRun, own_runs

ORIGIN = "responses"


@dataclass(frozen=True, slots=True)
class History:
    messages: list[Message]  # without the request's `instructions`, which are never inherited
    opening: str  # see `Fingerprint`


def find(ids: Collection[UUID], caller: Caller) -> dict[UUID, StoredRun]:
    return {
        id: stored
        for id, stored in own_runs(ids, caller).items()
        if stored.run.origin == ORIGIN and stored.run.details.get("store")
    }


def history_of(run: Run) -> History:
    messages = plans.messages_of(run)
    start = int(run.details["has_instructions"])
    return History(messages[start:], plans.fingerprint_of(run, messages).opening)


def instructions_of(run: Run) -> str | None:
    return plans.messages_of(run)[0]["content"] if run.details["has_instructions"] else None


@transaction.atomic
def delete(run: Run) -> None:
    """A background run that no one can reach any more is not left to go on."""
    if run.background:
        background.cancel(run.id, "its client")
    Run.objects.filter(pk=run.pk).update(details=run.details | {"store": False})
