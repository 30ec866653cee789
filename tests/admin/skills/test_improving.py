"""The pages that improve a skill."""

import re

import pytest
from playwright.sync_api import expect

from sotto_app.models import Improvement, Rating, Run, Skill, Team
from tests.support.environment import eventually
from tests.support.improving import (
    NOTE,
    RULE,
    SKILL,
    Models,
    begin,
    improve,
    list_requests,
    memorise,
    quote_and_fix,
    rate_runs,
)

expect.set_options(timeout=30_000)

SKILLS = "/admin/sotto_app/skill"
FORM = {"model": "scripted", "rounds": 3}
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def start(sotto, upstream):
    """The address of the page that starts an improvement of the skill."""
    upstream.script = Models()
    sotto.post("/api/skills/", json=SKILL)
    return f"{SKILLS}/{Skill.objects.get().pk}/improve/"


def test_a_skill_is_rated_improved_read_and_published(start, sotto, upstream, worker, admin_page):
    page, (first, *others) = admin_page, list_requests(5)
    upstream.script = Models(memorise, lambda requests: f"{quote_and_fix(requests)} {MARKUP}")
    rate_runs(sotto, others, note=f"{NOTE} {MARKUP}")
    run_id = sotto.chat(first, skills=["refunds"]).run_id

    page.goto(f"{sotto.url}/admin/sotto_app/run/{run_id}/")
    page.fill("#rating [name=note]", NOTE)
    page.click("#rating [data-key='1']")
    page.click("#rating .sotto-button")
    eventually(Rating.objects.filter(run=run_id, score=1, note=NOTE).exists)

    page.get_by_role("link", name="Open the skill").click()
    page.get_by_role("link", name="Improve this skill").click()
    expect(page.locator("#found")).to_contain_text("Found 5 bad")
    page.get_by_role("button", name="Start improving").click()
    expect(page.get_by_role("alert")).to_contain_text("the price of 'scripted' is unknown")
    page.fill("[name=spending_cap]", "")
    page.get_by_role("button", name="Start improving").dblclick()

    expect(page.locator("#finding")).to_contain_text("0 passed before and 2 after")
    expect(page.locator("#edits .sotto-badge")).to_have_text(["Rejected", "Kept"])
    expect(page.locator("#changes")).to_contain_text(RULE)
    expect(page.locator("#held-out .sotto-columns .sotto-badge")).to_have_text(
        ["Failed", "Passed"] * 2
    )
    expect(page.locator("#quotes")).to_contain_text("a refund for my kettle")
    expect(page.locator("#followed img")).to_have_count(0)
    assert (Improvement.objects.count(), sotto.chat("A refund?").content) == (1, "Yes.")

    page.get_by_role("link", name="Review and publish").click()
    expect(page.get_by_role("link", name="Read the evidence")).to_be_visible()
    expect(page.locator("#quotes")).to_contain_text("a refund for my kettle")
    page.click("[name=publish]")
    expect(page.get_by_text("Published refunds as version 2")).to_be_visible()
    assert sotto.chat("A refund?").content == "Yes, within 30 days."


def test_a_page_that_follows_the_progress_says_when_it_cannot(start, sotto, admin_page):
    rate_runs(sotto, list_requests(3))
    page = admin_page
    page.goto(sotto.url + start)
    page.fill("[name=spending_cap]", "")
    page.get_by_role("button", name="Start improving").click()
    expect(page.locator("#finding")).to_contain_text("It waits for a worker")
    cookies = page.context.cookies()
    page.context.clear_cookies()
    expect(page.locator("#followed [role=alert]")).to_contain_text("You are signed out")
    page.context.add_cookies(cookies)
    expect(page.locator("#followed [role=alert]")).to_have_count(0)
    Improvement.objects.all().delete()
    expect(page.locator("#followed [role=alert]")).to_contain_text("has been deleted")


def test_a_stale_tab_starts_and_cancels_nothing_twice(start, sotto, member):
    rate_runs(sotto, list_requests(3))
    ann = member("Skill author", "Reviewer")
    result = ann.post(start, FORM).url
    assert "Nothing new was started" in ann.post(start, FORM, follow=True).text
    assert "It was cancelled" in ann.post(result, {"cancel": ""}, follow=True).text
    assert "nothing to cancel" in ann.post(result, {"cancel": ""}, follow=True).text
    assert Improvement.objects.get().author == "Skill author"


def test_only_those_who_may_read_its_runs_start_or_read_it(start, sotto, member):
    rate_runs(sotto, list_requests(3))
    author, reader = member("Skill author"), member("Reader")
    assert "Found 0 bad" in author.get(start).text
    assert "too few cases" in author.post(start, FORM).text
    result = f"{SKILLS}/improvements/{begin().pk}/"
    assert (author.get(result).status_code, reader.get(result).status_code) == (404, 200)
    assert [reader.post(page, FORM).status_code for page in (start, result)] == [403, 403]


def test_a_shared_skills_result_is_only_for_the_team_that_it_read(
    start, new_client, member, worker
):
    shop, lab = (Team.objects.create(name=name) for name in ("Shop", "Lab"))
    rate_runs(new_client("shop", team=shop), list_requests(3))
    insider, outsider = (member("Reader", name=team.name, teams=[team]) for team in (shop, lab))
    teamless = member("Skill author", "Reader")
    assert teamless.post(f"{start}?team={shop.pk}", FORM).status_code == 404
    assert (
        "Found 3 bad"
        in member("All teams", "Skill author", "Reader").get(f"{start}?team={shop.pk}").text
    )
    done = improve(team_id=shop.pk)
    result = f"{SKILLS}/improvements/{done.pk}/"
    assert "lamp" in insider.get(result).text
    for person in (outsider, teamless):
        assert person.get(result).status_code == 404
        for page in (start, f"{SKILLS}/versions/{done.draft_id}/publish/"):
            assert not re.search("lamp|kettle|sofa|Shop|/improvements/", person.get(page).text)


def test_deleting_it_deletes_its_runs_and_keeps_its_draft(start, sotto, member, worker):
    rate_runs(sotto, list_requests(3))
    member("Skill author", "Reader").post(f"{SKILLS}/improvements/{improve().pk}/", {"delete": ""})
    assert (Improvement.objects.count(), Run.objects.count()) == (0, 3)
    assert RULE in Skill.objects.get().draft.body
