import csv
import json
import re
from collections import Counter

import pytest

from sotto_app.models import AuditEntry, Judge, Rating, Run, Skill, Team
from sotto_app.services.operations import config_file, retention
from sotto_app.services.review import scores
from tests.support.judges import add_judge, echo_and_judge, wait_for_scores

RUNS, JUDGES = "/admin/sotto_app/run/", "/admin/sotto_app/judge/"


@pytest.fixture
def judged(sotto, upstream, worker):
    """A judge, and the ids of runs that it scored 1, 3 and 5, and of one that it could not."""
    judge, upstream.script = add_judge(), echo_and_judge
    ids = [sotto.chat(f"<b>Answer</b> {end}").run_id for end in "135?"]
    wait_for_scores()
    return judge, ids


def export(reviewer, format):
    return b"".join(reviewer.get(f"{RUNS}export/", {"format": format})).decode("utf-8-sig")


@pytest.mark.filterwarnings("ignore:StreamingHttpResponse")
def test_a_models_scores_are_apart_from_peoples_in_filters_exports_and_the_api(
    judged, found, sotto, reviewer
):
    judge, (low, fair, high, unread) = judged
    reviewer.post(f"{RUNS}{high}/rate/", {"score": 1})
    assert found() == found(q="answer") == [unread, high, fair, low]
    assert (found(score="low"), found(judge_score="low")) == ([high], [low])
    assert found(judge=judge.pk, score="unrated") == [fair, low]
    assert found(judge=judge.pk + 1, judge_score="low") == []
    own = found(metadata=f"judge={judge.pk}")
    assert len(own) == 4 and found(q=own[0]) == own[:1]

    run = sotto.get(f"/api/runs/{high}/").json()
    trace = json.loads(export(reviewer, "jsonl").splitlines()[1])
    assert run["judge_scores"] == trace["judge_scores"]
    assert [each["score"] for each in run["ratings"] + run["judge_scores"]] == [1, 5]
    rows = csv.DictReader(export(reviewer, "csv").splitlines(True))
    cells = [(row["score"], row["judge_scores"]) for row in rows]
    assert cells == [("", ""), ("1.0", "tone: 5"), ("", "tone: 3"), ("", "tone: 1")]
    assert len(export(reviewer, "chat").splitlines()) == 4


def test_the_playground_does_not_default_to_the_judges_model(judged, reviewer):
    assert 'name="model" value="scripted"' in reviewer.get("/admin/playground/").text


def test_an_ordinary_key_reads_no_judges_score(judged, new_client):
    client = new_client()
    run_id = client.chat("2").run_id
    assert wait_for_scores()[-1].score == 2
    assert client.get(f"/api/runs/{run_id}/").json()["judge_scores"] == []
    assert client.get("/api/runs/?judge_score=low").status_code == 403


def test_agreement_is_counted_for_the_present_rubric(judged, sotto, reviewer):
    judge, ids = judged
    for run_id, score in zip(ids, (2, 4, 4, 1), strict=True):
        reviewer.post(f"{RUNS}{run_id}/rate/", {"score": score})
    page = reviewer.get(f"{RUNS}{ids[0]}/").text
    assert "The judge agrees with 2 of 3 ratings by people (67%)" in page
    assert "Judge: 1" in page and "It says &lt;b&gt;Answer" in page
    assert "No score: unreadable" in reviewer.get(f"{RUNS}{ids[3]}/").text
    at = f"/api/judges/{judge.pk}/"
    figures = sotto.get(f"{at}figures/").json()
    assert (figures["recent_mean"], figures["ratings_agreed"]) == (3, 2)
    assert Counter(figures["statuses"]) == Counter(scored=3, unreadable=1)

    assert sotto.patch(at, json={"sample_percent": 50}).json()["version"] == 1
    assert sotto.patch(at, json={"rubric": "It is short."}).json()["version"] == 2
    figures = sotto.get(f"{at}figures/").json()
    assert (figures["recent_mean"], figures["ratings_compared"]) == (None, 0)
    assert "with an earlier rubric" in reviewer.get(f"{RUNS}{ids[0]}/").text


def test_a_judges_page_shows_what_went_wrong_only_to_those_who_read_runs(judged, reviewer, member):
    page = f"{JUDGES}{judged[0].pk}/change/"
    assert "Unreadable</span>" in reviewer.get(JUDGES).text
    assert "Score: ?" in reviewer.get(page).text
    text = member("Skill author").get(page).text
    assert "Unreadable: 1" in text and "Score: ?" not in text


def test_the_form_and_the_api_refuse_what_could_not_work(sotto, reviewer):
    add_judge()
    form = {"name": "new", "rubric": "Kind.", "model": "grader", "monthly_budget": 5}
    form |= {"sample_percent": 10, "only_metadata": "plan = pro\r\n", "only_keys": "shpo"}
    faults = {"model": "unpriced", "sample_percent": 0, "only_metadata": "pro", "rubric": " "}
    for name, value in faults.items():
        errors = reviewer.post(f"{JUDGES}add/", form | {name: value}).context["adminform"].errors
        assert list(errors) == [name]
    reviewer.post(f"{JUDGES}add/", form)
    judge = Judge.objects.get(name="new", only_metadata={"plan": "pro"})
    assert "is called “shpo”" in reviewer.get(f"{JUDGES}{judge.pk}/change/").text
    assert AuditEntry.objects.filter(subject="judge new", actor="Reviewer").exists()
    for fault in ({"sample_percent": 101}, {"only_metadata": {"a": 1}}, {"monthly_budget": -1}):
        assert sotto.patch(f"/api/judges/{judge.pk}/", json=fault).status_code == 400


def test_a_stale_form_shows_a_colleagues_edit_before_it_replaces_it(sotto, reviewer):
    judge = add_judge(only_keys=["shop"])
    page = f"{JUDGES}{judge.pk}/change/"
    form = {"name": "tone", "rubric": judge.rubric, "model": "grader", "enabled": "on"}
    form |= {"sample_percent": 50, "monthly_budget": 5, "only_keys": "shop"}

    def save_from(shown):
        seen = re.search(r'form="judge_form" name="seen" value="(\w+)"', shown.text)[1]
        return reviewer.post(page, form | {"seen": seen})

    opened = reviewer.get(page)
    sotto.patch(f"/api/judges/{judge.pk}/", json={"rubric": "It is short.", "enabled": False})
    refused = save_from(opened)
    errors = refused.context["adminform"].errors
    assert set(errors) == {"__all__", "rubric", "enabled", "sample_percent"}
    assert [*errors["rubric"], *errors["enabled"]] == ["Saved now: It is short.", "Saved now: off"]
    assert Judge.objects.get().rubric == "It is short."
    assert save_from(refused).status_code == 302 and Judge.objects.get().sample_percent == 50


def test_judges_are_in_the_configuration_file(db, tmp_path):
    add_judge(team=Team.objects.create(name="Shop"), only_keys=["shop"], only_metadata={"a": "1"})
    (file := tmp_path / "sotto.yaml").write_text(text := config_file.export_config()[0])
    Judge.objects.all().delete()
    assert config_file.apply_config(config_file.read_file(file)).changes == ["add judges: tone"]
    assert config_file.apply_config(config_file.read_file(file)).changes == []
    assert config_file.export_config()[0] == text and "only_keys" in text


@pytest.fixture
def edited(sotto, upstream, worker):
    """A skill whose second version, which renamed it, is scored low by a judge and by people."""
    upstream.script = echo_and_judge
    add_judge()
    sotto.post("/api/skills/", json={"name": "tidy", "description": "Tidying.", "body": "Be neat."})
    for name, answers in ("tidy", "4545454545"), ("neat", "1212121213"):
        if name != "tidy":
            sotto.patch("/api/skills/tidy/", json={"name": name}).raise_for_status()
        for answer in answers:
            run_id = sotto.chat(answer, skills=[name], thinking={"effort": "none"}).run_id
            sotto.post(f"/api/runs/{run_id}/feedback/", json={"score": max(2, int(answer))})
    wait_for_scores()
    return f"/admin/sotto_app/skill/{Skill.objects.get().pk}"


def read_table(client, skill):
    rows = client.get(f"{skill}/scores/").context["rows"]
    return [[(c.scores.mean, c.scores.total, bool(c.lower_than)) for c in row] for row in rows]


def test_a_bad_edit_shows_on_the_skills_page(edited, member):
    author = member("Skill author")
    assert read_table(author, edited) == [
        [(2.1, 10, True), (1.6, 10, True)],
        [(4.5, 10, False), (4.5, 10, False)],
    ]
    assert "People rate version 2 lower than version 1" in author.get(f"{edited}/change/").text
    outsider = member("Reader", teams=[Team.objects.create(name="Other")])
    assert read_table(outsider, edited) == [[(None, 0, False)]] * 2

    Rating.objects.all().delete()
    retention.prune(0)
    assert not Run.objects.exists() and read_table(author, edited)[0][1] == (1.6, 10, True)


@pytest.mark.parametrize(
    ("earlier", "later", "is_lower"),
    [
        ([5, 4] * 10, [4, 3] * 10, True),
        ([5] * 100, [1] * 9, False),  # too few
        ([5] * 1000, [5, 5, 4] * 300, False),  # too small to matter
        ([5, 5, 1] * 4, [5, 1] * 6, False),  # within chance
    ],
)
def test_only_a_clear_fall_is_marked(earlier, later, is_lower):
    assert scores.Scores(later).is_lower_than(scores.Scores(earlier)) == is_lower


def test_a_reviewer_adds_a_judge_and_rates_its_low_scores(
    admin_page, server, sotto, upstream, worker
):
    page, upstream.script = admin_page, echo_and_judge
    add_judge().delete()
    page.goto(f"{server}{JUDGES}add/")
    for name, text in {"name": "tone", "rubric": "Kind.", "model": "grader"}.items():
        page.fill(f"[name={name}]", text)
    page.fill("[name=sample_percent]", "100")
    page.dblclick("[name=_continue]")
    page.wait_for_selector("text=no score yet")
    sotto.chat("Rude 1"), sotto.chat("Kind 5")
    wait_for_scores()
    page.reload()
    page.click("text=Rate its low scores")
    page.wait_for_selector("[data-row]")
    assert page.locator("[data-row]").all_inner_texts() == ["Rude 1"]
    page.click("[data-row]")
    with page.expect_response(lambda response: "/rate/" in response.url):
        page.click("#rating [data-key='2']")
    page.reload()
    assert "agrees with 1 of 1" in page.inner_text("#judge-scores")
