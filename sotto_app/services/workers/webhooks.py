"""Telling a key's owner that a background run has ended, signed as Standard Webhooks specifies."""

import asyncio
import hmac
import logging
import secrets
from base64 import b64decode, b64encode
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from time import time
from uuid import UUID

from django.db import transaction
from django.utils import timezone

from sotto_app.models import ApiKey, WebhookDelivery
from sotto_app.models.fields import UnreadableSecret, seal, storable, unseal
from sotto_app.runtime import codec
from sotto_app.services import database
from sotto_app.services.database import DatabaseDown
from sotto_app.services.tools.policy import address_policy
from sotto_app.tools.outbound import open_request
from sotto_app.tools.tool import ToolError

logger = logging.getLogger(__name__)

SECRET_PREFIX = "whsec_"
TIMEOUT_SECONDS = 10
MOST_SHOWN = 10
RETRY_SECONDS = (1, 4, 15, 60, 300, 1800, 2 * 3600, 6 * 3600, 16 * 3600)


def new_secret(key: ApiKey, renew: bool = False) -> str | None:
    """Give a key with a URL the secret that it lacks, to be shown. The caller saves the key."""
    if not key.webhook_url or (key.sealed_webhook_secret and not renew):
        return None
    secret = SECRET_PREFIX + b64encode(secrets.token_bytes(32)).decode()
    key.sealed_webhook_secret = seal(secret)
    return secret


def schedule(ended: Sequence[tuple[UUID, int | None]]) -> None:
    """Call this in the transaction that ends these background runs, each with its key's id."""
    if key_ids := {key_id for _, key_id in ended if key_id}:
        keys = ApiKey.objects.filter(id__in=key_ids).exclude(webhook_url="")
        listening, now = set(keys.values_list("id", flat=True)), timezone.now()
        WebhookDelivery.objects.bulk_create(
            WebhookDelivery(run_id=run_id, created_at=now, due_at=now)
            for run_id, key_id in ended
            if key_id in listening
        )


def undelivered(key: ApiKey) -> list[WebhookDelivery]:
    """The key's latest calls that have failed so far."""
    failing = WebhookDelivery.objects.filter(run__key=key, delivered_at=None).exclude(error="")
    return list(failing.order_by("-created_at")[:MOST_SHOWN])


def take_due(most: int) -> list[WebhookDelivery]:
    """Each falls due again by itself, in case this process dies while it is being sent."""
    now = timezone.now()
    due = WebhookDelivery.objects.filter(due_at__lte=now).order_by("due_at")
    if not due.exists():
        return []
    with transaction.atomic():
        ids = list(due.select_for_update(skip_locked=True).values_list("pk", flat=True)[:most])
        taken = WebhookDelivery.objects.filter(pk__in=ids)
        taken.update(due_at=now + timedelta(seconds=TIMEOUT_SECONDS * 1.5))
        return list(taken.select_related("run__key"))


async def deliver(delivery: WebhookDelivery) -> None:
    key = delivery.run.key
    if not (key and key.webhook_url and key.sealed_webhook_secret):
        await _record(delivery, "The key no longer has a webhook.", ())
        return
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            status = await _post(delivery, key)
        error = "" if 200 <= status < 300 else f"The receiver answered with HTTP {status}."
    except TimeoutError:
        error = f"The receiver did not answer within {TIMEOUT_SECONDS} seconds."
    except (ToolError, UnreadableSecret) as refusal:
        error = str(refusal)
    if error:
        logger.warning("A webhook failed. %s", error, extra={"run_id": str(delivery.run_id)})
    await _record(delivery, error, RETRY_SECONDS[delivery.attempts :])


async def _post(delivery: WebhookDelivery, key: ApiKey) -> int:
    run = delivery.run
    event = {
        "id": f"evt_{run.id.hex}",
        "object": "event",
        "type": f"response.{run.status}",
        "created_at": int(delivery.created_at.timestamp()),
        "data": {"id": f"resp_{run.id.hex}", "run_id": str(run.id)},
    }
    body = codec.dumps(event)
    headers = _signed(unseal(key.sealed_webhook_secret), f"wh_{run.id.hex}", body)
    url, policy = key.webhook_url, address_policy(run.loopback_only)
    async with open_request("POST", url, policy=policy, headers=headers, body=body) as response:
        return response.status


def _signed(secret: str, id: str, body: bytes) -> dict[str, str]:
    timestamp, key = str(int(time())), b64decode(secret.removeprefix(SECRET_PREFIX))
    signature = hmac.digest(key, f"{id}.{timestamp}.".encode() + body, "sha256")
    return {
        "Content-Type": "application/json",
        "webhook-id": id,
        "webhook-timestamp": timestamp,
        "webhook-signature": f"v1,{b64encode(signature).decode()}",
    }


async def _record(delivery: WebhookDelivery, error: str, waits: Sequence[int]) -> None:
    now = timezone.now()
    with suppress(DatabaseDown):  # It falls due again.
        await database.in_thread(
            WebhookDelivery.objects.filter(pk=delivery.pk, delivered_at=None).update,
            attempts=delivery.attempts + 1,
            error=storable(error[:500]),
            delivered_at=None if error else now,
            due_at=now + timedelta(seconds=waits[0]) if error and waits else None,
        )
