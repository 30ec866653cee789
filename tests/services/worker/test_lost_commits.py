"""A COMMIT takes effect, but the connection breaks before the process hears so."""

import threading
from itertools import count

import pytest
from django.db import OperationalError
from django.db.backends.base.base import BaseDatabaseWrapper

from sotto_app.models import KeyUsage, Model, Run
from sotto_app.services.platform import metrics
from sotto_app.services.traces import storage
from tests.support.environment import eventually
from tests.support.runs import queue, reaches, steps
from tests.support.tools import add_tool, results
from tests.support.upstream import Say, call

ROUND = ["model_call", "tool_call", "tool_started", "tool_result", "model_call", "answer"]


@pytest.fixture
def lose(monkeypatch):
    """Lose the acknowledgements that `chosen` picks by their number in each of Sotto's threads."""

    def start(chosen):
        commit, local, lost = BaseDatabaseWrapper._commit, threading.local(), []

        def commit_unheard(connection):
            commit(connection)
            name = threading.current_thread().name
            if name.startswith(("sotto-writer", "sotto-database")):
                number = next(vars(local).setdefault("numbers", count()))
                if chosen(name, number):
                    lost.append(name)
                    raise OperationalError("server closed the connection unexpectedly")

        monkeypatch.setattr(BaseDatabaseWrapper, "_commit", commit_unheard)
        return lost

    return start


def every_first_attempt(thread, number):
    return number % 2 == 0


@pytest.fixture(autouse=True)
def priced_round(sotto, upstream, tool):
    Model.objects.create(name="scripted", input_price=1000, output_price=0)
    add_tool(sotto, tool)
    upstream.script = lambda body: Say("Done.") if results(body) else Say(tool_calls=[call("look")])


def assert_stored_and_charged_once(tool):
    run = Run.objects.get()
    assert (run.status, [step.type for step in steps(run.id)]) == ("completed", ROUND)
    assert len(tool.seen) == 1
    assert run.cost == KeyUsage.objects.get().cost == pytest.approx(0.04)


@pytest.mark.parametrize("headers", [{}, {"Idempotency-Key": "once"}], ids=["plain", "idempotent"])
def test_a_client_gets_its_reply(sotto, tool, lose, stream, headers):
    lost = lose(every_first_attempt)
    reply = sotto.sdk().chat.completions.create(
        model="scripted",
        messages=[{"role": "user", "content": "Go."}],
        stream=stream,
        extra_body={"server_tools": ["look"]},
        extra_headers=headers,
    )
    if stream:
        text = "".join(chunk.choices[0].delta.content or "" for chunk in reply if chunk.choices)
    else:
        text = reply.choices[0].message.content
    assert (text, bool(lost)) == ("Done.", True)
    assert_stored_and_charged_once(tool)


def test_a_background_run_is_queued_claimed_and_finished_once(sotto, tool, lose, new_worker):
    lose(every_first_attempt)
    body = {"model": "scripted", "input": "Go.", "server_tools": ["look"], "background": True}
    assert sotto.post("/v1/responses", json=body).status_code == 200
    new_worker()
    reaches(Run.objects.get().id, "completed")
    assert_stored_and_charged_once(tool)


@pytest.mark.parametrize("commit", range(3))
def test_a_worker_finds_its_write_stored_after_an_outage(
    sotto, tool, lose, new_worker, monkeypatch, commit
):
    def write_unless_down(changes):
        if lost and len(refused) < 4:
            refused.append(changes)
            raise OperationalError("connection refused")
        return write(changes)

    run_id, refused, write = queue(sotto, server_tools=["look"]), [], storage.write
    lost = lose(lambda thread, number: (thread, number) == ("sotto-writer", commit))
    monkeypatch.setattr(storage, "write", write_unless_down)
    new_worker()
    eventually(lambda: metrics.read_totals().get(("runs", "scripted", "completed")) == 1)
    assert (reaches(run_id, "completed").crashes, len(refused)) == (0, 4)
    assert_stored_and_charged_once(tool)


def test_a_cancelled_call_is_charged_once(sotto, upstream, hold, lose, worker):
    upstream.will(Say("Never.", hold=hold))
    run_id = queue(sotto)
    eventually(lambda: upstream.open)
    lose(every_first_attempt)
    sotto.post(f"/api/runs/{run_id}/cancel/")
    eventually(KeyUsage.objects.exists)
    worker.stop()
    (charged,) = steps(run_id, "model_call")
    assert KeyUsage.objects.get().cost == charged.cost
