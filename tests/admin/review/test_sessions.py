import re

import pytest
from playwright.sync_api import expect

from sotto_app.admin.review import sessions as pages
from sotto_app.models import Model, Run, Session
from sotto_app.services.operations import retention
from sotto_app.services.review.timeline import show_message
from tests.support.client import user
from tests.support.upstream import Raw, Say, call, refuse

RUNS = "/admin/sotto_app/run/"
SESSIONS = "/admin/sessions/"
TOOLS = [{"type": "function", "function": {"name": "read"}}]
TOTALS = ("runs", "errors", "failed_tools", "repeated_calls", "cut_off_answers")


class Agent:
    """A client that runs its own tool, and sends its whole history with each request."""

    def __init__(self, client, upstream, session, task="TASK-1", **fields):
        self.client, self.upstream, self.session, self.fields = client, upstream, session, fields
        self.history = [{"role": "system", "content": "RULES-1"}, user(task)]

    def send(self, reply):
        self.client.headers["X-Sotto-Session"] = self.session
        self.upstream.will(reply)
        answer = self.client.chat(self.history, tools=TOOLS, **self.fields)
        self.run_id = answer.run_id
        if answer.status == 200:
            self.history.append(answer.message)

    def read(self, path, result, thought=""):
        self.send(Say(thought or None, tool_calls=[call("read", "same-id", path=path)]))
        self.history.append({"role": "tool", "tool_call_id": "same-id", "content": result})


@pytest.fixture
def listed(reviewer):
    def find(**query):
        return reviewer.get(SESSIONS, query).context["page"].sessions

    return find


def read_transcript(reviewer, run_id, **query):
    """Return the page's marked words, without the summaries that repeat them."""
    page = reviewer.get(f"{SESSIONS}{run_id}/", query).text.partition("review-transcript")[2]
    return re.findall(r"[A-Z]{3,}-\d", re.sub("<summary.*?</summary>", "", page))


@pytest.mark.parametrize(
    "header", ["X-Sotto-Session", "X-Claude-Code-Session-Id", "session-id", "x-session-id"]
)
def test_a_session_header_groups_runs_of_one_key(
    sotto, new_client, reviewer, found, listed, header
):
    alone, other = sotto.chat().run_id, new_client("other")
    sotto.headers[header] = other.headers[header] = "work"
    first, foreign, second = sotto.chat("ASK-1"), other.chat("ASK-2"), sotto.chat("ASK-3")
    assert sotto.get(f"/api/runs/{first.run_id}/").json()["session"] == "work"
    assert found(session="work") == [second.run_id, foreign.run_id, first.run_id]
    own = other.get("/api/runs/", params={"session": "work"}).json()["results"]
    assert [run["id"] for run in own] == [foreign.run_id]
    assert read_transcript(reviewer, first.run_id) == ["ASK-1", "ASK-3"]
    assert [session.runs for session in listed()] == [2, 1]
    assert found(session=alone) == [alone]


def test_a_session_id_that_is_too_long_is_refused(sotto):
    sotto.headers["X-Sotto-Session"] = "x" * 201
    assert sotto.chat().status == 400


def test_without_a_header_a_conversation_is_the_session(sotto, reviewer, upstream, listed):
    upstream.will(Say("REPLY-1"), Say("REPLY-2"))
    first = sotto.chat("ASK-1")
    assert listed() == []
    second = sotto.chat([user("ASK-1"), first.message, user("ASK-2")]).run_id
    assert sotto.get(f"/api/runs/{second}/").json()["session"] == first.run_id
    assert "Request 2 of 2" in reviewer.get(f"{RUNS}{second}/").text
    assert read_transcript(reviewer, second) == ["ASK-1", "REPLY-1", "ASK-2", "REPLY-2"]
    assert [session.runs for session in listed()] == [2]


def test_a_transcript_has_each_thing_once_and_in_order(sotto, reviewer, upstream, listed):
    sotto.post("/api/skills/", json={"name": "terse", "description": "Terse.", "body": "Brief."})
    task = "<system-reminder>STATUS-1</system-reminder>\nTASK-1"
    agent = Agent(sotto, upstream, "work", task, skills=["terse"])
    sotto.headers["X-Sotto-Session"] = "work"
    sotto.chat("Write a title.")
    agent.read("PATH-1", "Error: RESULT-1", "<thinking>THOUGHT-1</thinking>")
    agent.send(refuse("No."))
    agent.read("PATH-2", "RESULT-2")
    agent.history[0]["content"] += " It is now noon."  # Agents rewrite their history.
    agent.send(Say("ANSWER-1"))
    assert read_transcript(reviewer, agent.run_id) == [
        *("RULES-1", "STATUS-1", "TASK-1", "THOUGHT-1", "PATH-1", "RESULT-1"),
        *("PATH-2", "RESULT-2", "ANSWER-1"),
    ]
    response = reviewer.get(f"{SESSIONS}{agent.run_id}/")
    problems = [(each.number, each.text) for each in response.context["problems"]]
    assert problems == [(2, "read failed"), (3, "The request failed")]
    assert response.text.count("Side call: ") == 1
    assert [each.skills for each in response.context["exchanges"][1:4]] == [["terse@1"], [], []]
    (session,) = listed()
    assert [getattr(session, name) for name in TOTALS] == [5, 1, 1, 0, 0]
    assert session.run.summary == "TASK-1"


def test_a_long_session_pages_without_losing_a_result(sotto, reviewer, upstream, monkeypatch):
    monkeypatch.setattr(pages, "RUNS_PER_PAGE", 1)
    agent = Agent(sotto, upstream, "work")
    agent.read("PATH-1", "RESULT-1")
    agent.send(Say("ANSWER-1"))
    assert read_transcript(reviewer, agent.run_id) == ["PATH-1", "RESULT-1", "ANSWER-1"]
    assert read_transcript(reviewer, agent.run_id, page=1) == ["RULES-1", "TASK-1", "PATH-1"]


def test_the_list_flags_sorts_filters_and_pages(sotto, reviewer, upstream, listed, monkeypatch):
    Model.objects.create(name="priced", input_price=1000, output_price=0)
    looping, varied, cut = (Agent(sotto, upstream, name) for name in ("looping", "varied", "cut"))
    for path in "aaa":
        looping.read(path, "Nothing.")
    for path in "abab":
        varied.read(path, "Exit code 1")
    cut.fields = {"model": "priced"}
    cut.send(Say("It is", finish="length"))

    def names(**query):
        return [session.run.session for session in listed(**query)]

    assert names() == ["cut", "varied", "looping"]
    assert names(flag="repeated_calls") == ["looping"]
    assert names(flag="failed_tools") == names(min_runs=3.5) == ["varied"]
    assert names(flag="cut_off_answers") == names(min_cost=0.01) == ["cut"]
    assert names(order="runs") == names(order="tokens") == ["varied", "looping", "cut"]
    whole = {
        order: names(order=order) for order in ("last_active", "errors", "cache_percent", "cost")
    }
    monkeypatch.setattr(pages, "SESSIONS_PER_PAGE", 2)
    for order, expected in whole.items():
        cursor = reviewer.get(SESSIONS, {"order": order}).context["page"].cursor
        assert names(order=order) + names(order=order, after=cursor) == expected


def test_deleted_runs_leave_their_sessions_totals(sotto, upstream, listed):
    agent = Agent(sotto, upstream, "work")
    agent.read("a", "Fine.")
    agent.send(Say("Done."))
    assert listed()[0].runs == 2
    retention.delete_runs(Run.objects.exclude(id=agent.run_id))
    (session,) = listed()
    assert (session.runs, session.tokens) == (1, Run.objects.get().usage.total)
    retention.delete_runs(Run.objects.all())
    assert not Session.objects.exists()


def test_runs_without_text_have_their_pages(sotto, new_client, reviewer, upstream, listed):
    private = Agent(new_client(keep_no_text=True), upstream, "private")
    for _ in range(3):
        private.read("PATH-1", "RESULT-1")
    sotto.headers["X-Sotto-Session"] = "deleted"
    reply = sotto.post("/v1/responses", json={"model": "scripted", "input": "ASK-1"}).json()
    assert sotto.delete(f"/v1/responses/{reply['id']}").status_code == 200
    upstream.will(Raw({"data": [], "usage": {"prompt_tokens": 1, "total_tokens": 1}}))
    assert sotto.post("/v1/embeddings", json={"model": "scripted", "input": "a"}).status_code == 200
    assert [(each.runs, each.repeated_calls) for each in listed()] == [(1, 0), (3, 0)]
    for run in Run.objects.all():
        assert read_transcript(reviewer, run.id) == []
        for tail in ("", "steps/0/request/"):
            assert reviewer.get(f"{RUNS}{run.id}/{tail}").status_code == 200


@pytest.mark.parametrize(
    ("result", "failed"),
    [
        ("Error: no such file", True),
        ("Chunk ID: 1\nWall time: 0 seconds\nProcess exited with code 2\nOutput:", True),
        ('{"error": "timeout"}', True),
        ("Process exited with code 0", False),
        ('{"error": null, "exit_code": 0}', False),
        ("errors.py\nmain.py", False),
        ("1\traise ValueError('Error: bad')", False),
    ],
)
def test_a_clients_result_counts_as_failed_by_its_wording(result, failed):
    assert show_message({"role": "tool", "content": result}).failed == failed


def test_a_failed_call_in_a_long_session_is_one_click_away(sotto, server, admin_page, upstream):
    agent = Agent(sotto, upstream, "work")
    for number in range(40):
        agent.read(f"file{number}", "Error: MISSING" if number == 33 else "Fine.")
    admin_page.set_viewport_size({"width": 390, "height": 800})
    admin_page.goto(f"{server}{SESSIONS}")
    admin_page.click("[data-row]")
    admin_page.click("#problems a")
    expect(admin_page.locator("pre", has_text="MISSING")).to_be_in_viewport()
    assert admin_page.evaluate("document.documentElement.scrollWidth <= innerWidth")
