"""The steps of a run that keeps no text, encrypted, for the hour in which its client may need them.

They let the next turn restore tool rounds and reasoning, and a background response be collected.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import timedelta
from uuid import UUID

from django.db import transaction
from django.utils import timezone

from sotto_app.core.steps import Step
from sotto_app.models import IdempotencyKey, Replay, Reply
from sotto_app.models.fields import UnreadableSecret, seal, unseal
from sotto_app.runtime import codec

LIFETIME = timedelta(hours=1)
BATCH = 500


def keep(run_id: UUID, steps: Sequence[Step]) -> None:
    """With no steps, this still marks when the digests of the run's reply are to go."""
    sealed = seal(codec.dumps(steps).decode()) if steps else ""
    Replay.objects.create(run_id=run_id, sealed_steps=sealed, expires_at=timezone.now() + LIFETIME)


def steps_of(run_ids: Collection[UUID]) -> dict[UUID, list[Step]]:
    """For those of the runs that still have a replay."""
    found = {}
    for row in Replay.objects.filter(run__in=run_ids, expires_at__gt=timezone.now()):
        with suppress(UnreadableSecret):
            stored = codec.loads(unseal(row.sealed_steps) or "[]")
            found[row.run_id] = [Step(**step) for step in stored]
    return found


def expire() -> bool:
    """Delete one batch, and say whether there was any."""
    expired = Replay.objects.filter(expires_at__lte=timezone.now())
    if ids := list(expired.values_list("run", flat=True)[:BATCH]):
        with transaction.atomic():
            for model in (Reply, IdempotencyKey, Replay):
                model.objects.filter(run__in=ids).delete()
    return bool(ids)
