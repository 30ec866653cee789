"""The upstream bills a call whose result Sotto never stores, so the key is charged for it too."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import OperationalError

from sotto_app.models import KeyUsage, Model, Run
from sotto_app.services.traces import storage
from tests.support.environment import eventually
from tests.support.runs import expire_lease, queue, reaches, steps
from tests.support.tools import add_tool
from tests.support.upstream import PROMPT_TOKENS, Raw, Say, call

QUESTION = "word " * 1000


@pytest.fixture(autouse=True)
def a_dollar_for_a_prompt_token(server):
    Model.objects.create(name="scripted", input_price=10**6, output_price=0)


def read_charges(run):
    """Return whether each call was estimated, once the run and its key agree on their sum."""
    calls = steps(run.id, "model_call")
    assert run.cost == KeyUsage.objects.get().cost == sum(each.cost for each in calls)
    assert all(1000 <= each.cost < 1300 for each in calls if each.estimated)
    return [each.estimated for each in calls]


@pytest.mark.parametrize("fate", ["dies", "stops"])
def test_a_call_that_is_lost_with_its_worker_is_charged(sotto, upstream, hold, new_worker, fate):
    upstream.will(Say("Never.", hold=hold), Say("Done."))
    run_id, first = queue(sotto, QUESTION), new_worker()
    eventually(lambda: upstream.open)
    if fate == "dies":
        expire_lease(run_id)
    else:
        first.stop()
    new_worker()
    run = reaches(run_id, "completed")
    assert [step.text for step in steps(run_id, "answer")] == ["Done."]
    assert read_charges(run) == [True, False]


def test_a_call_that_is_lost_with_its_web_process_is_charged(sotto, upstream, hold):
    upstream.will(Say("Never.", hold=hold))
    with ThreadPoolExecutor() as pool:
        pool.submit(sotto.chat, QUESTION, skills=[])
        try:
            expire_lease(eventually(Run.objects.first).id)
        finally:
            hold.set()
    assert read_charges(reaches(Run.objects.get().id, "failed")) == [True]


def test_a_worker_that_dies_in_a_tool_costs_no_model_call(sotto, upstream, tool, hold, worker):
    add_tool(sotto, tool)
    tool.will(Raw(b"late", hold=hold))
    upstream.will(Say(tool_calls=[call("look")]), Say("Done."))
    run_id = queue(sotto, server_tools=["look"])
    eventually(lambda: tool.open)
    expire_lease(run_id)
    assert read_charges(reaches(run_id, "completed")) == [False, False]


def test_a_reply_that_met_an_outage_is_stored_and_charged_after_it(sotto, monkeypatch, stream):
    def refuse(changes):
        raise OperationalError("connection refused")

    with monkeypatch.context() as outage:
        outage.setattr(storage, "write", refuse)
        sotto.chat(stream=stream)
    run = eventually(Run.objects.filter(status="failed").first)
    assert (read_charges(run), run.cost) == ([False], PROMPT_TOKENS)
