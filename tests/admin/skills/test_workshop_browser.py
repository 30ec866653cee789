from playwright.sync_api import expect

from sotto_app.models import Skill

LIST = "/admin/sotto_app/skill/"
REQUEST = "Give me seventeen syllables on frost"


def try_request(page, text):
    page.fill("#try-text", text)
    page.press("#try-text", "Enter")
    return page.locator("[data-skill=haiku]")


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
    page.click("[name=_continue]")

    expect(try_request(page, REQUEST)).to_contain_text("Does not fire")
    assert "three" not in sent_upstream()
    page.click("[data-skill=haiku] >> text=Should fire")
    expect(page.locator("[data-skill=haiku]")).to_contain_text("one of this skill's examples")
    assert "three" in sent_upstream()

    page.fill("[name=body]", "Use **four** lines.")
    page.click("[name=_save]")
    expect(page.get_by_text("Saved haiku as version 3")).to_be_visible()
    assert "four" in sent_upstream()

    page.click("#result_list >> text=haiku")
    page.get_by_role("link", name="Versions").click()
    page.click("[data-version='3'] >> text=Compare")
    expect(page.locator("del").first).to_have_text("three")
    expect(page.locator("ins")).to_have_text("four")
    page.go_back()
    page.click("[data-version='2'] >> text=Restore")
    expect(page.get_by_text("Restored version 2 of haiku as version 4")).to_be_visible()
    assert "three" in sent_upstream()

    with page.expect_download() as download:
        page.get_by_role("link", name="Export").click()
    download.value.save_as(tmp_path / "haiku.zip")
    before = Skill.objects.get().in_force.content
    assert list(before["files"]) == ["kigo.md"]
    page.click("text=Delete skill")
    page.click("#content [type=submit]")
    assert "three" not in sent_upstream()

    page.get_by_role("link", name="Import").click()
    page.set_input_files("[name=file]", tmp_path / "haiku.zip")
    expect(page.locator("#import-preview")).to_contain_text("1 added")
    assert not Skill.objects.exists()
    page.click("text=Import 1 skill")
    expect(try_request(page, REQUEST)).to_contain_text("Fires")
    assert Skill.objects.get().in_force.content == before

    page.click("text=Should not fire")
    expect(page.locator("#try-result")).to_contain_text("No skill would fire")
    assert "three" not in sent_upstream()

    for path, text in {"SKILL.md": "---\ndescription: Rhyme.\n---\n", "a/b.txt": ""}.items():
        (tmp_path / "set/limerick" / path).parent.mkdir(parents=True)
        (tmp_path / "set/limerick" / path).write_text(text)
    page.get_by_role("link", name="Import").click()
    page.set_input_files("[name=folder]", tmp_path / "set")
    page.click("text=Import 1 skill")
    expect(page.get_by_text("Imported: 1 added")).to_be_visible()
    assert list(Skill.objects.get(name="limerick").in_force.files) == ["a/b.txt"]
