import re

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile as Upload

from sotto_app.models import ApiKey, Model, Skill, SkillVersion, Tool
from sotto_app.services.access.keys import create_key
from sotto_app.services.skills import editing

LIST = "/admin/sotto_app/skill/"


def live(name="haiku"):
    return Skill.objects.get(name=name).live


def draft(name="haiku"):
    return Skill.objects.get(name=name).draft


def restore(person, number):
    return person.visit(f"{LIST}versions/{SkillVersion.objects.get(number=number).pk}/publish/")


def test_each_edit_is_a_version_with_its_author(ann, bob):
    ann.add(keywords="Haiku, tanka", examples="One\r\n\r\nTwo", frontmatter="license: MIT")
    bob.open().publish(body="Count\r\nagain.")
    assert [(v.number, v.author, v.body) for v in SkillVersion.objects.all()] == [
        (2, "bob", "Count\nagain."),
        (1, "ann", "Count."),
    ]
    saved = live()
    assert (saved.keywords, saved.examples) == (["haiku", "tanka"], ["One", "Two"])
    assert saved.frontmatter == {"license": "MIT"}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"name": "My Haiku"}, "Try my-haiku"),
        ({"description": ""}, "Add a description"),
        ({"keywords": "a\0"}, "Null characters"),
        ({"frontmatter": "just some words"}, "Line 1"),
        ({"frontmatter": "keywords: smuggled"}, "has a field of its own"),
        ({"only_keys": [99]}, "valid choice"),
        ({"upload": Upload("a.md", b"a"), "folder": "../up"}, "leaves the skill"),
    ],
)
def test_a_refused_save_says_why_and_keeps_the_text(ann, fields, message):
    editor = ann.add(body="An hour's work.", **fields)
    assert message in editor.text
    assert editor.fields["body"] == "An hour's work."
    assert not Skill.objects.exists()


def test_a_save_leaves_alone_what_the_form_cannot_spell(ann):
    odd = {"examples": ["two\nlines"], "keywords": ["a, b"], "frontmatter": {"v": "1.10", "n": 1}}
    editing.create({"name": "haiku", **odd}, editing.Author("", SkillVersion.Source.API))
    ann.open().publish(body="New.", examples="two lines\nthird")
    odd["examples"].append("third")
    assert live().content | odd == live().content


def test_a_limit_to_a_deleted_key_outlasts_a_save(ann):
    key = create_key("billing")[0].pk
    ann.add(only_keys=[key])
    ApiKey.objects.all().delete()
    ann.open().publish(body="New.")
    assert (live().number, live().only_keys) == (2, [key])


def test_an_upload_outlasts_a_refused_save_and_is_only_ever_shown_as_text(ann):
    refused = ann.add(name="Bad", upload=Upload("x.html", b"<script>"), folder="docs")
    editor = refused.publish(name="haiku")
    url = f"{LIST}versions/{live().pk}/file/?path=docs/x.html"
    assert '<pre class="sotto-code">&lt;script&gt;' in ann.get(url).text
    assert ann.get(f"{url}&download")["Content-Disposition"].startswith("attachment")
    editor.publish(remove="docs/x.html")
    assert live().files == {}
    assert ann.get(url).status_code == 200


def test_saving_warns_of_a_skill_that_would_win_an_example(ann):
    ann.add()
    fields = {"name": "tax", "description": "Work out tax.", "examples": "Haiku poems on seasons"}
    editor = ann.open(None).save(**fields)
    assert "The skill haiku would win" in editor.text
    assert "The skill haiku would win" in editor.review().text


def test_edits_to_different_fields_and_lines_are_both_kept(ann, bob):
    anns, bobs = ann.add(examples="old\nkept", body="One\n\nTwo"), bob.open()
    anns.publish(body="Ann\n\nTwo", examples="kept\nann")
    bobs.publish(body="One\n\nBob", keywords="bob", examples="old\nkept\nbob")
    assert (live().body, live().keywords) == ("Ann\n\nBob", ["bob"])
    assert live().examples == ["kept", "bob", "ann"]


def test_drafts_of_one_field_show_both_texts_before_either_is_replaced(ann, bob):
    anns, bobs = ann.add(), bob.open()
    anns.save(body="First.", keywords="ann")
    clash = bobs.save(body="Second.")
    assert "ann changed the draft" in clash.text
    assert "<del>First</del>" in clash.text
    assert draft().body == "First."
    assert "came first" not in clash.save().text
    assert (draft().body, draft().keywords, live().number) == ("Second.", ["ann"], 1)


def test_publishing_over_a_colleagues_text_shows_both(ann, bob):
    anns, bobs = ann.add(), bob.open()
    anns.publish(body="First.", keywords="ann")
    review = bobs.review(body="Second.")
    assert "also changed: Instructions" in review.text
    assert "<del>First</del>" in review.text
    again = bob.visit(re.search(r'href="([^"]+)">Edit first', review.text)[1])
    assert (again.fields["body"], live().body) == ("Second.", "First.")
    again.publish(body="First. Second.")
    assert (live().body, live().keywords) == ("First. Second.", ["ann"])


def test_nothing_is_published_from_a_stale_review(ann, bob):
    review = ann.add().review(body="Ann's.")
    bob.open().publish(body="Bob.")
    again = review.confirm()
    assert "Not published" in again.text
    assert "<del>Bob</del>" in again.text
    assert live().body == "Bob."


def test_a_double_click_saves_and_publishes_once(ann):
    editor = ann.add()
    editor.save(body="New.")
    review = editor.save(body="New.").review()
    review.confirm()
    assert "Version 2 is live" in review.confirm().text
    assert SkillVersion.objects.count() == 2


def test_discarding_on_a_stale_page_changes_nothing(ann, bob):
    stale = ann.add().save(body="Draft.")
    bob.open().publish(body="Bob's.", examples="new")
    assert "Nothing was discarded" in stale.press("discard").text
    newer = bob.open().save(body="Next.")
    stale.press("discard")
    assert draft().body == "Next."
    newer.press("discard")
    assert (live().body, live().examples, draft()) == ("Bob's.", ["new"], None)


def test_a_draft_goes_live_together_with_what_was_published_meanwhile(ann):
    editor = ann.add().save(body="Draft.")
    editing.edit(Skill.objects.get(), {"description": "Patched."}, editing.Author("", "api"))
    editor.publish()
    assert (live().body, live().description, draft()) == ("Draft.", "Patched.", None)


def test_a_discarded_draft_that_is_still_open_is_saved_whole(ann, bob):
    editor = ann.add().save(body="Draft.")
    bob.open().press("discard")
    editor.save(keywords="ann")
    assert (draft().body, draft().keywords) == ("Draft.", ["ann"])


@pytest.mark.parametrize("action", ["save", "publish"])
def test_two_editors_files_are_both_kept(ann, bob, action):
    anns, bobs = ann.add(), bob.open()
    getattr(anns, action)(upload=Upload("a.md", b"a"))
    getattr(bobs, action)(upload=Upload("b.md", b"b"))
    assert sorted((draft() or live()).files) == ["a.md", "b.md"]


def test_the_live_version_and_the_draft_are_edited_apart(ann, bob):
    assert "This is the draft" in ann.add().save(body="Not ready.").text
    editor = bob.open(query="?show=live")
    assert "This is the live version" in editor.text
    editor.publish(description="Fixed.")
    assert (live().description, live().body, draft().body) == ("Fixed.", "Count.", "Not ready.")
    ann.open().publish()
    assert (live().description, live().body) == ("Fixed.", "Not ready.")


def test_a_form_sent_without_a_button_publishes_nothing(ann):
    editor = ann.add()
    editor.post(editor.action, editor.fields | {"body": "Typed."})
    assert live().body == "Count."


def test_restoring_keeps_the_name_and_the_limits(ann):
    key = create_key("billing")[0].pk
    ann.add().publish(name="poem", body="New.", only_keys=[key], only_models="gpt-*")
    review = restore(ann, 1)
    assert [each.label for each in review.context["differences"]] == ["Instructions"]
    review.confirm()
    restored = live("poem")
    assert (restored.body, restored.only_keys, restored.only_models) == ("Count.", [key], ["gpt-*"])


def test_versions_compares_each_published_version_with_the_one_it_replaced(ann):
    editor = ann.add().save(body="Draft.").save(keywords="a").publish()
    rows = ann.get(f"{editor.url}history/").context["rows"]
    assert [fields for _, fields in rows] == [["Instructions", "Keywords"], None]
    drafts = ann.get(f"{editor.url}history/?drafts=1").context["rows"]
    assert [version.number for version, _ in drafts] == [2]


@pytest.mark.parametrize("action", ["save", "publish"])
def test_saving_a_skill_that_was_deleted_meanwhile_brings_it_back_whole(ann, bob, action):
    editor, model = ann.add(upload=Upload("a.md", b"a")), Model.objects.create(name="poet")
    model.skills.add(skill := Skill.objects.get())
    bob.open().ask_to_delete().confirm()
    again = getattr(editor, action)(body="Mine.")
    assert "someone has deleted this skill" in again.text
    assert not Skill.objects.exists()
    getattr(again, action)()
    back = model.skills.get()
    assert (back.pk, back.current.body, list(back.current.files)) == (skill.pk, "Mine.", ["a.md"])
    assert (bool(back.live), bool(back.draft)) == (action == "publish", action == "save")


def test_deleting_asks_again_if_the_skill_has_changed(ann, bob):
    stale = ann.add()
    bob.open().save(body="Draft.")
    asked = stale.ask_to_delete()
    assert "Changed since you last saw it" in asked.text
    bob.open().publish()
    again = asked.confirm()
    assert "Changed since you last saw it" in again.text
    assert Skill.objects.exists()
    again.confirm()
    assert not Skill.objects.exists()


def test_a_deleted_skill_comes_back_with_its_draft_and_links_once_it_is_published(ann):
    editor, model = ann.add().save(body="Draft."), Model.objects.create(name="poet")
    model.skills.add(skill := Skill.objects.get())
    kept, gone = (skill.tools.create(name=name) for name in ("kept", "gone"))
    chosen = {"action": "delete_selected", "_selected_action": skill.pk}
    editor.post(LIST, chosen).confirm()
    gone.delete()
    assert not model.skills.exists()
    assert f"{editor.url}undelete/" in ann.get(f"{LIST}deleted/").text
    review = editor.post(f"{editor.url}undelete/", {})
    assert live() is None
    review.confirm()
    assert (live().body, draft().body) == ("Count.", "Draft.")
    assert list(Tool.objects.filter(skills__default_for=model)) == [kept]


def test_a_deleted_skill_whose_name_is_taken_comes_back_under_another(ann):
    old = ann.add()
    old.ask_to_delete().confirm()
    ann.add(body="New.")
    refused = old.post(f"{old.url}undelete/", {})
    assert "already a skill called haiku" in refused.text
    refused.publish(name="poem")
    assert (live().body, live("poem").body) == ("New.", "Count.")


def test_tools_are_picked_with_the_text_and_offered_once_published(ann, sotto, upstream):
    Tool.objects.create(name="look", url=upstream.url)
    Tool.objects.create(name="idle", url=upstream.url, enabled=False)

    def list_offered():
        sotto.chat(skills=["haiku"])
        return [tool["function"]["name"] for tool in upstream.bodies[-1].get("tools", ())]

    editor = ann.add(frontmatter="allowed-tools: Bash(git add:*)")
    assert "idle (switched off)" in editor.text
    assert "Bash(git add:*) (not registered in Sotto)" in editor.text
    editor = editor.save(tools=[*editor.fields["tools"], "look", "idle"])
    assert list_offered() == []
    editor.publish()
    assert list_offered() == ["look"]
    assert live().frontmatter == {"allowed-tools": "Bash(git add:*) look idle"}


def test_someone_who_may_only_add_publishes_only_their_own_new_skill(ann, person):
    adder = person("adder", "add")
    assert "Published haiku" in adder.add().text
    review = ann.open().review(body="Ann's.")
    assert adder.post(review.path, review.hidden).status_code == 403


def test_trying_uses_the_unsaved_form_and_saves_nothing(ann):
    editor = ann.add()
    assert "No skill would fire" in editor.try_request("A tanka, please")
    assert "Would fire: haiku" in editor.try_request("A tanka, please", keywords="tanka")
    assert live().number == 1


def test_a_fix_on_the_skills_own_page_goes_into_the_form(ann):
    result = ann.add().try_request("A tanka, please", add_to="+haiku")
    assert "Would fire: haiku" in result
    assert 'data-sets="examples" value="A tanka, please"' in result
    assert SkillVersion.objects.count() == 1


def test_a_fix_of_any_length_elsewhere_goes_into_the_draft(ann):
    ann.add(keywords="haiku")
    text = "A haiku is quoted here. " * 200
    result = ann.post(f"{LIST}try/", {"text": text, "add_to": "-haiku"}).text
    assert "No skill would fire" in result
    assert (draft().counter_examples, live().counter_examples) == ([text.strip()], [])


def test_a_long_text_is_compared_around_its_changes(ann):
    lines = [f"line {number}" for number in range(20_000)]
    editor = ann.add(body="\n".join(lines))
    editor.publish(body="\n".join(lines).replace("line 9999\n", "line changed\n"))
    text = ann.get(f"{LIST}versions/{live().pk}/").text
    assert "line <del>9999</del>" in text
    assert "9993 unchanged lines" in text
