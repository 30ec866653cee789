import pytest

from sotto_app.models import Rating, Run
from tests.support.tools import add_tool
from tests.support.upstream import Say, call


def test_a_run_has_the_fixed_fields(sotto):
    run = sotto.get(f"/api/runs/{sotto.chat().run_id}/").json()
    assert (run["status"], run["strategy"], run["skills"]) == ("completed", "prompted", [])
    assert run["usage"]["total_tokens"] == 27
    assert [(step["position"], step["type"], step["text"]) for step in run["steps"]] == [
        (0, "model_call", ""),
        (1, "thinking", "Let me see."),
        (2, "answer", "The answer is four."),
    ]


def test_an_ordinary_key_sees_only_its_own_runs(sotto, new_client):
    client = new_client()
    own, other = client.chat().run_id, sotto.chat().run_id
    assert [run["id"] for run in client.get("/api/runs/").json()["results"]] == [own]
    assert client.get(f"/api/runs/{other}/").status_code == 404
    assert [run["id"] for run in sotto.get("/api/runs/").json()["results"]] == [other, own]


def test_an_ordinary_key_finds_no_other_run_by_any_filter(sotto, new_client):
    client, other = new_client(), sotto.chat(metadata={"a": "b"}).run_id
    for filters in ({"search": "four"}, {"search": other}, {"metadata": "a=b"}):
        assert client.get("/api/runs/", params=filters).json()["results"] == []
    key = sotto.get(f"/api/runs/{other}/").json()["key"]
    assert client.get("/api/runs/", params={"key": key}).status_code == 403
    assert client.post(f"/api/runs/{other}/feedback/", json={"score": 1}).status_code == 404


def test_a_key_that_hides_reasoning_reads_none(sotto, new_client, upstream, new_upstream):
    sotto.post("/api/skills/", json={"name": "odd", "description": "Odd.", "body": "SECRET"})
    add_tool(sotto, tool := new_upstream())
    tool.will(Say("SECRET"))
    signed = call("look") | {"extra_content": {"google": {"thought_signature": "SECRET"}}}
    details = [{"type": "reasoning.encrypted", "data": "SECRET"}]
    upstream.will(
        Say(reasoning="SECRET", reasoning_details=details, tool_calls=[signed]), Say("Hi.")
    )
    client = new_client(hide_reasoning=True)
    path = f"/api/runs/{client.chat(skills=['odd'], server_tools=['look']).run_id}/"
    assert sotto.get(path).text.count("SECRET") >= 4
    assert "Hi." in client.get(path).text
    assert "SECRET" not in client.get(path).text + client.get("/api/runs/").text
    assert client.get("/api/runs/", params={"search": "secret"}).status_code == 403


def test_a_users_later_feedback_replaces_their_earlier(new_client, admin_user):
    client = new_client()
    path = f"/api/runs/{client.chat(user='ann').run_id}/"
    Rating.objects.rate(Run.objects.get(), admin_user, {"score": 1, "note": "Between reviewers."})
    for feedback in ({"score": 1}, {"score": 5, "note": "Good."}, {"score": 3, "end_user": "bo"}):
        assert client.post(f"{path}feedback/", json=feedback).status_code == 201
    for bad in ({}, {"score": 0}, {"score": "high"}, {"note": "x" * 10_001}, []):
        assert client.post(f"{path}feedback/", json=bad).status_code == 400
    ratings = client.get(path).json()["ratings"]
    assert [(r["author"], r["score"], r["note"]) for r in ratings] == [
        ("ann", 5, "Good."),
        ("bo", 3, ""),
    ]


@pytest.mark.parametrize(
    ("route", "asked"),
    [
        ("chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}),
        ("responses", {"input": "Hi"}),
        ("messages", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 50}),
    ],
)
def test_the_id_of_a_reply_serves_as_its_runs_id(sotto, new_client, reviewer, route, asked):
    older = sotto.chat().run_id
    reply = sotto.post(f"/v1/{route}", json={"model": "scripted", **asked})
    id, run_id = reply.json()["id"], reply.headers["X-Sotto-Run-Id"]

    def list_runs(**query):
        return [run["id"] for run in sotto.get("/api/runs/", params=query).json()["results"]]

    assert sotto.get(f"/api/runs/{id}/").json()["id"] == run_id
    assert list_runs(search=id) == list_runs(conversation=id) == [run_id]
    assert list_runs(before=id) == [older]
    assert sotto.post(f"/api/runs/{id}/feedback/", json={"score": 5}).status_code == 201
    assert sotto.post(f"/api/runs/{id}/cancel/").json() == {"id": run_id, "status": "completed"}
    assert sotto.post(f"/api/runs/{id}/approve/", json={}).status_code == 409
    assert sotto.post(f"/api/runs/{id}/fork/", json={"position": 0}).status_code == 201
    assert run_id in reviewer.get(f"/admin/sotto_app/run/{id}/").text
    assert run_id in reviewer.get(f"/admin/sotto_app/run/{older}/compare/?with={id}").text
    assert new_client().post(f"/api/runs/{id}/feedback/", json={"score": 1}).status_code == 404
    for address in (f"{id}0/feedback/", f"{id}0/cancel/"):
        assert sotto.post(f"/api/runs/{address}", json={"score": 1}).status_code == 404
