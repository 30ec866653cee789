import pytest
from playwright.sync_api import expect

from sotto_app.models import Skill
from tests.support.browser import sign_in
from tests.support.servers import PASSWORD
from tests.support.upstream import Say

LIST = "/admin/sotto_app/skill/"
REQUEST = "Give me seventeen syllables on frost"


def try_request(page, text):
    page.fill("#try-text", text)
    page.press("#try-text", "Enter")
    return page.locator("[data-skill=haiku]")


def publish(page):
    page.click("[name=_publish]")
    page.click("[name=publish]")
    expect(page.get_by_text("Published haiku as version")).to_be_visible()


def attach(page, name):
    page.set_input_files("[name=upload]", {"name": name, "mimeType": "", "buffer": name.encode()})
    expect(page.locator("#skill-files")).to_contain_text(name)


def test_a_skill_is_created_tried_fixed_edited_compared_restored_exported_and_imported(
    admin_page, sotto, upstream, tmp_path
):
    page = admin_page

    def sent_upstream():
        sotto.chat(REQUEST)
        return str(upstream.bodies[-1]["messages"])

    page.goto(sotto.url + LIST)
    page.click("text=Write a skill")
    page.fill("[name=name]", "haiku")
    page.fill("[name=description]", "Write haiku poems about the seasons.")
    page.fill("[name=body]", "Use **three** lines. <img src=x onerror=fail()>")
    page.set_input_files("[name=upload]", {"name": "kigo.md", "mimeType": "", "buffer": b"Frost"})
    page.click("#body-toggle")
    expect(page.locator("#body-preview strong")).to_have_text("three")
    expect(page.locator("#body-preview")).to_contain_text("<img")
    expect(page.locator("#body-size")).to_contain_text("About 15 tokens")
    expect(try_request(page, "A haiku poem about the seasons")).to_contain_text("Fires")
    publish(page)

    expect(try_request(page, REQUEST)).to_contain_text("Does not fire")
    assert "three" not in sent_upstream()
    page.click("[data-skill=haiku] >> text=Should fire")
    expect(page.locator("[data-skill=haiku]")).to_contain_text("one of this skill's examples")
    assert "three" not in sent_upstream()
    publish(page)
    assert "three" in sent_upstream()

    page.fill("[name=body]", "Use **four** lines.")
    publish(page)
    assert "four" in sent_upstream()

    page.get_by_role("link", name="Versions").click()
    page.click("[data-version='3'] >> text=Compare")
    expect(page.locator("del").first).to_have_text("three")
    expect(page.locator("ins")).to_have_text("four")
    page.go_back()
    page.click("[data-version='2'] >> text=Restore")
    page.click("[name=publish]")
    expect(page.get_by_text("Published haiku as version 4")).to_be_visible()
    assert "three" in sent_upstream()

    with page.expect_download() as download:
        page.get_by_role("link", name="Export").click()
    download.value.save_as(tmp_path / "haiku.zip")
    before = Skill.objects.get().live.content
    assert list(before["files"]) == ["kigo.md"]
    page.click("text=Delete skill")
    page.click("#content [type=submit]")
    expect(page.get_by_text("Deleted 1 skill")).to_be_visible()
    assert "three" not in sent_upstream()

    page.get_by_role("link", name="Import").click()
    page.set_input_files("[name=file]", tmp_path / "haiku.zip")
    expect(page.locator("#import-preview")).to_contain_text("1 added")
    assert not Skill.objects.exists()
    page.click("text=Publish 1 skill")
    expect(page.get_by_text("Imported: 1 added")).to_be_visible()
    expect(try_request(page, REQUEST)).to_contain_text("Fires")
    assert Skill.objects.get().live.content == before

    page.click("text=Should not fire")
    expect(page.locator("#try-result")).to_contain_text("No skill would fire")
    page.click("text=review and publish it")
    page.click("[name=publish]")
    expect(page.get_by_text("Published haiku")).to_be_visible()
    assert "three" not in sent_upstream()

    for path, text in {"SKILL.md": "---\ndescription: Rhyme.\n---\n", "a/b.txt": ""}.items():
        (tmp_path / "set/limerick" / path).parent.mkdir(parents=True)
        (tmp_path / "set/limerick" / path).write_text(text)
    page.goto(f"{sotto.url}{LIST}import/")
    page.set_input_files("[name=folder]", tmp_path / "set")
    page.click("text=Publish 1 skill")
    expect(page.get_by_text("Imported: 1 added")).to_be_visible()
    assert list(Skill.objects.get(name="limerick").live.files) == ["a/b.txt"]


@pytest.fixture
def editors(admin_page, sotto, django_user_model):
    """Two browsers with their own sessions, both on the page of one published skill."""
    sotto.post("/api/skills/", json={"name": "haiku", "description": "Poems.", "body": "Count."})
    django_user_model.objects.create_superuser("bob", password=PASSWORD)
    bob = admin_page.context.browser.new_context(viewport=admin_page.viewport_size).new_page()
    sign_in(bob, sotto.url, "bob")
    for page in (admin_page, bob):
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(f"{sotto.url}{LIST}{Skill.objects.get().pk}/change/")
    return admin_page, bob


def test_two_editors_see_each_clash_and_lose_nothing(editors):
    ann, bob = editors
    for page, name in ((ann, "ann"), (bob, "bob")):
        page.fill("[name=body]", f"By {name}.")
        attach(page, f"{name}.md")
        page.press("[name=name]", "Enter")
    ann.click("[name=_save]")
    expect(ann.get_by_text("This is the draft")).to_be_visible()
    bob.click("[name=_save]")
    expect(bob.locator("[role=alert] del")).to_have_text("ann")
    expect(bob.locator("[name=body]")).to_have_value("By bob.")
    assert Skill.objects.get().live.number == 1

    bob.fill("[name=body]", "By both.")
    publish(bob)
    ann.click("text=Discard the draft")
    expect(ann.get_by_text("Nothing was discarded")).to_be_visible()
    live = Skill.objects.get().live
    assert (live.body, sorted(live.files)) == ("By both.", ["ann.md", "bob.md"])

    ann.fill("[name=description]", "Short poems.")
    ann.click("[name=_publish]")
    expect(ann.locator("[name=publish]")).to_be_visible()
    bob.fill("[name=description]", "Long poems.")
    publish(bob)
    ann.click("[name=publish]")
    expect(ann.get_by_text("Not published.")).to_be_visible()
    expect(ann.locator("del")).to_have_text("Long")
    assert Skill.objects.get().live.description == "Long poems."


def test_typed_text_outlasts_a_reload_an_expired_login_and_a_deletion(editors, sotto):
    ann, bob = editors
    bob.fill("[name=body]", "An hour's work.")
    attach(bob, "notes.md")
    ann.fill("[name=keywords]", "ann")
    publish(ann)
    bob.reload()
    expect(bob.get_by_text("Your unsaved text has been put back")).to_be_visible()
    expect(bob.locator("#skill-files")).to_contain_text("notes.md")

    bob.context.clear_cookies()
    bob.click("[name=_save]")
    expect(bob.locator("#submit-row")).to_contain_text("You are signed out")
    sign_in(bob.context.new_page(), sotto.url, "bob")
    sotto.delete("/api/skills/haiku/")
    bob.click("[name=_save]")
    expect(bob.get_by_text("someone has deleted this skill")).to_be_visible()
    publish(bob)
    live = Skill.objects.get().live
    assert (live.body, list(live.files), live.keywords) == (
        "An hour's work.",
        ["notes.md"],
        ["ann"],
    )
    expect(bob.locator("#restored")).to_be_hidden()


def test_a_draft_is_tried_beside_the_live_version_and_a_bad_file_is_flagged_at_once(
    admin_page, sotto, upstream
):
    page = admin_page
    upstream.script = lambda body: Say("Four." if "FOUR" in str(body) else "Three.")
    sotto.post("/api/skills/", json={"name": "haiku", "description": "Poems.", "body": "THREE"})
    sotto.patch("/api/skills/haiku/", json={"body": "FOUR", "draft": True})
    page.goto(f"{sotto.url}{LIST}{Skill.objects.get().pk}/change/")
    page.click("#answer-panel summary")
    page.fill("#answer-text", "How many lines?")
    page.fill("#answer-form [name=model]", "scripted")
    page.click("#answer-form button")
    expect(page.locator("#answer-form .sotto-prose")).to_have_text(["Three.", "Four."])

    file = {"name": "old.txt", "mimeType": "", "buffer": "Tromsø".encode("cp1252")}
    page.set_input_files("[name=upload]", file)
    expect(page.locator("#skill-files")).to_contain_text("It is not UTF-8 text")
    assert Skill.objects.get().draft.files == {}
