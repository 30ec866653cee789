import io
import re
import zipfile

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile as Upload

from sotto_app.models import Skill, SkillVersion
from sotto_app.services.skills.editing import Author
from sotto_app.services.skills.transfer import import_bundle, import_skills_dir, read_uploads

LIST = "/admin/sotto_app/skill/"
FILE = b"---\nname: haiku\ndescription: Write haiku.\n---\nCount twice."


def imported(files):
    import_bundle(read_uploads(files), Author("ann", SkillVersion.Source.IMPORT))


def pages():
    skill = Skill.objects.get()
    version = f"versions/{skill.live_id}/"
    own = [f"{skill.pk}/{page}/" for page in ("change", "history", "export")]
    paths = ["", "try/", "export/", "deleted/", version, f"{version}file/?path=a", *own]
    paths.append(f"{version}publish/")
    return [LIST + path for path in paths]


def test_the_pages_need_permission_to_view_and_a_reader_changes_nothing(person):
    imported({"haiku/SKILL.md": FILE, "haiku/a": b"a"})
    reader, stranger, skill = person("reader", "view"), person("stranger"), Skill.objects.get()
    assert {reader.get(url, follow=True).status_code for url in pages()} == {200}
    assert {stranger.get(url).status_code for url in pages()} == {403}
    assert 'name="_save"' not in reader.get(f"{LIST}{skill.pk}/change/").text
    for path in (
        "add",
        "import",
        "try",
        f"{skill.pk}/change",
        f"versions/{skill.live_id}/publish",
        f"{skill.pk}/discard",
        f"{skill.pk}/dismiss",
        f"{skill.pk}/undelete",
        f"{skill.pk}/attach",
        f"{skill.pk}/delete",
    ):
        assert reader.post(f"{LIST}{path}/", {"text": "a", "add_to": "+haiku"}).status_code == 403
    assert SkillVersion.objects.count() == 1


def test_markup_in_a_skill_stays_text_on_every_page(ann):
    markup = "<script>alert(1)</script>"
    file = f"---\nname: {markup}\ndescription: {markup}\nexamples: [{markup}]\n---\n{markup}"
    imported({"x/SKILL.md": file.encode(), "x/a": markup.encode()})
    responses = [ann.get(url, follow=True) for url in pages() if "export" not in url]
    responses.append(ann.post(f"{LIST}try/", {"text": markup, "add_to": f"-{markup}"}))
    responses.append(ann.post(f"{LIST}preview/", {"body": markup}))
    assert {response.status_code for response in responses} == {200}
    assert not [response.request for response in responses if markup in response.text]


def test_odd_input_to_a_page_is_no_server_error(ann):
    editor, huge = ann.add(), "9" * 30
    version = f"{LIST}versions/{Skill.objects.get().live_id}/"
    for url in (
        *(f"{LIST}{path}" for path in (f"{huge}/change/", f"{huge}/export/", f"versions/{huge}/")),
        *(f"{LIST}{path}" for path in ("x/history/", "deleted/?page=x", "?q=%00", "?state=x")),
        *(f"{version}{query}" for query in (f"?against={huge}", "?against=²", "file/?path=%00")),
    ):
        assert ann.get(url).status_code in (200, 302, 404), url
    for fields in ({"add_to": "+\0"}, {"based_on": huge}, {"files": '{"a": 1}'}, {"files": "["}):
        assert editor.try_request("\0 haiku", **fields)


def test_the_list_makes_as_many_queries_for_many_skills_as_for_one(ann, django_assert_num_queries):
    def queries():
        ann.get(LIST)
        with django_assert_num_queries(20, exact=False) as captured:
            ann.get(LIST)
        return [query for query in captured if "revision" not in query["sql"]]

    ann.add()
    for_one = len(queries())
    imported({f"s{n}/SKILL.md": FILE.replace(b"haiku", b"s%d" % n) for n in range(60)})
    assert len(queries()) == for_one


def test_the_list_says_when_only_words_are_matched(ann, configure, tmp_path):
    configure(SOTTO_EMBEDDING_MODEL=str(tmp_path / "absent"))
    ann.add()
    assert "matched by words only" in ann.get(LIST).text


def test_a_preview_shows_what_is_added_changed_and_refused(ann):
    ann.add()
    files = {"a/haiku/SKILL.md": FILE, "a/new/skill.md": FILE.replace(b"haiku", b"new")}
    files["a/new/terms.pdf"] = b"%PDF-1.7 cut short"
    files["a/bad/SKILL.md"] = b"No frontmatter."
    uploads = [Upload("SKILL.md", data) for data in files.values()]
    fields = {"folder": uploads, "paths": "\r\n".join(files), "preview": "yes"}
    text = ann.post(f"{LIST}import/", fields).text
    assert "1 added, 1 changed, 0 unchanged, 1 refused" in text
    assert "a/bad/SKILL.md, line 1" in text
    assert "<ins> twice</ins>" in text
    assert "It is a damaged PDF" in text
    assert SkillVersion.objects.count() == 1


def test_an_empty_or_oversize_import_says_what_to_do(ann, configure):
    configure(SOTTO_MAX_IMPORT_BYTES=10)
    assert "Choose a SKILL.md" in ann.post(f"{LIST}import/", follow=True).text
    refused = ann.post(f"{LIST}import/", {"file": Upload("SKILL.md", FILE)}, follow=True)
    assert "SOTTO_MAX_IMPORT_BYTES" in refused.text


def test_the_selected_skills_are_exported(ann):
    ann.add()
    ann.add(name="other")
    chosen = {"action": "export", "_selected_action": Skill.objects.get(name="other").pk}
    assert zipfile.ZipFile(io.BytesIO(ann.post(LIST, chosen).content)).namelist() == [
        "other/SKILL.md"
    ]


def test_a_runs_request_can_be_tried_by_those_who_may_read_the_run(sotto, admin_client, ann):
    run_id = sotto.chat("A tanka, please").run_id
    url = f"{LIST}try/{run_id}/"
    assert url in admin_client.get(f"/admin/sotto_app/run/{run_id}/").text
    assert "A tanka, please</textarea>" in admin_client.get(url).text
    assert ann.get(url).status_code == 403


def test_a_draft_opens_in_the_playground(ann, admin_client):
    editor = ann.add().save(body="Draft.")
    link = re.search(
        r'href="([^"]+)">open it in the playground', admin_client.get(editor.action).text
    )
    assert '<option value="haiku@2" selected' in admin_client.get(link[1]).text


def test_a_skill_that_was_never_published_is_still_a_draft_after_export_and_import(ann):
    editor = ann.open(None).save(name="haiku", description="Poems.", body="Count.")
    archive = ann.get(f"{editor.url}export/").content
    Skill.objects.all().delete()
    preview = ann.import_files(archive)
    assert "Import 1 draft" in preview.text
    ann.import_files(archive, state=preview.hidden["state"])
    skill = Skill.objects.get()
    assert (skill.live, skill.draft.enabled, skill.draft.frontmatter) == (None, True, {})


def test_an_import_names_a_waiting_draft_keeps_it_and_refuses_a_stale_preview(ann, bob):
    editor = ann.add().save(keywords="draft")
    preview = bob.import_files(FILE)
    assert "The draft by ann is waiting" in preview.text
    ann.open(query="?show=live").publish(body="Unseen.")
    assert "since the preview" in bob.import_files(FILE, state=preview.hidden["state"]).text
    assert Skill.objects.get().live.body == "Unseen."
    bob.import_files(FILE, state=bob.import_files(FILE).hidden["state"])
    editor.publish()
    live = Skill.objects.get().live
    assert (live.body, live.keywords) == ("Count twice.", ["draft"])


@pytest.mark.parametrize("choice", ["file", "admin"])
def test_a_clash_with_the_file_in_skills_dir_is_shown_and_settled(ann, settings, tmp_path, choice):
    def start(body):
        (tmp_path / "SKILL.md").write_bytes(FILE.replace(b"Count twice.", body))
        import_skills_dir()

    settings.SKILLS_DIR = tmp_path
    start(b"One.")
    assert "<code>SKILL.md</code> in <code>SKILLS_DIR</code>" in ann.open().text
    assert "differs from the file in: Instructions" in ann.open().publish(body="Mine.").text
    start(b"Two.")
    assert "Clashes with its file" in ann.get(LIST).text
    editor = ann.open()
    if choice == "file":
        review = ann.visit(re.search(r'href="([^"]+)">Compare, and use', editor.text)[1])
        assert "<del>Mine</del>" in review.text
        review.confirm()
    else:
        editor.press("dismiss")
    start(b"Two.")
    skill = Skill.objects.get()
    assert (skill.live.body, skill.file_conflict) == (
        "Two." if choice == "file" else "Mine.",
        False,
    )
