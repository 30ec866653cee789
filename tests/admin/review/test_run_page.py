import html
import json
import re

import pytest

from sotto_app.admin.review import run_page
from sotto_app.core.steps import Step
from sotto_app.models import Rating, Run
from sotto_app.services.runs.storage import store
from sotto_app.services.runs.storage.change import Change
from sotto_app.templatetags.sotto import markdown
from tests.support.client import user
from tests.support.runs import planned, queue, steps
from tests.support.tools import add_tool
from tests.support.upstream import UPSTREAM_KEY, Say, call, refuse

RUNS = "/admin/sotto_app/run/"


def rebuilt_requests(reviewer, run_id):
    links = re.findall(r'href="([^"]+/request/)"', reviewer.get(f"{RUNS}{run_id}/").text)
    pages = [reviewer.get(link).text for link in links]
    assert not any(UPSTREAM_KEY in page for page in pages)
    return [
        json.loads(html.unescape(re.search(r'id="text">(.*?)</pre>', p, re.S)[1])) for p in pages
    ]


def test_a_run_reads_as_a_story(sotto, reviewer, upstream, new_upstream):
    sotto.post("/api/skills/", json={"name": "terse", "description": "Terse.", "body": "Be brief."})
    add_tool(sotto, tool := new_upstream())
    tool.will(Say("RESULT"))
    upstream.will(
        Say("<thinking>THOUGHT</thinking>", tool_calls=[call("look", at="ARG")]), Say("**END**")
    )
    run = sotto.chat("ASKED", skills=["terse"], server_tools=["look"]).run_id
    page = reviewer.get(f"{RUNS}{run}/").text.partition('id="run"')[2]
    parts = ["ASKED", "terse v1", "THOUGHT", "ARG", "RESULT", "<strong>END</strong>", "time went"]
    assert sorted(parts, key=page.index) == parts
    assert all(f'id="step-{at}"' in page for at in range(len(steps(run))))


def test_a_retry_and_cut_off_thinking_stand_out(sotto, reviewer, upstream):
    upstream.will(refuse("Busy.", 503), Say("one two three four"))
    run = sotto.chat(thinking={"budget_tokens": 2}).run_id
    alerts = re.search(r'id="alerts".*?</div>', reviewer.get(f"{RUNS}{run}/").text, re.S)[0]
    assert "tried again" in alerts and "Thinking was cut off" in alerts


@pytest.mark.parametrize(
    "fields",
    [
        {"server_tools": ["look"], "stream": True},
        {"server_tools": ["look"], "thinking": {"mode": "staged"}},
        {"thinking": {"samples": 3, "mode": "staged"}},
        {"n": 2, "temperature": 0.5},
    ],
)
def test_every_upstream_request_is_rebuilt_exactly(sotto, reviewer, upstream, new_upstream, fields):
    def script(body):
        if len(upstream.seen) == 2:
            return refuse("Busy.", 503)
        looks = "tools" in body and body.get("tool_choice") != "none" and len(upstream.seen) < 4
        calls = {"tool_calls": [call("look", f"c{len(upstream.seen)}")]} if looks else {}
        return Say(f"<thinking>Hm.</thinking>Reply {len(upstream.seen)}", **calls)

    add_tool(sotto, new_upstream())
    upstream.script = script
    run = sotto.chat("Is 2 < 3?", **fields).run_id
    assert sorted(map(json.dumps, rebuilt_requests(reviewer, run))) == sorted(
        map(json.dumps, upstream.bodies)
    )


def test_a_conversation_reads_as_one_thread(sotto, reviewer, upstream):
    upstream.will(Say("REPLY-1"), Say("REPLY-2"))
    first = sotto.chat("ASK-1")
    second = sotto.chat([user("ASK-1"), first.message, user("ASK-2")]).run_id
    assert "Turn 2 of 2" in reviewer.get(f"{RUNS}{second}/").text
    thread = reviewer.get(f"{RUNS}{second}/conversation/").text.partition("review-thread")[2]
    assert re.findall(r"[A-Z]+-\d", thread) == ["ASK-1", "REPLY-1", "ASK-2", "REPLY-2"]


def test_a_long_conversation_opens_at_the_runs_own_page(sotto, reviewer, monkeypatch):
    monkeypatch.setattr(run_page, "TURNS_A_PAGE", 1)
    first = sotto.chat("ASK-1")
    second = sotto.chat([user("ASK-1"), first.message, user("ASK-2")]).run_id
    for query, shown in [({}, second), ({"page": 1}, first.run_id)]:
        page = reviewer.get(f"{RUNS}{second}/conversation/", query).text
        assert re.findall(r'id="run-(.*?)"', page) == [shown]


def test_only_the_chosen_sample_is_shown_as_the_answer(sotto, reviewer, upstream):
    upstream.script = lambda body: Say("It is **four**.")
    run = sotto.chat(thinking={"samples": 2}).run_id
    titles = re.findall(r"<h2>([\w ]*[Aa]nswer)</h2>", reviewer.get(f"{RUNS}{run}/").text)
    assert titles == ["Candidate answer", "Candidate answer", "Answer"]
    assert ">It is four.<" in reviewer.get(RUNS).text


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("17*20+17*3", "17*20+17*3"),
        ("a*(b+c)*d, 2**3+x**2", "a*(b+c)*d, 2**3+x**2"),
        ("*so* **2*3*4**", "<em>so</em> <strong>2*3*4</strong>"),
    ],
)
def test_arithmetic_keeps_its_stars(text, shown):
    assert markdown(text) == f"<p>{shown}</p>\n"


def test_a_long_run_costs_no_more_queries_and_a_bounded_page(
    sotto, reviewer, django_assert_max_num_queries
):
    run, long = planned(sotto), "word " * 4000
    pairs = (
        (Step("tool_call", 0, "{}", "look", f"c{n}"), Step("tool_result", 0, long, "look", f"c{n}"))
        for n in range(500)
    )
    store.write([Change(run, [step for pair in pairs for step in pair], status="completed")])
    with django_assert_max_num_queries(20):
        page = reviewer.get(f"{RUNS}{run.id}/").text
    assert 'id="step-999"' in page and len(page) < 2_000_000
    assert long in reviewer.get(f"{RUNS}{run.id}/steps/999/").text


@pytest.mark.parametrize(
    ("form", "decided"),
    [
        ({"decision": "approve", "arguments": '{\r\n  "sum": 5\r\n}'}, (True, "")),
        ({"decision": "approve", "arguments": '{"sum": 1}'}, (True, '{"sum": 1}')),
        ({"decision": "reject", "arguments": "{", "note": "Too much."}, (False, "")),
    ],
)
def test_a_reviewer_decides_on_a_call(sotto, reviewer, upstream, new_upstream, form, decided):
    add_tool(sotto, new_upstream(), "pay", needs_approval=True)
    upstream.will(Say(tool_calls=[call("pay", sum=5)]))
    run = sotto.chat(server_tools=["pay"]).run_id
    assert run in reviewer.get("/admin/").text
    reviewer.post(f"{RUNS}{run}/decide/", form | {"position": 1})
    (step,) = steps(run, "approval")
    assert (step.data["approved"], step.data["arguments"], step.data["by"]) == (
        *decided,
        "Reviewer",
    )
    again = reviewer.post(f"{RUNS}{run}/decide/", form | {"position": 1}, follow=True)
    assert "decided on already" in again.text


def test_a_reviewer_cancels_a_run(sotto, reviewer):
    run = queue(sotto)
    assert "cancelled by Reviewer" in reviewer.post(f"{RUNS}{run}/cancel/", follow=True).text
    assert Run.objects.get().status == "cancelled"


def test_a_reviewer_has_one_rating_of_a_run_and_can_take_it_back(sotto, reviewer):
    rate = f"{RUNS}{sotto.chat().run_id}/rate/"
    reviewer.post(rate, {"score": 5})
    reviewer.post(rate, {"score": 2, "note": "Wrong\0."})
    assert reviewer.post(rate, {"score": 6}).status_code == 400
    assert list(Rating.objects.values_list("score", "note")) == [(2, "Wrong\ufffd.")]
    reviewer.post(rate)
    assert not Rating.objects.exists()


def test_not_even_a_superuser_can_edit_a_run(sotto, admin_client):
    run = sotto.chat().run_id
    before = sotto.get(f"/api/runs/{run}/").json()
    for page in ("", "change/", "delete/", "steps/2/"):
        form = {"status": "failed", "text": "Five.", "post": "yes"}
        admin_client.post(f"{RUNS}{run}/{page}", form, headers={"Host": "localhost"})
    assert sotto.patch(f"/api/runs/{run}/", json={"status": "failed"}).status_code == 405
    assert sotto.get(f"/api/runs/{run}/").json() == before
