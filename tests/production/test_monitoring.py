import json
import logging
import sys

import pytest
from django.core.management import CommandError, call_command
from django.db import OperationalError
from prometheus_client.parser import text_string_to_metric_families

from sotto_app.services.platform import database, metrics
from sotto_site.logs import Formatter
from tests.support.environment import eventually
from tests.support.upstream import PROMPT_TOKENS, Say, refuse


def scrape(client):
    response = client.get("/metrics", headers={"Accept": "text/plain"})
    families = text_string_to_metric_families(response.text)
    samples = (sample for family in families for sample in family.samples)
    return {(each.name, *sorted(each.labels.values())): each.value for each in samples}


def test_metrics_count_runs_tokens_and_durations(sotto, upstream, stream):
    upstream.will(Say("It is four."))
    for _ in range(3):
        sotto.chat(model="counted", stream=stream)
    seen = scrape(sotto)
    assert seen["sotto_runs_total", "completed", "counted"] == 3
    assert seen["sotto_tokens_total", "counted", "prompt"] == 3 * PROMPT_TOKENS
    assert seen["sotto_run_duration_seconds_bucket", "+Inf", "counted"] == 3
    assert seen["sotto_unfinished_runs", "running"] == 0


def test_a_model_name_that_no_upstream_serves_is_no_label(sotto, upstream):
    upstream.will(refuse("No such model.", 404))
    sotto.chat(model="made-up")
    seen = scrape(sotto)
    assert not any("made-up" in series for series in seen)
    assert seen["sotto_upstream_errors_total", "(default)", "404"] == 1
    assert seen["sotto_requests_total", "404"] >= 1


def test_counts_survive_a_time_when_they_cannot_be_stored(transactional_db, monkeypatch):
    def fail(*arguments):
        raise OperationalError

    with monkeypatch.context() as patch:
        patch.setattr(database, "insert_rows", fail)
        metrics.add_totals([(("requests", "418"), 2)])
        metrics.flush_totals()
    assert metrics.read_totals()["requests", "418"] == 2


def test_without_its_broker_sotto_is_ready_but_degraded(sotto, settings, redis_server):
    settings.REDIS_URL = redis_server.url
    healthy = {"ok": True, "degraded": False, "database": True, "broker": True}
    assert sotto.get("/ready").json() == healthy
    redis_server.stop()
    reply = sotto.get("/ready")
    assert (reply.status_code, reply.json()) == (200, healthy | {"degraded": True, "broker": False})
    assert sotto.get("/health").status_code == sotto.chat().status == 200
    redis_server.start()
    eventually(lambda: sotto.get("/ready").json() == healthy)


@pytest.mark.parametrize("as_json", [True, False])
def test_a_log_line_holds_neither_an_exceptions_text_nor_a_secret(as_json):
    prompt, secret = "a private " + "prompt", "sk-0123456789"
    try:
        raise ValueError(prompt)
    except ValueError as error:
        details = ("%s failed: %r", (secret, error), sys.exc_info())
    record = logging.LogRecord("sotto_app", logging.ERROR, "", 0, *details)
    record.run_id = "run-1"
    line = Formatter(as_json, [secret]).format(record)
    assert prompt not in line
    assert secret not in line
    assert all(part in line for part in ("ValueError", "test_monitoring.py", "run-1"))
    assert not as_json or json.loads(line)["run_id"] == "run-1"


def test_a_workers_health_check_fails_while_none_runs(db):
    with pytest.raises(CommandError, match="No worker"):
        call_command("worker", "--check")
