import threading

import pytest
from django.utils import timezone

from sotto_app.core.errors import RequestError
from sotto_app.models import Case, Evaluation, Model, Rating, Run
from sotto_app.services.evaluations.cases import save_run
from sotto_app.services.evaluations.report import build_report, count_progress
from sotto_app.services.evaluations.trials import (
    Design,
    Variant,
    cancel_evaluation,
    combine_variants,
    start_evaluation,
)
from sotto_app.services.platform import leases
from sotto_app.services.runs.approvals import decide_call
from sotto_app.services.worker.evaluation import claim, find_due, save_trial
from tests.support.client import user
from tests.support.environment import eventually
from tests.support.tools import add_tool, results
from tests.support.upstream import Say, call, refuse
from tests.support.workers import kill_worker


def cases(count, kind="exact"):
    return [Case(messages=[user(str(n))], check_kind=kind, expected="yes") for n in range(count)]


def number_in(body):
    return int(body["messages"][-1]["content"])


def begin(some_cases, models=("scripted",), concurrency=4, **ways):
    return start_evaluation(
        Design("test", some_cases, combine_variants(models, **ways), concurrency=concurrency)
    )


def report(evaluation, status="completed"):
    eventually(lambda: Evaluation.objects.filter(pk=evaluation.pk, status=status).exists())
    return build_report(evaluation)


def test_a_report_shows_that_a_skill_helps(sotto, upstream, worker):
    sotto.post("/api/skills/", json={"name": "agree", "description": "Agree.", "body": "Say so."})
    Model.objects.create(name="scripted", input_price=1000, output_price=2000)
    upstream.script = lambda b: Say("yes" if "Say so." in str(b) or number_in(b) < 2 else "no")
    found = report(begin(cases(10), skills=["agree"], plain=True))
    plain, skilled = found.scores
    assert (plain.label, skilled.label) == ("scripted, plain", "scripted, usual effort, agree@1")
    assert (plain.figures["Passed"], plain.figures["95% interval"]) == ("2/10", "6% to 51%")
    assert (skilled.rate, skilled.tokens, skilled.cost) == (1, 21, pytest.approx(0.022))
    assert found.differences[0].finding == "B is better than A."
    assert found.differences[0].evidence.startswith("+80.0 points on 10 paired cases")
    assert [row.number for row in found.flipped] == list(range(3, 11))


def test_a_small_difference_is_called_noise(server, upstream, worker):
    upstream.script = lambda body: Say("no" if body["model"] == "b" and number_in(body) else "yes")
    (difference,) = report(begin(cases(6), ["a", "b"])).differences
    assert (difference.worse, difference.is_regression) == (5, False)
    assert "within noise" in difference.finding


def test_an_error_counts_as_not_passed_and_is_shown_apart(server, upstream, worker):
    upstream.script = lambda body: Say("yes") if number_in(body) else refuse("Too long.")
    found = report(begin(cases(3)))
    assert (found.scores[0].figures["Passed"], found.scores[0].errors) == ("2/3", 1)
    assert "Too long." in found.with_errors[0].trials[0].reason


def test_a_variant_whose_runs_fail_is_worse(server, upstream, worker):
    upstream.script = lambda body: Say("yes") if body["model"] == "a" else refuse("Too long.")
    found = report(begin(cases(6), ["a", "b"]))
    assert (found.differences[0].finding, len(found.flipped)) == ("B is worse than A.", 6)


def test_a_rubric_is_judged_once_the_other_assertions_hold(server, upstream, worker):
    expected = '["icontains: YES", "llm-rubric: It is polite."]'
    two = [Case(messages=[user(n)], check_kind="assertions", expected=expected) for n in "12"]
    upstream.will(*map(Say, ["no", "yes, fool", "FAIL Rude."]))
    reasons = [row.trials[0].reason for row in report(begin(two, concurrency=1)).rows]
    assert reasons == ["The answer fails icontains: YES", "Rude."]
    assert "It is polite." in str(upstream.bodies[-1])


def test_a_judges_verdicts_are_labelled_as_a_models(server, upstream, worker):
    upstream.will(*map(Say, ["a", "**PASS** Good.", "b", "Fail: wrong.", "c", "Hard to say."]))
    found = report(begin(cases(3, "judge"), concurrency=1))
    assert [row.trials[0].verdict for row in found.rows] == ["passed", "failed", "error"]
    assert found.notes[0].startswith("Model-judged: 3 of 3")


def test_a_saved_run_reuses_its_results_and_a_new_call_waits(sotto, upstream, new_upstream, worker):
    add_tool(sotto, tool := new_upstream())
    upstream.script = lambda body: (
        Say("yes") if results(body) else Say(tool_calls=[call("look", by=body["model"])])
    )
    case = save_run(Run.objects.get(pk=sotto.chat(model="a", server_tools=["look"]).run_id))
    evaluation = begin([case], ["a", "b"])
    reused, paused = report(evaluation, "awaiting_approval").paused[0].trials
    assert (reused.verdict, paused.verdict, len(tool.seen)) == ("passed", "pending", 1)
    decide_call(paused.run_id, None, approved=True, by="Ada")
    assert [score.passed for score in report(evaluation).scores] == [1, 1]
    assert len(tool.seen) == 2


def test_a_run_that_was_rated_bad_is_not_saved_as_the_right_answer(sotto):
    run = Run.objects.get(pk=sotto.chat().run_id)
    Rating.objects.create(run=run, score=1, note="It must use digits.")
    case = save_run(run)
    assert (case.check_kind, case.expected.endswith("It must use digits.")) == ("judge", True)
    assert save_run(run) == case


def test_another_worker_goes_on_without_repeating_a_verdict(server, upstream, new_worker):
    upstream.will(Say("yes"), Say("yes", hold=threading.Event()), Say("yes"))
    first, evaluation = new_worker(), begin(cases(3), concurrency=1)
    eventually(lambda: len(upstream.seen) == 2)
    first.stop()
    assert (count_progress(evaluation), build_report(evaluation).paused) == ((1, 3), [])
    new_worker()
    assert report(evaluation).scores[0].passed == 3
    assert list(map(number_in, upstream.bodies)) == [0, 1, 1, 2]


def test_another_worker_judges_the_answer_that_the_first_had_got(server, upstream, new_worker):
    upstream.will(Say("An answer."), Say("FAIL", hold=threading.Event()), Say("PASS"))
    first, evaluation = new_worker(), begin(cases(1, "judge"))
    eventually(lambda: len(upstream.seen) == 2)
    first.stop()
    new_worker()
    (score,) = report(evaluation).scores
    assert upstream.bodies[2:] == [upstream.bodies[1]]
    assert score.passed == 1 and score.seconds is not None


def test_a_killed_worker_repeats_no_finished_sample_revision_or_verdict(site, upstream):
    """One case: three samples, a choice, a critique, a rewrite and a verdict. Two calls hang."""
    hang = Say("lost", hold=threading.Event())
    samples = [Say(f"Sample {letter}.") for letter in "abc"]
    upstream.will(*samples, Say("1"), Say("Rude."), hang, Say("Kind."), hang, Say("PASS"))
    server = site.serve(UPSTREAM_BASE_URL=upstream.url)
    api, thinking = server.client, {"samples": 3, "select": "judge", "revisions": 1}
    api.post("/api/models/", json={"name": "careful", "thinking": thinking}).raise_for_status()
    case = {"messages": [user("Hello.")], "check": "judge", "expected": "It is kind."}
    api.post("/api/test-sets/", json={"name": "manners"}).raise_for_status()
    api.post("/api/cases/", json=case | {"test_set": "manners"}).raise_for_status()
    design = {"test_set": "manners", "models": ["careful"]}
    path = f"/api/evaluations/{api.post('/api/evaluations/', json=design).json()['id']}/"
    for calls in (6, 8):
        eventually(lambda calls=calls: len(upstream.seen) == calls, 120)
        kill_worker(site, server, "run", "evaluation")
    eventually(lambda: api.get(path).json()["status"] == "completed", 120)
    (trial,) = api.get(f"{path}trials/").json()["results"]
    assert (trial["verdict"], trial["answer"]) == ("passed", "Kind.")
    bodies = upstream.bodies
    assert (len(bodies), bodies[5], bodies[7]) == (9, bodies[6], bodies[8])


def test_a_judge_gets_none_of_its_models_skills_samples_and_revisions(sotto, upstream, worker):
    sotto.post("/api/skills/", json={"name": "agree", "description": "Agree.", "body": "Say so."})
    model = {"name": "strict", "skills": ["agree"], "thinking": {"samples": 3, "revisions": 1}}
    sotto.post("/api/models/", json=model).raise_for_status()
    upstream.will(Say("PASS"))
    report(start_evaluation(Design("test", cases(1, "judge"), [Variant("a")], judge="strict")))
    assert [body["model"] for body in upstream.bodies] == ["a", "strict"]
    assert "Say so." not in str(upstream.bodies)


def test_a_dead_workers_evaluation_is_taken_over_and_its_writes_refused(server, new_worker):
    dead, (trial,) = claim(begin(cases(1)).pk)
    assert (find_due(10), claim(dead.pk)) == ([], None)
    Evaluation.objects.update(lease_expires_at=timezone.now())
    new_worker()
    assert report(dead).pending == 0
    with pytest.raises(leases.Lost):
        save_trial(dead, trial)


def test_cancelling_stops_the_model_calls(server, upstream, worker, configure):
    configure(SOTTO_LEASE_SECONDS=1.5)
    upstream.will(Say("yes", hold=threading.Event()))
    evaluation = begin(cases(5), concurrency=2)
    eventually(lambda: upstream.open == 2)
    cancel_evaluation(evaluation)
    eventually(lambda: upstream.abandoned == 2)
    assert (report(evaluation, "cancelled").pending, len(upstream.seen)) == (5, 2)
    assert list(Run.objects.values_list("status", flat=True)) == ["cancelled"] * 2


def test_a_faulty_evaluation_is_refused_before_it_costs_anything(server):
    for cause, some_cases, ways in [
        ("no cases", [], {}),
        ("no skill 'absent'", cases(1), {"skills": ["absent"]}),
        ("limit is 24", cases(1), {"models": list(map(str, range(25)))}),
        ("Case 1.*not a number", cases(1, "number"), {}),
    ]:
        with pytest.raises(RequestError, match=cause):
            begin(some_cases, **ways)
    assert not Evaluation.objects.exists()
