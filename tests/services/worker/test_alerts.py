from datetime import timedelta
from uuid import uuid4

import pytest
from django.utils import timezone

from sotto_app.models import Alert, JudgeScore, Model, Run, Team
from sotto_app.services.worker import alerts
from tests.support.environment import eventually
from tests.support.judges import add_judge
from tests.support.runs import reaches
from tests.support.tools import add_tool
from tests.support.upstream import PROMPT_TOKENS, Raw, Say, call, refuse

SECRET = "whsec_" + "abcd" * 8


@pytest.fixture
def receiver(server, new_upstream, settings):
    receiver = new_upstream()
    receiver.will(Raw({}))
    settings.SOTTO_ALLOWED_NETWORKS = ["127.0.0.1"]
    settings.SOTTO_ALERT_WEBHOOK_URL = receiver.url
    return receiver


@pytest.fixture
def check(receiver, new_worker):
    """Return a function that checks for alerts, and returns the types of all that have arrived."""
    new_worker()

    def check():
        alerts.raise_alerts()
        eventually(lambda: not Alert.objects.exclude(due_at=None).exists())
        return [body["type"] for body in receiver.bodies]

    return check


@pytest.mark.parametrize("payer", ["key", "team"])
def test_a_budget_alerts_once_at_80_percent_and_once_when_spent(new_client, receiver, check, payer):
    Model.objects.create(name="scripted", input_price=1e6 / PROMPT_TOKENS, output_price=0)
    if payer == "key":
        client = new_client("<!channel>", monthly_budget=2.5)
    else:
        client = new_client(team=Team.objects.create(name="<!channel>", monthly_budget=2.5))
    client.chat()
    assert check() == []
    client.chat()
    assert check() == check() == ["budget.warning"]
    client.chat()
    assert check() == check() == ["budget.warning", "budget.spent"]
    text = f"The {payer} “&lt;!channel&gt;” has spent $2.00 of its $2.50 for this month."
    assert receiver.bodies[0]["text"] == text


def test_a_failing_upstream_alerts_once_and_again_after_a_quiet_hour(
    sotto, upstream, receiver, check, monkeypatch
):
    upstream.will(refuse("A private reason.", 400))
    for _ in range(3):
        sotto.chat()
    upstream.will(refuse("A private reason.", 429, code="insufficient_quota"))
    sotto.chat(), sotto.chat()
    assert check() == []
    sotto.chat()
    assert check() == ["upstream.failing"]
    assert "private" not in str(receiver.bodies)

    long_ago = timezone.now() - timedelta(hours=2)
    Alert.objects.update(seen_at=long_ago)
    assert check() == check() == ["upstream.failing"]
    Alert.objects.update(seen_at=long_ago)
    with monkeypatch.context() as later:
        later.setattr(alerts, "FAILURE_WINDOW_SECONDS", 0)
        check()
    assert check() == ["upstream.failing"] * 2


def test_an_upstream_that_mostly_answers_is_not_failing(sotto, upstream, check):
    upstream.will(*[refuse("Spent.", 429, code="insufficient_quota")] * 3, Say("Yes."))
    for _ in range(6):
        sotto.chat()
    assert check() == []


def test_workers_send_one_signed_alert_for_each_pause(
    sotto, upstream, new_upstream, receiver, new_worker, settings, monkeypatch
):
    settings.SOTTO_ALERT_WEBHOOK_SECRET, settings.SOTTO_PUBLIC_URL = SECRET, "https://example.com"
    monkeypatch.setattr(alerts, "CHECK_SECONDS", 0.05)
    receiver.will(Raw({}, status=500), Raw({}))
    add_tool(sotto, new_upstream(), needs_approval=True)
    upstream.will(*[Say(tool_calls=[call("look", id, word=f"private {id}")]) for id in "ab"])
    new_worker(), new_worker()

    run_id = sotto.chat(server_tools=["look"]).run_id
    eventually(Alert.objects.exclude(delivered_at=None).exists)
    sotto.post(f"/api/runs/{run_id}/reject/", json={}).raise_for_status()
    reaches(run_id, "awaiting_approval")
    eventually(lambda: Alert.objects.exclude(delivered_at=None).count() == 2)

    refused, first, second = (seen.headers["webhook-id"] for seen in receiver.seen)
    assert refused == first != second
    seen = receiver.seen[-1]
    sotto.sdk().webhooks.verify_signature(seen.raw, seen.headers, secret=SECRET)
    assert f"https://example.com/admin/sotto_app/run/{run_id}/" in receiver.bodies[-1]["text"]
    assert b"private" not in seen.raw


def test_a_judges_falling_scores_alert_once(sotto, receiver, check):
    template = Run.objects.filter(pk=sotto.chat().run_id).values()[0]
    judge = add_judge()

    def add(values, status="scored"):
        runs = Run.objects.bulk_create(Run(**template | {"id": uuid4()}) for _ in values)
        JudgeScore.objects.bulk_create(
            JudgeScore(judge=judge, judge_version=1, run=run, status=status, score=value)
            for run, value in zip(runs, values, strict=True)
        )

    add([4, 5] * 100)
    add([None] * 50, "failed")
    assert check() == []
    add([3, 4] * 25)
    assert check() == check() == ["judge.falling"]
    assert "latest 50 average 3.5, and the 200 before them 4.5" in receiver.bodies[0]["text"]

    add([4] * 40 + [5] * 5)  # It is still down, though by too little to raise an alert.
    Alert.objects.update(seen_at=timezone.now() - timedelta(hours=2))
    check()
    add([3, 4] * 25)
    assert check() == ["judge.falling"]
