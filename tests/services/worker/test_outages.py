import pytest

from sotto_app.core.errors import Problem
from sotto_app.core.steps import (
    ErrorStep,
    ModelCallStep,
    NoticeStep,
    ToolCallStep,
    ToolResultStep,
    Usage,
)
from sotto_app.services.worker import background_run
from tests.support.environment import eventually
from tests.support.runs import queue, reaches, steps
from tests.support.tools import add_tool
from tests.support.upstream import Say, call, refuse

CALLED = dict.fromkeys(("purpose", "upstream", "model", "provider", "finish"), "")
CALLED |= {"usage": Usage(), "started": 0}
DOWN = Problem("Down.", 503)


def waits(problem, worked=0):
    """Each wait of a run whose upstream never comes back."""
    round_ = [
        ModelCallStep(**CALLED, produced=1, seconds=worked),
        ToolCallStep(name="look", call_id="call"),
        ToolResultStep(name="look", failed=False, call_id="call"),
    ]
    trace = [*round_, ErrorStep.from_problem(problem)]
    while wait := background_run.plan_outage_wait(trace):
        trace += [wait, ErrorStep.from_problem(problem)]
    return [step.wait for step in trace if step.type == "notice"]


def test_a_run_goes_on_when_its_upstream_is_back(sotto, upstream, tool, worker, monkeypatch):
    monkeypatch.setattr(background_run, "FIRST_WAIT_SECONDS", 0.1)
    add_tool(sotto, tool)
    upstream.will(Say(tool_calls=[call("look")]), *[refuse("Down.", 503)] * 3, Say("Done."))
    run = reaches(queue(sotto, server_tools=["look"]), "completed")
    assert [step.kind for step in steps(run.id, "notice")] == ["waiting"]
    assert len(tool.seen) == 1


def test_a_waiting_run_is_handed_back_at_once(sotto, upstream, worker):
    upstream.will(refuse("Later.", 429, {"Retry-After": "600"}))
    run_id = queue(sotto)
    assert "waits 600 s" in eventually(lambda: steps(run_id, "notice"))[0].text
    worker.stop()
    assert reaches(run_id, "queued").crashes == 0


def test_the_more_work_is_at_stake_the_longer_a_run_waits():
    assert waits(DOWN) == [1, 2, 4]
    assert sum(waits(DOWN, worked=60)) == pytest.approx(600, abs=65)
    assert sum(waits(DOWN, worked=10**6)) == pytest.approx(2 * 3600, abs=60)


def test_a_fork_does_not_count_its_parents_waits():
    copied = NoticeStep(kind="waiting", wait=3600, copied=True)
    assert background_run.plan_outage_wait([copied, ErrorStep.from_problem(DOWN)]).wait == 1


@pytest.mark.parametrize(
    "problem",
    [
        Problem("No such model.", 404),
        Problem("Wrong key.", 502, code="upstream_key_refused"),
        Problem("Pay.", 429, code="insufficient_quota"),
        Problem("Tomorrow.", 429, retry_after="86400"),
    ],
)
def test_no_run_waits_for_a_failure_that_will_not_pass(problem):
    assert waits(problem, worked=3600) == []
