import pytest
from django.apps import apps
from django.test import Client as Browser
from django.utils import timezone

from sotto_app.models import Replay, Reply
from sotto_app.services.operations import retention
from sotto_app.services.review import indexing
from tests.support.client import user
from tests.support.responses import respond, retrieve
from tests.support.runs import queue, reaches
from tests.support.tools import add_tool, results
from tests.support.upstream import Raw, Say, call, refuse

SECRET = "okapi"
REPLY = Say(f"<thinking>Hm, {SECRET}.</thinking>An {SECRET}.")


def tables_with_the_secret():
    indexing.catch_up()
    models = apps.get_app_config("sotto_app").get_models()
    return [each.__name__ for each in models if SECRET in str(list(each._base_manager.values()))]


def an_hour_passes():
    Replay.objects.update(expires_at=timezone.now())
    retention.delete_expired()


@pytest.fixture
def private(new_client, upstream):
    upstream.will(REPLY)
    return new_client(keep_no_text=True)


@pytest.fixture
def with_tool(sotto, private, upstream, new_upstream):
    """Registers the tool `look`, which the model calls once."""

    def add(**flags):
        tool = new_upstream()
        tool.will(Raw(f"found an {SECRET}".encode()))
        add_tool(sotto, tool, **flags)
        upstream.will(Say(tool_calls=[call("look", animal=SECRET)]), REPLY)

    return add


def test_an_ordinary_key_does_leave_text(sotto):
    sotto.chat(SECRET)
    assert "StoredMessage" in tables_with_the_secret()


def test_the_client_gets_its_reply_and_the_trace_only_figures(private, stream, admin_user):
    tools = [{"type": "function", "function": {"name": "own", "description": SECRET}}]
    answer = private.chat(SECRET, stream=stream, tools=tools, stop=[f"{SECRET}!"])
    assert answer.content == f"An {SECRET}."
    assert tables_with_the_secret() == []
    run = private.get(f"/api/runs/{answer.run_id}/").json()
    assert (run["status"], run["usage"]) == ("completed", answer.usage)
    assert [step["type"] for step in run["steps"]] == ["model_call", "thinking", "answer"]
    (browser := Browser()).force_login(admin_user)
    assert "keeps no text" in browser.get(f"/admin/sotto_app/run/{answer.run_id}/").text


def test_an_error_that_quotes_the_prompt_is_not_kept(private, upstream):
    upstream.will(refuse(f"Cannot discuss the {SECRET}."))
    assert SECRET in private.chat(SECRET).error["message"]
    assert tables_with_the_secret() == []


def test_tool_rounds_are_restored_for_an_hour(private, upstream, with_tool):
    with_tool()
    first = private.chat(SECRET, server_tools=["look"])
    assert tables_with_the_secret() == []
    history = [user(SECRET), first.message, user("Go on")]
    private.chat(history, server_tools=["look"])
    assert results(upstream.bodies[-1]) == [f"found an {SECRET}"]
    an_hour_passes()
    assert not Reply.objects.exists()
    assert private.chat(history, server_tools=["look"]).status == 200
    assert results(upstream.bodies[-1]) == []


def test_a_run_that_waits_for_approval_resumes_and_is_then_erased(
    sotto, private, with_tool, worker
):
    with_tool(needs_approval=True)
    run_id = private.chat(SECRET, server_tools=["look"]).run_id
    sotto.post(f"/api/runs/{run_id}/approve/", json={})
    reaches(run_id, "completed")
    assert tables_with_the_secret() == []


def test_a_cancelled_run_is_erased(private):
    private.post(f"/api/runs/{queue(private, SECRET)}/cancel/")
    assert tables_with_the_secret() == []


def test_a_background_response_can_be_collected_for_an_hour(private, worker):
    begun = respond(private, SECRET, instructions=SECRET, prompt_cache_key=SECRET, background=True)
    reaches(begun.run_id, "completed")
    assert tables_with_the_secret() == []
    assert retrieve(private, begun.id).text == f"An {SECRET}."
    assert retrieve(private, begun.id, stream=True).text == f"An {SECRET}."
    an_hour_passes()
    assert retrieve(private, begun.id).status == 404


def test_a_repeated_request_gets_the_first_reply(private, upstream):
    private.headers["Idempotency-Key"] = "once"
    assert [respond(private, SECRET).text for _ in range(2)] == [f"An {SECRET}."] * 2
    assert tables_with_the_secret() == []
    an_hour_passes()
    assert respond(private, SECRET).status == 410
    assert len(upstream.seen) == 1


def test_a_response_cannot_be_continued_by_its_id(private):
    first = respond(private, SECRET)
    assert first.body["store"] is False
    refused = respond(private, "Go on", previous_response_id=first.id)
    assert (refused.status, refused.error["param"]) == (400, "previous_response_id")
    assert "keeps no text" in refused.error["message"]
