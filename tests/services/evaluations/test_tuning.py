from io import StringIO

import pytest
from django.core.management import CommandError, call_command
from playwright.sync_api import expect

from sotto_app.models import AuditEntry, Case, Evaluation, Model, Team, TestSet, Trial
from sotto_app.services.evaluations import tuning
from sotto_app.services.evaluations.report import build_report
from sotto_app.services.evaluations.trials import Design, start_evaluation
from sotto_app.services.routing.models import load_public_model
from tests.services.evaluations.test_running import cases
from tests.support.upstream import Say

AT = "/admin/sotto_app"


@pytest.fixture
def model(server):
    thinking = {"max_tool_iterations": 3}
    return Model.objects.create(name="m", input_price=1, output_price=1, thinking=thinking)


@pytest.fixture
def sums(model, upstream):
    """Return a set that the model gets right only with the notes of `staged`."""

    def answer(body):
        sent = str(body["messages"])
        if "pondered" in sent:
            return Say("yes")
        return Say("none" if "<thinking>" in sent or len(sent) < 60 else "pondered")

    upstream.script = answer
    test_set = TestSet.objects.create(name="sums")
    for case in (made := cases(8)):
        case.test_set = test_set
    Case.objects.bulk_create(made)
    return test_set


def search(count, results, name="m"):
    """Store a finished search. `results` has each letter's passes and cost; the rest fail."""
    evaluation = start_evaluation(tuning.design_tuning(Design("set", cases(count), ()), name))
    evaluation.trials.update(verdict="failed", tokens=100, cost=100)
    for letter, (passes, cost) in results.items():
        trials = evaluation.trials.filter(variant=ord(letter) - ord("A"))
        trials.update(cost=cost, tokens=cost)
        trials.filter(case__lt=passes).update(verdict="passed")
    Evaluation.objects.update(status="completed")
    return evaluation


def advise(evaluation):
    return tuning.build_advice(build_report(evaluation))


def list_labels(**fields):
    model = load_public_model(Model.objects.create(name="other", **fields))
    return [variant.thinking_label for variant in tuning.list_variants(model)]


def test_a_prompted_model_is_tried_with_each_strategy_and_wrapper(server):
    assert list_labels(thinking={"effort": "low", "revisions": 2}) == [
        "low effort, auto, 2 revisions",
        "no thinking",
        "low effort, auto",
        "low effort, staged",
        "low effort, auto, 3 samples",
        "low effort, auto, 5 samples",
        "low effort, auto, 3 samples and a judge",
        "low effort, auto, 1 revision",
        "low effort, staged, 3 samples",
    ]


def test_a_model_that_always_reasons_is_tried_at_each_effort_that_differs(server):
    profile = {"effort_field": "reasoning_effort", "efforts": {"low": "medium"}}
    labels = list_labels(strategy="hidden_native", profile=profile)
    assert labels[:3] == ["medium effort, auto", "high effort, auto", f"{labels[0]}, 3 samples"]
    assert "staged" not in str(labels)


@pytest.mark.parametrize(
    ("count", "results", "letter", "said"),
    [
        (40, {"B": (20, 1), "C": (36, 2), "E": (38, 8)}, "C", "at 25% of the cost"),
        (40, {"B": (20, 1), "C": (38, 2), "E": (38, 8)}, "C", "cheaper one is clearly worse"),
        (20, {"B": (15, 1), "E": (20, 8)}, None, "Too few cases to tell. B passed 15 of 20"),
        (19, {"E": (19, 8)}, None, "Too few cases to tell. Every setting was run on 19 cases"),
        (20, {}, None, "No setting passed any case"),
    ],
)
def test_the_cheapest_that_is_not_clearly_worse_is_recommended(model, count, results, letter, said):
    advice = advise(search(count, results))
    assert (advice.recommended.score.letter if advice.recommended else None) == letter
    assert said in f"{advice.finding} {advice.evidence}"


def test_a_free_model_is_ranked_by_tokens(model):
    evaluation = search(40, {"C": (38, 8), "D": (37, 2)})
    Trial.objects.update(cost=0)
    assert "D passed 37 of 40 cases, against 38 for the best (C), at 25% of the tokens" in (
        advise(evaluation).evidence
    )


def test_a_cancelled_search_compares_only_the_cases_that_all_have_ended(model):
    evaluation = search(22, {"A": (22, 1), "B": (22, 2)})
    evaluation.trials.filter(case__gte=20, variant__gte=1).update(verdict="pending")
    assert {score.total for score in build_report(evaluation).scores} == {20}


def test_the_largest_loss_is_that_of_agresti_and_mins_interval():
    assert tuning.compute_largest_loss(0, 0, 20) == pytest.approx(1.96 / 22, abs=1e-4)
    assert tuning.compute_largest_loss(8, 12, 100) == pytest.approx(0.1269, abs=1e-4)


@pytest.fixture
def sotto_tune(sums, configure, tmp_path, monkeypatch):
    configure(SKILLS_DIR=tmp_path)
    monkeypatch.setattr(tuning, "MIN_CASES", 6)

    def run(*arguments, model="m"):
        output = StringIO()
        try:
            given = ("sums", "--model", model, "--max-cases", 6, *arguments)
            call_command("tune", *given, stdout=output, stderr=output)
        except CommandError as error:
            return error.returncode, f"{output.getvalue()}{error}"
        return 0, output.getvalue()

    return run


def test_the_command_applies_only_when_asked(sotto_tune, sotto, upstream):
    code, output = sotto_tune()
    assert (code, "Recommended: C (medium effort, staged)." in output) == (0, True), output
    assert Model.objects.get().thinking == {"max_tool_iterations": 3}
    assert "are now: medium effort, staged" in sotto_tune("--apply")[1]
    assert Model.objects.get().thinking == {"max_tool_iterations": 3, "mode": "staged"}
    assert sotto.chat(model="m").content == "yes"


def test_the_command_keeps_an_edit_that_was_made_while_it_ran(sotto_tune, monkeypatch):
    def start_and_edit(*given, **options):
        started = start_evaluation(*given, **options)
        Model.objects.update(thinking={"effort": "low", "max_tool_iterations": 3})
        return started

    monkeypatch.setattr("sotto_app.management.evaluating.start_evaluation", start_and_edit)
    code, output = sotto_tune("--apply")
    assert (code, "changed in the meantime" in output) == (2, True)
    assert Model.objects.get().thinking["effort"] == "low"


def test_a_small_cap_gives_no_recommendation(sotto_tune):
    code, output = sotto_tune("--apply", "--spending-cap", "0.0005")
    assert (code, "Too few cases to tell" in output, "Raise the spending cap" in output) == (
        2,
        1,
        1,
    )
    assert len({score.total for score in build_report(Evaluation.objects.get()).scores}) == 1


def test_a_model_without_a_price_needs_no_cap(sotto_tune):
    assert "price of 'local' is unknown" in sotto_tune(model="local")[1]
    assert (
        "run on 1 case;" in sotto_tune("--spending-cap", "none", "--max-cases", 1, model="local")[1]
    )


def apply(client, evaluation, letter, seen=None):
    form = {"setting": letter, "seen": seen or advise(evaluation).state}
    return client.post(f"{AT}/evaluation/{evaluation.pk}/apply/", form, follow=True)


def test_applying_is_audited_and_a_stale_page_changes_nothing(model, member):
    operator, evaluation = member("Operator", "Reader"), search(20, {})
    seen = advise(evaluation).state
    assert "are now: medium effort, auto, 3 samples and" in apply(operator, evaluation, "F").text
    assert "changed in the meantime" in apply(operator, evaluation, "B", seen).text
    assert "Choose one of the settings" in apply(operator, evaluation, "Z").text
    applied = {"max_tool_iterations": 3, "samples": 3, "select": "judge"}
    assert Model.objects.get().thinking == applied
    entry = AuditEntry.objects.get(subject="model m", action="changed")
    assert (entry.actor, entry.changes["thinking"][1]) == ("Operator", applied)
    assert [each.score.letter for each in advise(evaluation).settings if each.is_in_use] == ["F"]


def test_a_model_that_was_edited_since_is_pointed_out(model):
    evaluation = search(20, {})
    assert not advise(evaluation).is_outdated
    Model.objects.update(strategy="staged")
    assert "has been edited" in advise(evaluation).note


def test_a_model_of_the_default_upstream_gets_a_row(server, admin_client):
    apply(admin_client, evaluation := search(20, {}, "local"), "B")
    assert Model.objects.get(name="local").thinking == {"effort": "none"}
    assert not advise(evaluation).is_outdated


def test_only_an_operator_of_the_sets_team_may_apply(model, member):
    evaluation = search(20, {})
    Evaluation.objects.update(team=(team := Team.objects.create(name="Shop")))
    assert apply(member("Reviewer", teams=[team]), evaluation, "B").status_code == 403
    assert apply(member("Operator", "Reader"), evaluation, "B").status_code == 404
    assert Model.objects.get().thinking == model.thinking


def test_a_search_from_the_models_page_to_its_new_defaults(
    server, model, sums, worker, admin_page, monkeypatch
):
    monkeypatch.setattr(tuning, "MIN_CASES", 6)
    page = admin_page
    page.goto(f"{server}{AT}/model/{model.pk}/change/")
    page.get_by_role("link", name="Find the best settings").click()
    page.select_option("[name=test_set]", label="sums")
    page.fill("[name=max_cases]", "6")
    page.fill("[name=spending_cap]", "0.75")
    page.get_by_role("button", name="Start the search").click()
    expect(page.get_by_role("heading", name="Recommended: C")).to_be_visible(timeout=90_000)
    expect(page.get_by_text("of a cap of $0.75")).to_be_visible()
    assert page.locator(".report-plot circle").count() == 8
    page.get_by_role("button", name="Apply to the model's defaults").dblclick()
    expect(page.locator("tr", has_text="In use")).to_contain_text("Medium effort, staged")
    assert AuditEntry.objects.filter(subject="model m", action="changed").count() == 1
    page.get_by_role("link", name="Open the model").click()
    expect(page.locator("[name=mode]")).to_have_value("staged")
