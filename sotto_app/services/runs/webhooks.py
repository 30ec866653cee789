"""Delivering the ends of background runs, and alerts, as Standard Webhooks specifies."""

import asyncio
import hmac
import html
import logging
import secrets
from base64 import b64decode, b64encode
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from http import HTTPStatus
from time import time
from uuid import UUID

from django.conf import settings
from django.db import transaction
from django.utils import timezone

from sotto_app.core import codec
from sotto_app.core.codec import make_storable
from sotto_app.core.dialects.client.responses_output import INCOMPLETE
from sotto_app.core.messages import Json
from sotto_app.models import Alert, ApiKey, Run, WebhookDelivery
from sotto_app.models.fields import UnreadableSecret, decrypt_secret, encrypt_secret
from sotto_app.models.runs import EndedRun
from sotto_app.models.webhooks import Delivery
from sotto_app.services.platform import database
from sotto_app.services.platform.database import DatabaseDown
from sotto_app.services.platform.process import SEND_WEBHOOK, publish_on_commit
from sotto_app.services.tools.registry import build_address_policy
from sotto_app.services.traces.serialization import read_outcome
from sotto_app.tools.outbound import open_request
from sotto_app.tools.tool import ToolError

logger = logging.getLogger(__name__)

SECRET_PREFIX = "whsec_"
TIMEOUT_SECONDS = 10
MAX_SHOWN = 10
RETRY_SECONDS = (1, 4, 15, 60, 300, 1800, 2 * 3600, 6 * 3600, 16 * 3600)


def issue_webhook_secret(key: ApiKey, renew: bool = False) -> str | None:
    """Give a key with a URL a signing secret, and return it to be shown. The caller saves it."""
    if not key.webhook_url or (key.sealed_webhook_secret and not renew):
        return None
    secret = SECRET_PREFIX + b64encode(secrets.token_bytes(32)).decode()
    key.sealed_webhook_secret = encrypt_secret(secret)
    return secret


def schedule_deliveries(runs: Sequence[EndedRun], **_: object) -> None:
    """Receive `run_ended`: add a delivery for each background run whose key has a webhook."""
    ended = [run for run in runs if run.background]
    if key_ids := {run.key_id for run in ended if run.key_id}:
        keys = ApiKey.objects.filter(id__in=key_ids).exclude(webhook_url="")
        listening, now = set(keys.values_list("id", flat=True)), timezone.now()
        run_ids = [run.id for run in ended if run.key_id in listening]
        WebhookDelivery.objects.bulk_create(
            WebhookDelivery(run_id=run_id, created_at=now, due_at=now) for run_id in run_ids
        )
        for run_id in run_ids:
            publish_on_commit(SEND_WEBHOOK, run_id)


def list_failed_deliveries(key: ApiKey) -> list[WebhookDelivery]:
    """Return the key's latest deliveries that have failed so far."""
    failing = WebhookDelivery.objects.filter(run__key=key, delivered_at=None).exclude(error="")
    return list(failing.order_by("-created_at")[:MAX_SHOWN])


def find_due(limit: int) -> list[UUID]:
    """Return the ids of the alerts, then of the runs, whose calls have been due the longest."""
    ids: list[UUID] = []
    for deliveries in (Alert.objects, WebhookDelivery.objects):
        due = deliveries.filter(due_at__lte=timezone.now()).order_by("due_at")
        ids += due.values_list("pk", flat=True)[:limit]
    return ids[:limit]


@transaction.atomic
def claim(id: UUID) -> WebhookDelivery | Alert | None:
    """Take a delivery if it is due. It falls due again by itself, in case this process dies."""
    now = timezone.now()
    next_due = now + timedelta(seconds=TIMEOUT_SECONDS * 1.5)
    for deliveries in (WebhookDelivery.objects.select_related("run__key"), Alert.objects.all()):
        if deliveries.filter(pk=id, due_at__lte=now).update(due_at=next_due):
            return deliveries.get(pk=id)
    return None


async def deliver(id: UUID) -> None:
    """Make one attempt at the delivery of a run or an alert if it is due, and record the result."""
    delivery = await database.in_thread(claim, id)
    if delivery is None:
        return
    waits = RETRY_SECONDS[delivery.attempts :]
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            if isinstance(delivery, Alert):
                status = await _post_alert(delivery)
            else:
                status = await _post_run_end(delivery)
        error = "" if 200 <= status < 300 else f"The receiver answered with HTTP {status}."
    except _ReceiverGone as gone:
        error, waits = str(gone), ()
    except TimeoutError:
        error = f"The receiver did not answer within {TIMEOUT_SECONDS} seconds."
    except (ToolError, UnreadableSecret) as refusal:
        error = str(refusal)
    if error:
        labels = {} if isinstance(delivery, Alert) else {"run_id": str(id)}
        logger.warning("A webhook failed. %s", error, extra=labels)
    await _record_attempt(delivery, error, waits)


class _ReceiverGone(Exception):
    """No later attempt could succeed."""


async def _post_run_end(delivery: WebhookDelivery) -> int:
    run, key = delivery.run, delivery.run.key
    if not (key and key.webhook_url and key.sealed_webhook_secret):
        raise _ReceiverGone("The key no longer has a webhook.")
    event = {
        "type": f"response.{_get_response_status(run)}",
        "data": {"id": f"resp_{run.id.hex}", "run_id": str(run.id)},
    }
    status = await _post(
        delivery, event, key.webhook_url, decrypt_secret(key.sealed_webhook_secret)
    )
    if status == HTTPStatus.GONE:
        same_url = ApiKey.objects.filter(pk=key.pk, webhook_url=key.webhook_url)
        await database.in_thread(same_url.update, webhook_url="")
        raise _ReceiverGone(
            "The receiver answered with HTTP 410, so its URL was taken off the key."
        )
    return status


def _get_response_status(run: Run) -> str:
    if run.outcome and read_outcome(run.outcome)[0].finish in INCOMPLETE:
        return "incomplete"
    return run.status


async def _post_alert(alert: Alert) -> int:
    url = settings.SOTTO_ALERT_WEBHOOK_URL
    if not url:
        raise ToolError("This worker has no SOTTO_ALERT_WEBHOOK_URL.")
    # Slack shows `text`. Unescaped, a key named `<!channel>` would notify everyone there.
    event = {"type": alert.kind, "text": html.escape(alert.text, quote=False), "data": alert.data}
    status = await _post(alert, event, url, settings.SOTTO_ALERT_WEBHOOK_SECRET)
    if status == HTTPStatus.GONE:
        raise _ReceiverGone("The receiver answered with HTTP 410. Change SOTTO_ALERT_WEBHOOK_URL.")
    return status


async def _post(delivery: Delivery, event: Json, url: str, secret: str) -> int:
    id, created_at = delivery.pk.hex, int(delivery.created_at.timestamp())
    body = codec.dumps({"id": f"evt_{id}", "object": "event", "created_at": created_at, **event})
    headers, policy = _build_headers(secret, f"wh_{id}", body), build_address_policy(loopback=False)
    async with open_request("POST", url, policy=policy, headers=headers, body=body) as response:
        return response.status


def _build_headers(secret: str, id: str, body: bytes) -> dict[str, str]:
    timestamp = str(int(time()))
    headers = {"Content-Type": "application/json", "webhook-id": id, "webhook-timestamp": timestamp}
    if secret:
        key = b64decode(secret.removeprefix(SECRET_PREFIX))
        signature = hmac.digest(key, f"{id}.{timestamp}.".encode() + body, "sha256")
        headers["webhook-signature"] = f"v1,{b64encode(signature).decode()}"
    return headers


async def _record_attempt(
    delivery: WebhookDelivery | Alert, error: str, waits: Sequence[int]
) -> None:
    now = timezone.now()
    with suppress(DatabaseDown):  # It falls due again.
        await database.in_thread(
            type(delivery).objects.filter(pk=delivery.pk, delivered_at=None).update,
            attempts=delivery.attempts + 1,
            error=make_storable(error[:500]),
            delivered_at=None if error else now,
            due_at=now + timedelta(seconds=waits[0]) if error and waits else None,
        )
