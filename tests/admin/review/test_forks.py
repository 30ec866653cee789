import json

import pytest

from sotto_app.models import Run
from sotto_app.services.runs.approvals import decide_call
from tests.support.client import user
from tests.support.runs import reaches
from tests.support.tools import add_tool, results
from tests.support.upstream import Raw, Say, call, refuse

pytestmark = pytest.mark.usefixtures("worker")


def ask_fork(client, run_id, position=0, **overrides):
    body = json.dumps({"position": position, **overrides})
    headers = {"Content-Type": "application/json"}
    return client.post(f"/api/runs/{run_id}/fork/", content=body, headers=headers)


def fork(client, run_id, position=0, until="completed", **overrides):
    response = ask_fork(client, run_id, position, **overrides)
    assert response.status_code == 201, response.text
    reaches(response.json()["id"], until)
    return client.get(f"/api/runs/{response.json()['id']}/").json()


def calls_then_answers(**arguments):
    return lambda body: (
        Say("Done.") if results(body) else Say(tool_calls=[call("look", **arguments)])
    )


@pytest.fixture
def tool(new_upstream):
    server = new_upstream()
    server.will(Raw(b"first"), Raw(b"second"))
    return server


def test_a_fork_keeps_the_steps_below_its_position_and_pays_for_the_rest(sotto, upstream):
    parent = sotto.chat().run_id
    before = sotto.get(f"/api/runs/{parent}/").json()
    upstream.will(Say("Five."))
    forked = fork(sotto, parent, 2, model="other")
    assert [step["text"] for step in forked["steps"]] == ["", "Let me see.", "", "Five."]
    assert (upstream.bodies[1]["model"], forked["usage"]["total_tokens"]) == ("other", 21)
    assert "Let me see." in str(upstream.bodies[1])
    assert sotto.get(f"/api/runs/{parent}/").json() == before


def test_an_unchanged_fork_sends_what_its_parent_sent(sotto, upstream, tool):
    add_tool(sotto, tool)
    upstream.will(Say(tool_calls=[call("look")]), Say("Found."))
    first = sotto.chat("Look.", server_tools=["look"])
    history = [user("Look."), first.message, user("And now?")]
    fork(sotto, sotto.chat(history, server_tools=["look"], temperature=0.5).run_id)
    assert upstream.bodies[-1] == upstream.bodies[-2]
    assert results(upstream.bodies[-1]) == ["first"]


def test_a_fork_takes_another_effort_and_message(sotto, upstream):
    fork(sotto, sotto.chat(thinking={"enabled": False}).run_id, effort="high", message="Why\0?")
    system, asked = upstream.bodies[1]["messages"]
    assert ("thorough" in system["content"], asked) == (True, user("Why\0?"))


def test_a_fork_keeps_its_parents_skill_version_unless_it_names_another(sotto, upstream):
    skill = {"name": "sums", "description": "Adding up.", "body": "Old words."}
    sotto.post("/api/skills/", json=skill)
    parent = sotto.chat(skills=["sums"]).run_id
    sotto.patch("/api/skills/sums/", json={"body": "New words."})
    assert fork(sotto, parent)["skills"] == [{"name": "sums", "version": 1}]
    assert fork(sotto, parent, skills=["sums@2"])["skills"] == [{"name": "sums", "version": 2}]
    assert fork(sotto, parent, skills=[])["skills"] == []
    assert ["New words." in str(body) for body in upstream.bodies] == [False, False, True, False]


def test_no_fork_from_any_step_calls_a_tool_again(sotto, upstream, tool):
    add_tool(sotto, tool)
    upstream.script = calls_then_answers(at=1)
    parent = sotto.chat(server_tools=["look"]).run_id
    for position in range(Run.objects.get().steps.count() + 1):
        forked = fork(sotto, parent, position)
        assert [step["result"] for step in forked["steps"] if "result" in step] == ["first"]
    fork(sotto, forked["id"])
    assert len(tool.seen) == 1


def test_a_new_call_that_can_write_waits_for_approval(sotto, upstream, tool):
    add_tool(sotto, tool)
    upstream.script = calls_then_answers(at=1)
    parent = sotto.chat(server_tools=["look"]).run_id
    upstream.script = calls_then_answers(at=2)
    forked = fork(sotto, parent, until="awaiting_approval")
    assert len(tool.seen) == 1
    decide_call(forked["id"], None, approved=True, by="Ada")
    reaches(forked["id"], "completed")
    assert [seen.body for seen in tool.seen] == [{"at": 1}, {"at": 2}]


def test_a_new_call_that_only_reads_is_made_at_once(sotto, upstream, tool):
    add_tool(sotto, tool, read_only=True)
    upstream.script = calls_then_answers(at=1)
    parent = sotto.chat(server_tools=["look"]).run_id
    upstream.script = calls_then_answers(at=2)
    fork(sotto, parent)
    assert results(upstream.bodies[-1]) == ["second"]


def test_a_fork_past_a_call_to_a_deleted_tool_is_refused(sotto, upstream, tool):
    add_tool(sotto, tool)
    upstream.script = calls_then_answers()
    parent = sotto.chat(server_tools=["look"]).run_id
    assert sotto.delete("/api/tools/look/").is_success
    refused = ask_fork(sotto, parent, 4)
    assert (refused.status_code, "earlier step" in refused.json()["detail"]) == (409, True)


def test_a_fork_from_the_end_of_a_failed_run_tries_again(sotto, upstream):
    upstream.will(refuse("No."), Say("Yes."))
    assert fork(sotto, sotto.chat().run_id, 1)["steps"][-1]["text"] == "Yes."


def test_an_ordinary_key_forks_only_its_own_runs(sotto, new_client):
    client = new_client()
    assert ask_fork(client, sotto.chat().run_id).status_code == 404
    assert fork(client, client.chat().run_id)["status"] == "completed"


def test_a_fork_is_held_to_its_keys_limits(new_client):
    client = new_client(allowed_models=["scripted"], requests_per_minute=1)
    parent = client.chat().run_id
    assert ask_fork(client, parent, model="dear").status_code == 403
    refused = ask_fork(client, parent)
    assert (refused.status_code, "Retry-After" in refused.headers) == (429, True)


def test_a_key_that_may_not_see_reasoning_sees_none_in_a_fork(new_client):
    client = new_client(hide_reasoning=True)
    assert "Let me see" not in ask_fork(client, client.chat().run_id, 2).text


def test_a_run_that_keeps_no_text_is_not_copied_even_while_it_has_some(
    sotto, new_client, upstream, tool
):
    add_tool(sotto, tool, needs_approval=True)
    upstream.script = calls_then_answers()
    paused = new_client(keep_no_text=True).chat(server_tools=["look"]).run_id
    assert ask_fork(sotto, paused).status_code == 409


def test_a_bad_fork_is_refused_by_its_field_and_stores_nothing(sotto):
    parent = sotto.chat().run_id
    for name, value in [
        *(("position", each) for each in (None, -1, 4, "1", True, 10**30)),
        ("model", ""),
        ("effort", "huge"),
        ("thinking", {"samples": 0}),
        ("skills", "sums"),
        ("message", 3),
        ("messages", []),
        ("modle", "other"),
    ]:
        refused = ask_fork(sotto, parent, **{name: value})
        assert (refused.status_code, name in refused.json()["detail"]) == (400, True), value
    assert sotto.post(f"/api/runs/{parent}/fork/", json=[]).status_code == 400
    assert Run.objects.count() == 1
