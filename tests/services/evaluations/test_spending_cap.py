import threading

import pytest
from django.utils import timezone

from sotto_app.core.errors import RequestError
from sotto_app.models import Case, Evaluation, Model, Run
from sotto_app.services.evaluations.report import count_progress
from sotto_app.services.evaluations.trials import Design, combine_variants, start_evaluation
from sotto_app.services.runs.approvals import decide_call
from sotto_app.services.worker.evaluation import find_due
from tests.services.evaluations.test_running import cases, number_in, report
from tests.support.client import user
from tests.support.environment import eventually
from tests.support.tools import add_tool, results
from tests.support.upstream import Say, call

CALL = 0.02  # what the scripted upstream's 20 prompt tokens cost


@pytest.fixture(autouse=True)
def priced(server):
    for name in "ab":
        Model.objects.create(name=name, input_price=1000, output_price=0)


def begin(some_cases, cap, models="a", concurrency=8, judge="", **ways):
    variants = combine_variants(models, **ways)
    return start_evaluation(
        Design("test", some_cases, variants, judge=judge, concurrency=concurrency, spending_cap=cap)
    )


def test_runs_at_once_stop_at_the_cap_and_are_compared_on_the_same_cases(upstream, worker):
    upstream.script = lambda body: Say("yes")
    found = report(evaluation := begin(cases(20), 7 * CALL, "ab", concurrency=2), "capped")
    assert (len(upstream.seen), count_progress(evaluation)) == (7, (7, 40))
    assert [(score.passed, score.total) for score in found.scores] == [(3, 3), (3, 3)]
    assert found.notes[0] == "Spent: $0.14 of a cap of $0.14."
    assert found.notes[1].startswith("Not run: 17 of 20 cases")
    assert max(map(number_in, upstream.bodies)) > 3


def test_samples_and_the_judge_count_against_the_cap(upstream, worker):
    upstream.script = lambda body: Say("PASS")
    found = report(begin(cases(20, "judge"), 9 * CALL, samples=[2]), "capped")
    assert (len(upstream.seen), found.with_errors) == (9, [])
    assert found.evaluation.spent == pytest.approx(9 * CALL)


def test_an_evaluation_within_its_cap_runs_side_by_side_and_completes(upstream, worker):
    upstream.will(Say("yes", hold=(hold := threading.Event())))
    evaluation = begin(cases(4), 100)
    eventually(lambda: upstream.open == 4)
    hold.set()
    assert report(evaluation).notes == ["Spent: $0.08 of a cap of $100.00."]


def test_a_call_that_was_lost_with_its_worker_still_counts(upstream, new_worker):
    upstream.will(Say("yes", hold=threading.Event()))
    first, evaluation = new_worker(), begin(cases(3), 3 * CALL)
    eventually(lambda: upstream.open == 1)
    left_by_a_crash = Evaluation.objects.values().get()
    first.stop()
    Evaluation.objects.update(**left_by_a_crash | {"lease_expires_at": timezone.now()})
    new_worker()
    found = report(evaluation, "capped")
    assert (len(upstream.seen), len(found.left_out), find_due(1)) == (1, 3, [])
    assert "after a worker's crash" in found.notes[1]


def test_a_run_that_is_approved_later_stays_within_the_cap(sotto, upstream, new_upstream, worker):
    add_tool(sotto, new_upstream())
    upstream.script = lambda body: Say("yes") if results(body) else Say(tool_calls=[call("look")])
    case = Case(messages=[user("1")], expected="yes", context={"server_tools": ["look"]})
    evaluation = begin([case], 0.001)
    report(evaluation, "awaiting_approval")
    decide_call(Run.objects.get().pk, None, approved=True, by="Ada")
    assert (len(report(evaluation, "capped").left_out), len(upstream.seen)) == (1, 1)


def test_a_free_model_is_not_stopped(upstream, worker):
    Model.objects.create(name="free", input_price=0, output_price=0)
    assert report(begin(cases(2), 0, ["free"])).scores[0].total == 2


def test_a_cap_that_could_not_hold_is_refused():
    Model.objects.create(name="c", input_price=1, thinking={"samples": 2, "judge_model": "other"})
    for cause, cap, ways in [
        ("price of 'other' is unknown", 1, {"models": ["a", "other"]}),
        ("price of 'other' is unknown", 1, {"judge": "other"}),
        ("price of 'other' is unknown", 1, {"models": "c"}),
        ("cap is invalid", -1, {}),
        ("cap is invalid", float("nan"), {}),
    ]:
        with pytest.raises(RequestError, match=cause):
            begin(cases(1, "judge"), cap, **ways)
    assert not Evaluation.objects.exists()


def test_the_api_takes_a_cap_and_says_what_was_not_run(sotto, worker):
    made = sotto.post("/api/test-sets/", json={"name": "sums"}).json()
    sotto.post(f"/api/test-sets/{made['id']}/import/", content="input,expected\n1,2\n3,4")
    asked = {"test_set": "sums", "models": ["a"], "spending_cap": CALL}
    path = f"/api/evaluations/{sotto.post('/api/evaluations/', json=asked).json()['id']}/"
    eventually(lambda: sotto.get(path).json()["status"] == "capped")
    shown = sotto.get(path).json()
    assert (shown["runs_done"], shown["spent"]) == (1, pytest.approx(CALL))
    assert len(sotto.get(f"{path}trials/?verdict=not_run").json()["results"]) == 1
