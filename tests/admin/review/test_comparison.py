import json
import re

import pytest
from django.core.management import call_command
from hypothesis import given
from hypothesis import strategies as st

from sotto_app.models import Model
from sotto_app.services.review.comparison import mark_differences
from tests.support.runs import reaches, steps
from tests.support.tools import add_tool
from tests.support.upstream import Say, call

RUNS = "/admin/sotto_app/run/"
TEXTS = st.text("ab \n.", max_size=30)


def compare(reviewer, left, right):
    return reviewer.get(f"{RUNS}{left}/compare/", {"with": right}).text


@pytest.mark.parametrize("count", [1100, 60_000])
def test_long_answers_are_marked_only_where_they_differ(sotto, reviewer, upstream, count):
    middle = " ".join(f"w{number % 700}" for number in range(count))
    upstream.will(Say(f"Yes {middle} always"), Say(f"No {middle} never"))
    page = compare(reviewer, sotto.chat().run_id, sotto.chat().run_id)
    assert re.findall("<mark>(.*?)</mark>", page) == ["Yes", "always", "No", "never"]


def export(tmp_path, format):
    call_command("runs", "export", str(tmp_path / "out"), "--format", format)
    return [json.loads(line) for line in (tmp_path / "out").read_text().splitlines()]


def test_an_edited_approval_is_compared_and_exported_as_it_ran(
    sotto, reviewer, upstream, new_upstream, worker, tmp_path
):
    add_tool(sotto, new_upstream(), "pay", needs_approval=True)
    runs = []
    for amount in (900, 90):
        upstream.will(Say(tool_calls=[call("pay", amount=900)]), Say("Paid."))
        runs.append(run := sotto.chat(server_tools=["pay"]).run_id)
        decision = {"decision": "approve", "position": 1, "arguments": f'{{"amount": {amount}}}'}
        reviewer.post(f"{RUNS}{run}/decide/", decision)
        reaches(run, "completed")
    assert re.findall("<mark>(\\d+)</mark>", compare(reviewer, *runs)) == ["900", "90"]
    called = [chat["messages"][1]["tool_calls"][0] for chat in export(tmp_path, "chat")]
    assert [json.loads(each["function"]["arguments"])["amount"] for each in called] == [90, 900]


@pytest.mark.parametrize("effort_field", ["", "level"])
def test_a_setting_differs_only_if_it_changed_the_request(
    sotto, reviewer, upstream, tmp_path, effort_field
):
    profile = {"strategy": "visible_native", "effort_field": effort_field, "refused": ["seed"]}
    Model.objects.create(name="native", profile=profile)
    low = sotto.chat(model="native", reasoning_effort="low", top_p=0.5).run_id
    high = sotto.chat(model="native", reasoning_effort="high", top_p=0.5, seed=1).run_id
    has_effect = upstream.bodies[0] != upstream.bodies[1]
    assert has_effect == bool(effort_field)
    verdict = "They differ in: effort." if has_effect else "went the same way"
    assert verdict in compare(reviewer, low, high)
    assert ("Effort had no effect" in reviewer.get(f"{RUNS}{high}/fork/").text) != has_effect
    trace = export(tmp_path, "jsonl")[0]
    assert trace["parameters"] == {"top_p": 0.5}
    assert trace["thinking"]["effort"] == ("high" if has_effect else None)


def test_a_fork_marks_the_steps_that_it_kept(sotto, reviewer, upstream, worker):
    upstream.will(Say("<thinking>Hm.</thinking>Four."))
    fork = sotto.post(f"/api/runs/{sotto.chat().run_id}/fork/", json={"position": 2}).json()["id"]
    reaches(fork, "completed")
    assert len(steps(fork)) > 2
    assert reviewer.get(f"{RUNS}{fork}/").text.count("Kept from the original") == 2


@given(TEXTS, TEXTS)
def test_marked_pieces_make_up_each_text_and_the_rest_is_shared(left, right):
    sides = mark_differences(left, right)
    assert ["".join(piece.text for piece in side) for side in sides] == [left, right]
    old, new = ([piece.text for piece in side if not piece.differs] for side in sides)
    assert old == new
