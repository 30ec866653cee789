"""From a bad answer to proof that it is mended, in Chromium."""

import re
import threading

from playwright.sync_api import expect

from sotto_app.models import Rating, Run
from tests.support.environment import eventually
from tests.support.upstream import Say

expect.set_options(timeout=30_000)

SKILL = {"name": "refunds", "description": "Refunds.", "keywords": ["refund"], "body": "Say 14."}
MARKUP = "<img src=x onerror=alert(1)><script>alert(1)</script> ![a](/picture.png)"


def follows_its_skill(body):
    days = re.search(r"Say (\d+)", str(body))
    return Say(f"<think>I check the policy.</think>You have {days[1] if days else 7} days.")


def test_a_bad_run_is_found_mended_and_proven(sotto, upstream, worker, admin_page):
    page, upstream.script = admin_page, follows_its_skill
    sotto.post("/api/skills/", json=SKILL)
    sotto.chat("Good morning!")
    bad = sotto.chat("How long do I have to get a refund on my kettle?").run_id

    page.goto(f"{sotto.url}/admin/")
    page.get_by_role("link", name="Runs").first.click()
    page.fill("[name=q]", "kettle")
    page.keyboard.press("Enter")
    expect(page.locator("[data-row]")).to_have_count(1)
    page.click("[data-row]")
    page.wait_for_url(f"**/{bad}/*")
    page.keyboard.press("1")
    eventually(Rating.objects.filter(run=bad, score=1).exists)

    page.get_by_role("link", name="Open the skill").click()
    page.fill("[name=body]", "Say 30.")
    page.click("[name=_publish]")
    page.click("[name=publish]")
    expect(page.get_by_text("Published refunds as version 2")).to_be_visible()
    page.goto(f"{sotto.url}/admin/sotto_app/run/{bad}/")
    page.get_by_role("link", name="Fork", exact=True).click()
    page.get_by_role("button", name="Fork and compare").click()
    expect(page.locator("details", has_text="Answer").locator("mark")).to_have_text(["14", "30"])
    skills = page.locator(".compare-differs", has_text="Skills")
    expect(skills).to_have_text(re.compile("refunds@1.*refunds@2"))

    page.get_by_role("button", name="Save as case").last.click()
    expect(page.locator("pre")).to_contain_text("You have 30 days.")
    page.check("[name=accept]")
    page.click("[name=_save]")
    page.get_by_role("link", name="Evaluate", exact=True).click()
    page.uncheck("[name=plain]")
    page.select_option("[name=skills]", ["refunds@1", "refunds@2"])
    page.get_by_role("button", name="Start the evaluation").click()
    flipped = page.locator("details", has_text="Cases that flipped: 1")
    expect(flipped.locator(".sotto-badge")).to_have_text(["Failed", "Passed"])
    expect(page.get_by_role("heading", name="within noise")).to_be_visible()
    expect(page.locator(".report-plot circle")).to_have_count(2)


def test_the_playground_streams_thinking_as_text_and_stores_each_turn(server, upstream, admin_page):
    page, hold = admin_page, threading.Event()
    upstream.will(Say(f"<think>{MARKUP}</think>**Bold** {MARKUP}", hold=hold))
    page.goto(f"{server}/admin/playground/")
    page.fill("[name=model]", "scripted")
    page.select_option("[name=effort]", "high")
    page.fill("#message", MARKUP)
    page.keyboard.press("Enter")
    expect(page.locator(".playground-thinking p")).to_have_text(MARKUP)
    assert upstream.open == 1
    hold.set()
    expect(page.locator(".playground-answer strong")).to_have_text("Bold")
    expect(page.locator("#turns :is(img, script)")).to_have_count(0)

    upstream.will(Say("<think>A long thought that goes on and on", hold=threading.Event()))
    page.fill("#message", "Go on.")
    page.keyboard.press("Enter")
    expect(page.locator(".playground-thinking p").last).to_contain_text("A long")
    page.click("#stop")
    stopped = eventually(Run.objects.filter(status="cancelled").first)
    assert stopped.conversation == Run.objects.get(status="completed").id
    assert "thorough" in upstream.bodies[0]["messages"][0]["content"]
    expect(page.locator("#message")).to_have_value("Go on.")
