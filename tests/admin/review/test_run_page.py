import html
import json
import re

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from sotto_app.core.steps import ToolCallStep, ToolResultStep
from sotto_app.models import Rating, Run
from sotto_app.services.operations import retention
from sotto_app.services.traces import storage
from sotto_app.services.traces.storage import Change
from sotto_app.templatetags.sotto import markdown
from tests.support.client import user
from tests.support.runs import planned, queue, steps
from tests.support.tools import add_tool
from tests.support.upstream import UPSTREAM_KEY, Fingerprinted, Say, call, refuse

RUNS = "/admin/sotto_app/run/"


def rebuilt_requests(reviewer, run_id):
    links = re.findall(r'href="([^"]+/request/)"', reviewer.get(f"{RUNS}{run_id}/").text)
    pages = [reviewer.get(link).text for link in links]
    assert not any(UPSTREAM_KEY in page for page in pages)
    return [
        json.loads(html.unescape(re.search(r'id="text">(.*?)</code>', p, re.S)[1])) for p in pages
    ]


def test_a_run_reads_as_a_timeline(sotto, reviewer, upstream, new_upstream):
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
    assert re.search(r"<h2>look</h2>\s*<span[^>]*>[\d.]+ m?s<", page)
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


def test_requests_are_rebuilt_where_a_reply_led_to_a_prefill(sotto, reviewer, upstream):
    upstream.will(Fingerprinted("Five."), refuse("Busy.", 503), Say("Two twos."), Say("Four."))
    assert rebuilt_requests(reviewer, sotto.chat().run_id) == upstream.bodies
    assert len(upstream.bodies) == 4


def test_a_request_that_cannot_be_confirmed_is_not_shown_as_sent(
    sotto, reviewer, upstream, new_upstream
):
    add_tool(sotto, new_upstream())
    upstream.will(Say(tool_calls=[call("look")]), Say("Found."))
    first = sotto.chat("Go", server_tools=["look"])
    second = sotto.chat([user("Go"), first.message, user("More")], server_tools=["look"]).run_id
    assert rebuilt_requests(reviewer, second) == upstream.bodies[-1:]
    retention.delete_runs(Run.objects.filter(id=first.run_id))
    page = reviewer.get(f"{RUNS}{second}/steps/0/request/").text
    assert "no longer stored whole" in page and 'id="text"' not in page


def test_a_clients_tool_result_shows_its_call(sotto, reviewer):
    asked = {"role": "assistant", "tool_calls": [call("get_weather", "c", city="Paris")]}
    result = {"role": "tool", "tool_call_id": "c", "content": "Sunny"}
    page = reviewer.get(f"{RUNS}{sotto.chat([user('Go'), asked, result]).run_id}/").text
    assert re.search("Result of the application.*get_weather.*Paris.*Sunny", page, re.S)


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


@pytest.mark.parametrize(
    "text",
    [
        "Define __init__ and _private_ in C:\\Users\\_me\\*.txt",
        'Send {"a": "say \\"hi\\"", "b": "&amp;"} and \\(x_1 * y_1\\), or $a^*b^*$',
        "Match src/**/*.py or **/*.js, *.c and *.h with f(*args, **kwargs), x**n + y**n",
        "Call handlers[name](event)",
        "[1]: https://example.com",
        "# add them\ndef add(a, b):\n    total = a + b\n\n    return total",
        '{\n  "a": [\n    1\n  ]\n}',
        "\\[\n- x_1 \\\\ y\n\\]",
        "server:\n  ports:\n  - 80",
        "@@ -1 +1 @@\n- old\n+ new",
    ],
)
def test_markdown_leaves_code_paths_json_and_formulas_as_they_are(text):
    assert html.unescape(re.sub("<[^>]*>", "", markdown(text))).strip() == text


def test_markdown_still_formats_prose():
    text = "# Plan\n\nDo **this**: costs $5 or *$6*.\n- one\n  - [two](https://example.com)\n\n"
    tags = re.findall(r"<(\w+)", markdown(text + "```\nx = f(1)\n```\n\n| a |\n|---|\n| 1 |"))
    assert tags[:12] == [
        "h1",
        "p",
        "strong",
        "em",
        "ul",
        "li",
        "ul",
        "li",
        "a",
        "pre",
        "code",
        "table",
    ]


def test_any_text_has_its_exact_form_a_click_away(sotto, reviewer, upstream):
    upstream.will(Say("<thinking>*Hm*</thinking>**Four**"))
    page = reviewer.get(f"{RUNS}{sotto.chat('**Two** and two?').run_id}/").text
    links = re.findall(r'href="([^"]+)">Exact text', page)
    texts = [
        re.search(r'id="text">(.*?)</code>', reviewer.get(link).text, re.S)[1] for link in links
    ]
    assert texts == ["**Two** and two?", "*Hm*", "**Four**"]


def test_a_long_run_costs_no_more_queries_and_a_bounded_page(sotto, reviewer):
    short, run, long = planned(sotto), planned(sotto), "word " * 4000
    steps = []
    for n in range(500):
        steps.append(ToolCallStep(text="{}", name="look", call_id=f"c{n}"))
        steps.append(ToolResultStep(text=long, name="look", call_id=f"c{n}", failed=False))
    storage.write([Change(short, steps[:2], status="completed")])
    storage.write([Change(run, steps, status="completed")])
    counts = []
    for shown in (short, short, run):  # The first page fills the caches.
        with CaptureQueriesContext(connection) as queries:
            page = reviewer.get(f"{RUNS}{shown.id}/").text
        # A cache checks its revision by the clock, whatever the page.
        counts.append(sum("sotto_app_revision" not in query["sql"] for query in queries))
    assert counts[2] <= counts[1]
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
    assert (step.approved, step.arguments, step.by) == (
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
    reviewer.post(rate, {"score": "", "note": ""})
    assert not Rating.objects.exists()


def test_not_even_a_superuser_can_edit_a_run(sotto, admin_client):
    run = sotto.chat().run_id
    before = sotto.get(f"/api/runs/{run}/").json()
    for page in ("", "change/", "delete/", "steps/2/"):
        form = {"status": "failed", "text": "Five.", "post": "yes"}
        admin_client.post(f"{RUNS}{run}/{page}", form, headers={"Host": "localhost"})
    assert sotto.patch(f"/api/runs/{run}/", json={"status": "failed"}).status_code == 405
    assert sotto.get(f"/api/runs/{run}/").json() == before
