import pytest
from django.core.files.uploadedfile import SimpleUploadedFile as Upload

from sotto_app.models import ApiKey, Model, Skill, SkillVersion, Tool
from sotto_app.services.gateway.keys import create_key
from sotto_app.services.skills import editing

LIST = "/admin/sotto_app/skill/"


def in_force(name="haiku"):
    return Skill.objects.get(name=name).in_force


def test_each_save_is_a_version_with_its_author(ann, bob):
    ann.add(keywords="Haiku, tanka", examples="One\r\n\r\nTwo", frontmatter="license: MIT")
    bob.open().save(body="Count\r\nagain.")
    assert [(v.number, v.author, v.body) for v in SkillVersion.objects.all()] == [
        (2, "bob", "Count\nagain."),
        (1, "ann", "Count."),
    ]
    saved = in_force()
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
    ann.open().save(body="New.", examples="two lines\nthird")
    odd["examples"].append("third")
    assert in_force().content | odd == in_force().content


def test_a_limit_to_a_deleted_key_outlasts_a_save(ann):
    key = create_key("billing")[0].pk
    ann.add(only_keys=[key])
    ApiKey.objects.all().delete()
    ann.open().save(body="New.")
    assert (in_force().number, in_force().only_keys) == (2, [key])


def test_an_upload_outlasts_a_refused_save_and_is_only_ever_shown_as_text(ann):
    refused = ann.add(name="Bad", upload=Upload("x.html", b"<script>"), folder="docs")
    editor = refused.save(name="haiku")
    url = f"{LIST}versions/{in_force().pk}/file/?path=docs/x.html"
    assert '<pre class="sotto-code">&lt;script&gt;' in ann.get(url).text
    assert ann.get(f"{url}&download")["Content-Disposition"].startswith("attachment")
    editor.save(remove="docs/x.html")
    assert in_force().files == {}
    assert ann.get(url).status_code == 200


def test_saving_warns_of_a_skill_that_would_win_an_example(ann):
    ann.add()
    editor = ann.add(name="tax", description="Work out tax.", examples="Haiku poems on seasons")
    assert "The skill haiku would win" in editor.text


def test_edits_to_different_fields_are_both_kept(ann, bob):
    anns, bobs = ann.add(examples="old\nkept"), bob.open()
    anns.save(body="Ann's.", examples="kept\nann")
    assert (
        "Version 2 by ann came first" in bobs.save(keywords="bob", examples="old\nkept\nbob").text
    )
    saved = in_force()
    assert (saved.body, saved.keywords, saved.examples) == (
        "Ann's.",
        ["bob"],
        ["kept", "bob", "ann"],
    )


def test_edits_to_one_field_show_both_texts_before_either_is_replaced(ann, bob):
    anns, bobs = ann.add(), bob.open()
    anns.save(body="First.", keywords="ann")
    clash = bobs.save(body="Second.")
    assert "ann changed this skill" in clash.text
    assert "<del>First</del>" in clash.text
    assert in_force().body == "First."
    clash.save()
    assert (in_force().body, in_force().keywords) == ("Second.", ["ann"])


def test_a_save_does_not_publish_a_draft_that_its_author_has_not_seen(ann, bob):
    anns, bobs = ann.add(), bob.open()
    anns.save("_draft", body="Not ready.")
    assert "They saved draft 2" in bobs.save(keywords="bob").text
    assert in_force().number == 1


def test_text_written_into_a_skill_that_was_deleted_meanwhile_is_kept(ann):
    editor = ann.add(upload=Upload("a.md", b"a"))
    Skill.objects.all().delete()
    again = editor.save(body="Mine.")
    assert "deleted this skill" in again.text
    again.save()
    assert (in_force().body, list(in_force().files)) == ("Mine.", ["a.md"])


def test_a_draft_is_not_in_force_until_it_is_published(ann):
    editor = ann.add().save("_draft", body="Draft.")
    assert "haiku@2" in editor.text
    assert in_force().body == "Count."
    editor.save()
    assert in_force().body == "Draft."


def test_a_deleted_skill_comes_back_with_its_versions(ann):
    editor = ann.add().save(body="Last.")
    restore = f"{LIST}versions/{in_force().pk}/restore/"
    ann.post(f"{editor.url}delete/", {"post": "yes"})
    assert restore in ann.get(f"{LIST}deleted/").text
    ann.post(restore)
    assert (in_force().body, Skill.objects.get().versions.count()) == ("Last.", 3)


def test_a_deleted_skill_gets_back_the_links_whose_other_end_is_still_there(ann):
    editor, model = ann.add(), Model.objects.create(name="poet")
    model.skills.add(skill := Skill.objects.get())
    kept, gone = (skill.tools.create(name=name) for name in ("kept", "gone"))
    assert "can be restored" in ann.get(f"{editor.url}delete/").text
    ann.post(LIST, {"action": "delete_selected", "_selected_action": skill.pk, "post": "yes"})
    gone.delete()
    assert not model.skills.exists()
    ann.post(f"{LIST}versions/{skill.current_id}/restore/")
    assert list(Tool.objects.filter(skills__default_for=model)) == [kept]


def test_trying_uses_the_unsaved_form_and_saves_nothing(ann):
    editor = ann.add()
    assert "No skill would fire" in editor.try_request("A tanka, please")
    assert "Would fire: haiku" in editor.try_request("A tanka, please", keywords="tanka")
    assert in_force().number == 1


def test_a_fix_publishes_the_example_and_not_the_unsaved_text(ann):
    result = ann.add().try_request("A tanka, please", body="Unsaved.", lesson="+haiku")
    assert "Would fire: haiku" in result
    assert (in_force().examples, in_force().body) == (["A tanka, please"], "Count.")


def test_a_long_text_is_compared_around_its_changes(ann):
    lines = [f"line {number}" for number in range(20_000)]
    editor = ann.add(body="\n".join(lines))
    editor.save(body="\n".join(lines).replace("line 9999\n", "line changed\n"))
    text = ann.get(f"{LIST}versions/{in_force().pk}/").text
    assert "line <del>9999</del>" in text
    assert "9993 unchanged lines" in text
