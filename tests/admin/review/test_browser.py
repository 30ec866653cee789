import threading

import pytest
from playwright.sync_api import expect

from sotto_app.core.steps import RemarkStep, ThinkingStep
from sotto_app.models import Rating
from sotto_app.services.traces import storage
from sotto_app.services.traces.storage import Change
from tests.support.client import user
from tests.support.runs import planned, reaches, steps
from tests.support.tools import add_tool
from tests.support.upstream import Raw, Say, call, refuse

RUNS = "/admin/sotto_app/run/"
expect.set_options(timeout=30_000)


def test_a_reviewer_searches_rates_and_moves_on_by_keyboard(sotto, server, admin_page):
    older, _, newer = (sotto.chat(text).run_id for text in ("pears", "plums", "more pears"))
    page, press = admin_page, admin_page.keyboard.press
    page.goto(server + RUNS)
    press("/")
    page.keyboard.type("pear\n")
    page.wait_for_url("**q=pear*")
    press("j")
    press("Enter")
    page.wait_for_url(f"**/{newer}/*")
    page.keyboard.type("2njunk")
    press("Escape")
    press("j")
    page.wait_for_url(f"**/{older}/*")
    assert [(str(r.run_id), r.score, r.note) for r in Rating.objects.all()] == [(newer, 2, "junk")]
    press("k")
    expect(page.locator("[name=note]")).to_have_value("junk")


def test_a_note_is_saved_while_it_is_typed_and_a_stale_tab_loses_nothing(sotto, server, admin_page):
    url, page = f"{server}{RUNS}{sotto.chat().run_id}/", admin_page
    page.goto(url)
    stale = page.context.new_page()
    stale.goto(url)
    page.keyboard.type("2nWrong sum")
    expect(page.locator("#rating [role=status]")).to_have_text("Saved")
    assert Rating.objects.get().note == "Wrong sum"
    stale.keyboard.type("3")
    expect(stale.locator("#rating [role=status]")).to_have_text("Saved")
    assert Rating.objects.values_list("score", "note").get() == (3, "Wrong sum")
    stale.fill("[name=note]", "Rude")
    expect(stale.locator("[name=note]")).to_have_value("Wrong sum\nRude")
    stale.click("#rating >> text=Save >> nth=0")
    expect(stale.locator("#rating [role=status]")).to_have_text("Saved")
    assert Rating.objects.get().note == "Wrong sum\nRude"


def test_a_note_typed_after_the_login_expired_is_not_called_saved(sotto, server, admin_page):
    admin_page.goto(f"{server}{RUNS}{sotto.chat().run_id}/")
    admin_page.context.clear_cookies(name="sessionid")
    admin_page.fill("[name=note]", "Late")
    expect(admin_page.locator("#rating [role=status]")).to_contain_text("Not saved")
    with admin_page.expect_event("dialog") as warning:
        admin_page.evaluate("setTimeout(() => location.reload())")
    warning.value.dismiss()
    expect(admin_page.locator("[name=note]")).to_have_value("Late")


def test_a_run_updates_live_after_an_edited_approval(
    sotto, server, admin_page, upstream, new_upstream, worker
):
    add_tool(sotto, tool := new_upstream(), "pay", needs_approval=True)
    tool.will(Raw(b"Receipt 7"))
    thought, answered = "<thinking>" + "Long.\n\n" * 40 + "</thinking>", threading.Event()
    upstream.will(Say(thought, tool_calls=[call("pay", sum=5)]), Say("All paid.", hold=answered))
    run, page = sotto.chat(server_tools=["pay"]).run_id, admin_page
    page.goto(f"{server}{RUNS}{run}/")
    page.fill("[name=arguments]", '{"sum": 1}')
    page.click("button[value=approve]")
    expect(page.locator("#steps")).to_contain_text("Receipt 7")
    page.click("text=Show more")
    answered.set()
    expect(page.locator("#figures")).to_contain_text("Completed")
    expect(page.locator("#steps")).to_contain_text("All paid.")
    expect(page.get_by_text("Show less")).to_be_visible()
    assert tool.bodies == [{"sum": 1}]


def test_the_playground_goes_on_after_an_approval(
    sotto, server, admin_page, upstream, new_upstream, worker
):
    add_tool(sotto, tool := new_upstream(), "pay", needs_approval=True)
    tool.will(Raw(b"Receipt 7"))
    upstream.will(Say(tool_calls=[call("pay", sum=5)]), Say("All paid."), Say("Welcome."))
    page = admin_page
    page.goto(f"{server}/admin/playground/")
    page.fill("[name=model]", "scripted")
    page.select_option("[name=tools]", "pay", force=True)
    page.fill("#message", "Pay")
    page.click("#send")
    expect(page.locator("#turns")).to_contain_text("Awaiting approval")
    with page.expect_popup() as opened:
        page.click("text=Open this run")
    opened.value.click("button[value=approve]")
    expect(page.locator("#turns")).to_contain_text("All paid.")
    page.fill("#message", "Thanks")
    page.click("#send")
    expect(page.locator("#turns")).to_contain_text("Welcome.")
    assert [each["content"] for each in upstream.bodies[-1]["messages"][-3:-1]] == [
        "Receipt 7",
        "All paid.",
    ]


@pytest.fixture
def long_run(sotto):
    run, long = planned(sotto), "A line.\n\n" * 40
    steps = [kind(text=long) for _ in range(40) for kind in (RemarkStep, ThinkingStep)]
    storage.write([Change(run, steps, status="completed")])
    return run.id


def test_a_link_to_a_step_of_a_long_run_shows_that_step(long_run, server, admin_page):
    admin_page.goto(f"{server}{RUNS}{long_run}/#step-41")
    expect(admin_page.locator("#step-41 .review-thought")).to_be_in_viewport()


def test_text_folds_only_while_it_is_long(sotto, server, admin_page):
    admin_page.set_viewport_size({"width": 320, "height": 900})
    admin_page.goto(f"{server}{RUNS}{sotto.chat('word ' * 150).run_id}/")
    expect(admin_page.get_by_text("Show more")).to_be_visible()
    admin_page.set_viewport_size({"width": 1360, "height": 900})
    expect(admin_page.get_by_text("Show more")).to_be_hidden()


def test_html_scripts_and_images_stay_inert_on_every_page(
    sotto, new_client, server, admin_page, upstream, new_upstream
):
    watcher, page = new_upstream(), admin_page
    markup = '"></textarea></pre></title><b data-planted>x</b>'
    text = (
        f"{markup}<script>document.write('<b data-planted>')</script><img src={watcher.origin}/a>"
        f"\n\n![b]({watcher.origin}/b) [c](javascript:alert(1)) \0 \ud83d"
    )
    sotto.post("/api/skills/", json={"name": "odd", "description": markup, "body": text[:-4]})
    add_tool(sotto, tool := new_upstream())
    add_tool(sotto, tool, "pay", needs_approval=True)
    tool.will(Raw(text[:-2].encode()))
    calls = [call("look", text=text), call(markup, "odd")]
    upstream.will(
        refuse(text, 503),
        Say(f"<thinking>{text}</thinking>{text}", tool_calls=calls),
        Say(text),
        Say(tool_calls=[call("pay", text=text)]),
        refuse(text),
    )
    fields = {"model": markup, "user": markup, "metadata": {markup: markup}, "skills": ["odd"]}
    fields["server_tools"] = ["look", "pay"]
    client, opening = new_client(markup), [{"role": "system", "content": text}, user(text)]
    first = client.chat(opening, **fields)
    image = {"type": "image_url", "image_url": {"url": f"{watcher.origin}/d"}}
    parts = [{"type": "text", "text": text}, image]
    waiting = client.chat([*opening, first.message, user(parts)], **fields).run_id
    failed = client.chat(text, **fields).run_id
    reaches(waiting, "awaiting_approval")
    client.post(f"/api/runs/{waiting}/feedback/", json={"score": 1, "note": markup})

    tails = ["", f"?q={markup}&model={markup}&since={markup}", f"{failed}/", f"{waiting}/"]
    tails += [f"{waiting}/{tail}/" for tail in ("messages", "messages/0", "live")]
    sessions = ["", f"{waiting}/", f"{failed}/", f"?order={markup}&after={markup}"]
    last = len(steps(first.run_id)) - 1
    tails += [f"{first.run_id}/{tail}" for tail in ("", f"steps/{last}/", "steps/0/request/")]
    for path in [
        "/admin/",
        *(f"/admin/sessions/{tail}" for tail in sessions),
        *(RUNS + tail for tail in tails),
    ]:
        response = page.goto(server + path)
        assert response.status == 200 and "data-planted" in response.text(), path
        live = "[data-planted], body img[src^=http], [href^='javascript:alert']"
        assert page.locator(live).count() == 0, path
    assert watcher.seen == []
