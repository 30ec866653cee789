import openai
import pytest
from django.utils import timezone

from sotto_app.models import ApiKey, WebhookDelivery
from sotto_app.services.runs import webhooks
from tests.support.client import Client
from tests.support.environment import eventually
from tests.support.runs import queue, reaches
from tests.support.upstream import Raw, Say, refuse


@pytest.fixture
def receiver(new_upstream):
    server = new_upstream()
    server.will(Raw({}))
    return server


@pytest.fixture
def owner(sotto, receiver, settings):
    """A client whose key has a webhook, with that webhook's `secret`."""
    settings.SOTTO_ALLOWED_NETWORKS = ["127.0.0.1"]
    made = sotto.post("/api/keys/", json={"name": "app", "webhook_url": receiver.url}).json()
    with Client(sotto.url, made["key"]) as client:
        client.secret = made["webhook_secret"]
        yield client


def unwrapped(owner, seen, secret=None):
    return owner.sdk().webhooks.unwrap(seen.raw, seen.headers, secret=secret or owner.secret)


def settled():
    return eventually(WebhookDelivery.objects.filter(due_at=None).first)


def test_the_openai_sdk_verifies_the_call(owner, receiver, worker):
    response = owner.sdk().responses.create(model="scripted", input="Go.", background=True)
    assert settled().delivered_at
    (seen,) = receiver.seen
    event = unwrapped(owner, seen)
    assert event.type == "response.completed"
    assert event.data.id == response.id
    with pytest.raises(openai.InvalidWebhookSignatureError):
        unwrapped(owner, seen, secret="whsec_b3RoZXI=")


def test_a_failure_and_a_cancellation_are_told_too(owner, upstream, receiver, new_worker):
    upstream.will(refuse("No."))
    owner.post(f"/api/runs/{queue(owner)}/cancel/")
    queue(owner), new_worker()
    eventually(lambda: len(receiver.seen) == 2)
    kinds = {unwrapped(owner, seen).type for seen in receiver.seen}
    assert kinds == {"response.cancelled", "response.failed"}


def test_a_response_that_was_cut_short_is_told_as_incomplete(owner, upstream, receiver, worker):
    upstream.will(Say("The answer is", finish="length"))
    response = owner.sdk().responses.create(model="scripted", input="Go.", background=True)
    settled()
    assert owner.sdk().responses.retrieve(response.id).status == "incomplete"
    assert unwrapped(owner, receiver.seen[0]).type == "response.incomplete"


def test_a_receiver_that_is_gone_gets_no_more_calls(owner, receiver, worker, admin_client):
    receiver.will(Raw({}, status=410))
    queue(owner)
    assert settled().attempts == 1
    run = reaches(queue(owner), "completed")
    assert WebhookDelivery.objects.count() == len(receiver.seen) == 1
    assert "HTTP 410" in admin_client.get(f"/admin/sotto_app/apikey/{run.key_id}/change/").text


def test_foreground_runs_and_keys_without_a_webhook_cause_no_call(owner, sotto, worker):
    owner.chat()
    reaches(queue(sotto), "completed")
    assert not WebhookDelivery.objects.exists()


@pytest.mark.parametrize(("refusals", "delivered"), [(2, True), (3, False)])
def test_a_refused_call_is_repeated_for_a_while_with_the_same_id(
    owner, receiver, worker, monkeypatch, refusals, delivered
):
    monkeypatch.setattr(webhooks, "RETRY_SECONDS", (0, 0))
    receiver.will(*[Raw({}, status=500)] * refusals, Raw({}))
    queue(owner)
    assert bool(settled().delivered_at) == delivered
    assert len(receiver.seen) == 3
    assert len({seen.headers["webhook-id"] for seen in receiver.seen}) == 1


def test_a_failed_call_shows_on_its_keys_page_and_its_runs(owner, receiver, worker, admin_client):
    receiver.will(Raw({}, status=500))
    run = reaches(queue(owner), "completed")
    eventually(WebhookDelivery.objects.exclude(error="").exists)
    for page in (f"apikey/{run.key_id}/change", f"run/{run.id}"):
        assert "answered with HTTP 500" in admin_client.get(f"/admin/sotto_app/{page}/").text


def test_a_call_that_a_dead_worker_had_taken_falls_due_again(owner, receiver, new_worker):
    run_id = queue(owner)
    owner.post(f"/api/runs/{run_id}/cancel/")
    assert webhooks.claim(run_id) and not webhooks.claim(run_id)
    assert WebhookDelivery.objects.exclude(due_at=None).update(due_at=timezone.now())
    new_worker()
    assert settled().delivered_at


def test_a_webhook_reaches_loopback_only_if_it_is_listed(owner, receiver, new_worker, settings):
    settings.SOTTO_ALLOWED_NETWORKS = []
    queue(owner)
    new_worker()
    refused = eventually(WebhookDelivery.objects.exclude(error="").first)
    assert "SOTTO_ALLOWED_NETWORKS" in refused.error
    assert not receiver.seen


def test_a_redirect_is_not_followed(owner, receiver, tool, worker):
    receiver.will(Raw({}, status=307, headers={"Location": tool.url}))
    queue(owner)
    assert "redirect" in eventually(WebhookDelivery.objects.exclude(error="").first).error
    assert not tool.seen


def test_a_webhook_that_was_taken_off_the_key_is_given_up(owner, receiver, new_worker):
    owner.post(f"/api/runs/{queue(owner)}/cancel/")
    ApiKey.objects.update(webhook_url="")
    new_worker()
    assert not settled().delivered_at
