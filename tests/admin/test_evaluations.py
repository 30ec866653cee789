"""Saving runs as cases, and reading a long report."""

import pytest
from playwright.sync_api import expect

from sotto_app.models import Case, Evaluation, Rating, Trial
from tests.support.upstream import Say

AT = "/admin/sotto_app"


def save(client, run_id):
    client.post(f"{AT}/case/from-run/{run_id}/")
    return Case.objects.get(source_run_id=run_id)


@pytest.mark.parametrize(("score", "expected"), [(None, ""), (3, ""), (4, "The answer is four.")])
def test_only_an_answer_that_was_rated_good_is_expected(sotto, admin_client, score, expected):
    run_id = sotto.chat().run_id
    Rating.objects.create(run_id=run_id, score=score, note="Not quite.")
    assert save(admin_client, run_id).expected == expected


def test_saving_again_follows_a_new_rating_but_keeps_an_edit(sotto, admin_client):
    run_id = sotto.chat().run_id
    Rating.objects.create(run_id=run_id, score=5)
    save(admin_client, run_id)
    Rating.objects.update(score=1, note="Use digits.")
    assert save(admin_client, run_id).expected.endswith("Use digits.")
    Case.objects.update(check_kind="number", expected="4")
    assert save(admin_client, run_id).expected == "4"


def test_ticked_or_filtered_runs_are_saved_to_a_set(sotto, new_client, upstream, admin_page):
    page = admin_page
    upstream.will(Say("Four"))
    for question, model in [("One?", "a"), ("Two?", "a"), ("Three?", "b")]:
        sotto.chat(question, model=model)
    new_client(keep_no_text=True).chat("Secret?", model="a")
    page.goto(f"{sotto.url}{AT}/run/")
    page.locator("tr", has_text="Two?").get_by_label("Select this run").check()
    page.get_by_role("button", name="Save as test cases").click()
    page.fill("[name=name]", "Sums")
    page.get_by_role("button", name="Save 1 run").click()
    expect(page.get_by_text("you must say what is right: 1.")).to_be_visible()
    page.get_by_role("link", name="Two?").click()

    page.goto(f"{sotto.url}{AT}/run/?model=a")
    page.get_by_role("button", name="Save as test cases").click()
    sotto.chat("Later?", model="a")
    page.fill("[name=name]", "Sums")
    page.check("[name=trust_unrated]")
    page.get_by_role("button", name="Save 3 runs").click()
    expect(page.get_by_text("without text: 1.")).to_be_visible()
    saved = [(case.test_set.name, case.question, case.expected) for case in Case.objects.all()]
    assert saved == [("Sums", "Two?", "Four"), ("Sums", "One?", "Four")]


def test_too_many_runs_are_refused_and_not_cut(sotto, admin_client, monkeypatch):
    monkeypatch.setattr("sotto_app.admin.evaluations.cases.MAX_SAVED_RUNS", 1)
    ids = [sotto.chat().run_id for _ in range(2)]
    assert "At most 1 runs" in admin_client.get(f"{AT}/case/from-runs/").text
    sent = admin_client.post(f"{AT}/case/from-runs/", {"runs": " ".join(ids), "name": "Sums"})
    assert "At most 1 runs" in sent.text and not Case.objects.exists()


def test_a_long_report_lists_its_failures_and_has_pages(sotto, admin_page):
    rows = "".join(f"Question {n}?,4\n" for n in range(1, 301))
    made = sotto.post("/api/test-sets/", json={"name": "Long"}).json()
    sotto.post(f"/api/test-sets/{made['id']}/import/", content=f"input,expected\n{rows}")
    sotto.post("/api/evaluations/", json={"test_set": "Long", "models": ["scripted"]})
    Trial.objects.update(verdict="passed", answer="4")
    Trial.objects.filter(case=249).update(verdict="failed", answer="5")
    Evaluation.objects.update(status="completed")
    admin_page.goto(f"{sotto.url}{AT}/evaluation/{Evaluation.objects.get().pk}/change/")
    expect(admin_page.locator("#failed").get_by_text("250. Question 250?")).to_be_visible()
    admin_page.get_by_text("All cases: 300").click()
    for last in (200, 300):
        admin_page.get_by_role("link", name="Next").click()
        expect(admin_page.locator("#all").get_by_text(f"{last}. Question {last}?")).to_be_visible()
