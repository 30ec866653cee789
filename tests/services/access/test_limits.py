"""A key's limits."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pytest
from django.utils import timezone

from sotto_app.models import AdmittedRequest, ApiKey, KeyUsage, Model, Run, Tool
from sotto_app.services.access import limits, rates
from tests.support.client import Client
from tests.support.environment import eventually
from tests.support.upstream import PROMPT_TOKENS, Raw, Say, call


@pytest.fixture
def priced(server):
    """Each run costs ten cents."""
    Model.objects.create(name="scripted", input_price=0.1 * 1e6 / PROMPT_TOKENS)


def statuses(client, count, **fields):
    return [client.chat(**fields).status for _ in range(count)]


def test_requests_past_the_limit_get_a_429_that_names_it(new_client, sotto, upstream, stream):
    client = new_client(requests_per_minute=2)
    assert statuses(client, 2, stream=stream) == [200, 200]
    refusal = client.chat(stream=stream)
    assert (refusal.status, refusal.error["code"]) == (429, "rate_limit_exceeded")
    assert "requests_per_minute" in refusal.error["message"]
    assert 1 <= int(refusal.headers["Retry-After"]) <= 60
    assert len(upstream.seen) == 2 and sotto.chat().status == 200


def test_a_burst_gets_exactly_the_limit(new_client, upstream):
    client = new_client(requests_per_minute=5)
    upstream.will(Say("Yes.", delay=0.1))
    with ThreadPoolExecutor(20) as pool:
        seen = list(pool.map(lambda _: client.chat().status, range(20)))
    assert sorted(seen) == [200] * 5 + [429] * 15


def test_tokens_count_until_their_minute_is_over(new_client, stream):
    client = new_client(tokens_per_minute=2 * PROMPT_TOKENS)
    assert statuses(client, 3, stream=stream) == [200, 200, 429]
    assert "tokens_per_minute" in client.chat().error["message"]
    KeyUsage.objects.update(minute_ends_at=timezone.now())
    assert statuses(client, 3) == [200, 200, 429]


def test_a_budget_holds_until_it_is_raised_or_the_month_ends(new_client, sotto, priced):
    client = new_client("shop", monthly_budget=0.3)
    assert statuses(client, 4) == [200, 200, 200, 429]
    refusal = client.chat()
    assert "monthly_budget" in refusal.error["message"] and int(refusal.headers["Retry-After"]) > 0
    url = f"/api/keys/{ApiKey.objects.get(name='shop').pk}/"
    raised = sotto.patch(url, json={"monthly_budget": 0.4}).json()
    assert raised["spent_this_month"] == pytest.approx(0.3)
    assert statuses(client, 2) == [200, 429]
    KeyUsage.objects.update(month=date(2020, 1, 1))
    assert client.chat().status == 200


def test_a_spent_budget_ends_a_run_between_its_tool_rounds(
    new_client, upstream, new_upstream, priced
):
    Tool.objects.create(name="look", description="Looks.", url=new_upstream().url)
    upstream.script = lambda body: Say(tool_calls=[call("look", page=len(upstream.seen))])
    answer = new_client(monthly_budget=0.2).chat(server_tools=["look"])
    assert (answer.status, len(upstream.seen)) == (429, 2)
    assert answer.headers["x-should-retry"] == "false"


def test_a_queued_run_fails_if_the_budget_is_spent_before_its_turn(
    new_client, upstream, priced, new_worker
):
    client = new_client(monthly_budget=0.1)
    client.post("/v1/responses", json={"model": "scripted", "input": "Hi.", "background": True})
    client.chat()
    new_worker()
    run = eventually(Run.objects.filter(status="failed").first)
    assert "monthly_budget" in run.error and len(upstream.seen) == 1


def test_every_way_to_reach_a_model_counts_against_one_limit(new_client, upstream):
    client = new_client(requests_per_minute=5)
    run_id = client.chat().run_id
    upstream.script = lambda body: Say("Yes.") if "messages" in body else Raw({"data": []})
    asked = {"model": "scripted", "input": "Hi."}
    ways = [
        ("/v1/responses", asked),
        ("/v1/responses", asked | {"background": True}),
        ("/v1/embeddings", asked),
        (f"/api/runs/{run_id}/fork/", {"position": 0}),
    ]
    assert all(client.post(path, json=body).is_success for path, body in ways)
    for path, body in ways:
        refusal = client.post(path, json=body)
        assert refusal.status_code == 429 and "Retry-After" in refusal.headers, path


def test_a_stream_that_its_client_leaves_is_still_charged(new_client, upstream, priced):
    client = new_client(monthly_budget=0.001)
    upstream.will(Say("word " * 500, pause=0.02))
    with client.sdk().chat.completions.create(
        model="scripted", messages=[{"role": "user", "content": "Go on."}], stream=True
    ) as chunks:
        next(chunk for chunk in chunks if chunk.choices[0].delta.content)
    eventually(KeyUsage.objects.exists)
    assert client.chat().status == 429


def test_a_key_without_limits_costs_no_query_and_no_row(sotto, monkeypatch):
    monkeypatch.delattr(limits, "database")
    assert sotto.chat().status == 200 and not KeyUsage.objects.exists()


def test_a_key_that_hides_reasoning_gets_none_in_a_reply_or_a_trace(new_client, sotto, stream):
    client = new_client(hide_reasoning=True)
    answer = client.chat(stream=stream)
    trace = f"/api/runs/{answer.run_id}/"
    assert answer.content == "The answer is four."
    assert "Let me see" not in answer.reasoning + str(answer.payloads) + client.get(trace).text
    assert "Let me see" in sotto.get(trace).text


def test_requests_are_counted_in_redis_and_in_the_database_while_it_is_down(
    new_client, redis_server, settings, monkeypatch
):
    monkeypatch.setattr(rates, "REDIS_REST_SECONDS", 0)
    monkeypatch.setattr(rates, "REDIS_TIMEOUT_SECONDS", 5)
    settings.REDIS_URL = redis_server.url
    for change, rows in ((lambda: None, 0), (redis_server.stop, 2), (redis_server.start, 2)):
        change()
        assert statuses(new_client(requests_per_minute=2), 3) == [200, 200, 429]
        assert AdmittedRequest.objects.count() == rows


def test_requests_leave_the_count_after_a_minute(new_client, settings):
    settings.REDIS_URL = ""
    client = new_client(requests_per_minute=2)
    assert statuses(client, 3) == [200, 200, 429]
    AdmittedRequest.objects.update(admitted_at=timezone.now() - limits.MINUTE)
    assert statuses(client, 3) == [200, 200, 429] and AdmittedRequest.objects.count() == 2


def test_a_request_refused_with_400_does_not_use_the_rate_limit(new_client):
    client = new_client(requests_per_minute=2)
    fork = f"/api/runs/{client.chat().run_id}/fork/"
    for slip in (
        {"skills": ["absent"]},
        {"server_tools": ["absent"]},
        {"n": 2, "thinking": {"samples": 2}},
    ):
        assert client.chat(**slip).status == 400
    assert client.post(fork, json={"position": 99}).status_code == 400
    assert statuses(client, 2) == [200, 429]


def test_refusals_are_counted_by_reason(new_client, sotto, admin_client, priced):
    client = new_client("shop", requests_per_minute=1, monthly_budget=0.1)
    assert client.chat(model="unpriced").status == 403
    assert statuses(client, 3) == [200, 429, 429]
    key = ApiKey.objects.get(name="shop")
    sotto.patch(f"/api/keys/{key.pk}/", json={"monthly_budget": 5})
    assert statuses(client, 3) == [429] * 3
    assert sotto.get(f"/api/keys/{key.pk}/").json()["refusals"] == {
        "requests_per_minute": 3,
        "tokens_per_minute": 0,
        "monthly_budget": 2,
        "model_not_priced": 1,
    }
    page = admin_client.get(f"/admin/sotto_app/apikey/{key.pk}/change/").text
    assert "Monthly budget: 2" in page and "Requests a minute: 3" in page


def test_limits_and_revocation_hold_across_processes(site, upstream):
    site.variables["UPSTREAM_BASE_URL"] = upstream.url
    first, second = site.serve("--no-worker"), site.serve("--no-worker")
    made = first.client.post("/api/keys/", json={"name": "k", "requests_per_minute": 2}).json()
    with Client(first.url, made["key"]) as one, Client(second.url, made["key"]) as other:
        eventually(lambda: other.get("/api/runs/").is_success)
        upstream.will(Say("Yes.", delay=0.1))
        with ThreadPoolExecutor(12) as pool:
            burst = pool.map(lambda client: client.chat().status, [one, other] * 6)
        assert sorted(burst) == [200] * 2 + [429] * 10
        first.client.delete(f"/api/keys/{made['id']}/")
        time.sleep(1)  # The promise is a second, however slow the machine.
        assert other.chat().status == 401
