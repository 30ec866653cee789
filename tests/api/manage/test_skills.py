import io
import json
import zipfile

import pytest

from sotto_app.models import ApiKey, Skill, SkillFile

HAIKU = {"name": "haiku", "description": "Write haiku poems about seasons.", "body": "Count to 17."}
FILE = b"---\nname: haiku\ndescription: Write haiku.\nlicense: MIT\nodd: [1, two]\n---\nCount.\n"


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, data in files.items():
            archive.writestr(path, data)
    return buffer.getvalue()


@pytest.fixture
def haiku(sotto):
    created = sotto.post("/api/skills/", json=HAIKU)
    assert created.status_code == 201, created.text
    return "/api/skills/haiku/"


@pytest.mark.parametrize("method", ["PATCH", "PUT"])
def test_a_write_is_a_new_version_that_keeps_the_other_fields(sotto, haiku, method):
    sotto.request(method, haiku, json={"keywords": "Haiku, tanka"})
    [skill] = sotto.get("/api/skills/").json()["results"]
    assert skill | HAIKU == skill
    assert (skill["version"], skill["keywords"], skill["examples"]) == (2, ["haiku", "tanka"], [])
    assert skill["author"] == "the key administrator"


def test_a_stale_version_is_a_conflict(sotto, haiku):
    assert sotto.patch(haiku, json={"body": "First.", "version": 1}).status_code == 200
    assert sotto.put(haiku, json=HAIKU | {"version": 1}).status_code == 409
    assert sotto.get(haiku).json()["body"] == "First."


def test_a_write_with_draft_keeps_a_draft_until_it_is_published(sotto, haiku):
    saved = sotto.patch(haiku, json={"body": "Draft.", "draft": True}).json()
    assert (saved["body"], saved["draft"], saved["version"]) == ("Draft.", True, 2)
    live = sotto.patch(haiku, json={"keywords": ["live"]}).json()
    assert (live["body"], live["draft"], live["draft_version"]) == (HAIKU["body"], False, 2)
    draft = sotto.get(f"{haiku}?draft=true").json()
    assert draft == saved
    assert sotto.put(haiku, json=draft | {"draft": False}).status_code == 200
    live = sotto.get(haiku).json()
    assert (live["body"], live["keywords"], live["draft_version"]) == ("Draft.", ["live"], None)


def test_a_draft_that_clashes_with_the_live_version_is_a_conflict(sotto, haiku):
    sotto.patch(haiku, json={"body": "Draft.", "draft": True})
    assert sotto.patch(haiku, json={"body": "B.", "draft": True, "version": 1}).status_code == 409
    sotto.patch(haiku, json={"body": "Live."})
    assert sotto.patch(haiku, json={"version": 2}).status_code == 409
    assert sotto.delete(f"{haiku}?version=2").status_code == 409
    assert sotto.delete(f"{haiku}?version=3").status_code == 204


def test_a_skill_created_as_a_draft_reaches_no_request(sotto):
    created = sotto.post("/api/skills/", json=HAIKU | {"draft": True}).json()
    assert sotto.put("/api/skills/haiku/", json=created).json()["draft"] is True
    assert sotto.chat(skills=["haiku"]).status == 400
    sotto.patch("/api/skills/haiku/", json={})
    assert sotto.chat(skills=["haiku"]).status == 200


def test_a_deleted_skills_version_numbers_are_not_used_again(sotto, haiku):
    assert sotto.delete(haiku).status_code == 204
    assert sotto.get(haiku).status_code == 404
    assert sotto.post("/api/skills/", json=HAIKU).json()["version"] == 2


def test_a_bad_skill_is_refused_with_the_field_named(sotto, haiku):
    for field, value in [
        ("name", "Not Standard"),
        ("name", "haiku"),
        ("name", 7),
        ("description", ""),
        ("description", "x" * 1025),
        ("body", "nul \0"),
        ("body", "half \ud800"),
        ("body", "x" * 2**20),
        ("examples", "not a list"),
        ("examples", [None]),
        ("only_keys", [10**30]),
        ("frontmatter", {"a": "\0"}),
        ("frontmatter", {"keywords": "smuggled"}),
    ]:
        body = json.dumps(HAIKU | {"name": "other", field: value})
        headers = {"Content-Type": "application/json"}
        refused = sotto.post("/api/skills/", content=body, headers=headers)
        assert (refused.status_code, list(refused.json())) == (400, [field]), value
    assert Skill.objects.count() == 1


def test_an_ordinary_key_is_refused(new_client):
    client = new_client()
    for path in ("", "export.zip", "match/"):
        assert client.get(f"/api/skills/{path}").status_code == 403
    for path in ("", "import/", "match/"):
        assert client.post(f"/api/skills/{path}", json={}).status_code == 403


def test_match_says_what_fires_and_why(sotto, haiku):
    sotto.post("/api/skills/", json=HAIKU | {"name": "tax", "keywords": ["vat"]})
    found = sotto.post("/api/skills/match/", json={"text": "How much VAT is due?"}).json()
    assert found["matcher"] == "words"
    assert [(r["name"], r["fired"]) for r in found["results"]] == [("tax", True), ("haiku", False)]
    assert "vat" in found["results"][0]["reason"]


@pytest.mark.parametrize("name", ["match", "import", "export", "Team/My Skill@v1.2"])
def test_any_imported_name_can_be_read_and_edited(sotto, name):
    sotto.post("/api/skills/import/", content=FILE.replace(b"haiku", name.encode(), 1))
    assert sotto.patch(f"/api/skills/{name}/", json={"body": "New."}).status_code == 200
    assert sotto.get(f"/api/skills/{name}/").json()["body"] == "New."


def test_a_preview_reports_and_saves_nothing(sotto, haiku):
    files = {"haiku/SKILL.md": FILE, "bad/SKILL.md": "Nothing."}
    upload = {"file": ("skills.zip", zipped(files))}
    report = sotto.post("/api/skills/import/?preview=true", files=upload).json()
    assert report["changed"] == ["haiku"]
    assert [(p["path"], p["line"]) for p in report["problems"]] == [("bad/SKILL.md", 1)]
    assert sotto.get(haiku).json()["version"] == 1


def test_import_after_export_loses_nothing(sotto):
    path, key = "/api/skills/haiku/", ApiKey.objects.get().pk
    sotto.post("/api/skills/import/", content=zipped({"haiku/SKILL.md": FILE, "haiku/a": b"\xff"}))
    changes = {"enabled": False, "only_models": ["gpt-*"], "only_keys": [key], "examples": ["a\nb"]}
    before = sotto.patch(path, json=changes).json()
    archive = sotto.get("/api/skills/export.zip").content
    assert sotto.post("/api/skills/import/", content=archive).json()["unchanged"] == ["haiku"]
    sotto.delete(path)
    sotto.post("/api/skills/import/", content=archive)
    after = sotto.get(path).json()
    assert {name for name in before if before[name] != after[name]} == {"version", "updated_at"}
    assert after["frontmatter"] == {"license": "MIT", "odd": [1, "two"]}
    assert [bytes(file.data) for file in SkillFile.objects.all()] == [b"\xff"]


def test_a_skill_limited_to_keys_that_are_not_here_arrives_disabled(sotto):
    file = FILE.replace(b"license: MIT", b"metadata: {sotto-keys: billing}")
    report = sotto.post("/api/skills/import/", content=file).json()
    assert "billing" in report["problems"][0]["message"]
    assert sotto.get("/api/skills/haiku/").json()["enabled"] is False


def test_an_oversize_or_unreadable_import_is_refused(sotto, configure):
    assert sotto.post("/api/skills/import/", content=b"PK\x03\x04 cut").status_code == 400
    configure(SOTTO_MAX_IMPORT_BYTES=10)
    refused = sotto.post("/api/skills/import/", content=FILE)
    assert refused.status_code == 413
    assert "SOTTO_MAX_IMPORT_BYTES" in refused.text
