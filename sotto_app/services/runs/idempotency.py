"""`Idempotency-Key`: a request that is sent again gets the run that it started the first time."""

import json
from dataclasses import dataclass
from uuid import UUID

from django.db import transaction

from sotto_app.core.errors import RequestError
from sotto_app.core.messages import Json
from sotto_app.models import IdempotencyKey, Run
from sotto_app.services.gateway.keys import Caller
from sotto_app.services.runs.planned import PlannedRun
from sotto_app.services.runs.storage import store
from sotto_app.services.runs.storage.bulk import KEEP_FIRST, insert
from sotto_app.services.runs.storage.change import Change
from sotto_app.services.runs.storage.plans import digest

HEADER = "Idempotency-Key"
LONGEST = 255
# These say how the reply is sent, and not what is asked.
_DELIVERY = ("stream", "stream_options")


@dataclass(frozen=True, slots=True)
class Once:
    id: str
    request_digest: str

    @classmethod
    def of(cls, header: str | None, caller: Caller, body: Json) -> "Once | None":
        if not header:
            return None
        if len(header) > LONGEST:
            raise RequestError(f"{HEADER} may have {LONGEST} characters at most.")
        asked = {name: value for name, value in body.items() if name not in _DELIVERY}
        return cls(
            digest(json.dumps([caller.key_id, header]).encode()),
            digest(json.dumps(asked, sort_keys=True).encode()),
        )

    def earlier_run(self) -> UUID | None:
        """Raises RequestError if the key was used for another request."""
        used = IdempotencyKey.objects.filter(id=self.id).select_related("run").first()
        if used is None:
            return None
        if _came_to_nothing(used.run):
            IdempotencyKey.objects.filter(id=self.id, run=used.run).delete()
            return None
        if used.request_digest != self.request_digest:
            message = f"This {HEADER} was used for a different request. Send a new key."
            raise RequestError(message, 422, code="idempotency_key_reused")
        return used.run_id

    def claim(self, run_id: UUID) -> UUID:
        """The run that has the key. Call this in the transaction that goes on to store `run_id`."""
        row = {"id": self.id, "request_digest": self.request_digest, "run_id": run_id}
        while True:
            insert(IdempotencyKey, [row], KEEP_FIRST)
            if IdempotencyKey.objects.filter(id=self.id, run=run_id).exists():
                return run_id
            if holder := self.earlier_run():
                return holder


@transaction.atomic
def reserve(run: PlannedRun, once: Once) -> UUID:
    """If this returns the run's own id, go on with `foreground.run_events(..., reserved=True)`."""
    holder = once.claim(run.id)
    if holder == run.id:
        store.write([Change(run)])
    return holder


def _came_to_nothing(run: Run) -> bool:
    """A client that timed out or got an error sends the key again in order to be answered."""
    if run.background or run.status not in (Run.Status.FAILED, Run.Status.CANCELLED):
        return False
    return not run.steps.filter(type="tool_started").exists()
