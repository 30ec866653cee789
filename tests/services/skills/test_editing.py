import pytest
from hypothesis import given
from hypothesis import strategies as st

from sotto_app.models import SkillVersion
from sotto_app.services.skills.merging import merge

# Rows as 0.1.0 stored them: name, number, draft, source, and the skill (none if it was deleted).
UPGRADE = """
from django.core.management import call_command
from django.db import connection
from django.db.migrations.executor import MigrationExecutor

released = [("sotto_app", "0002_search_index")]
old = MigrationExecutor(connection).migrate(released).apps
Skill, Version = (old.get_model("sotto_app", name) for name in ("Skill", "SkillVersion"))
tool = old.get_model("sotto_app", "Tool").objects.create(name="look")
for name, number, draft, source, owner in [
    ("haiku", 1, False, "folder", "poem"), ("haiku", 2, True, "admin", "poem"),
    ("poem", 3, False, "admin", "poem"), ("poem", 4, True, "admin", "poem"),
    ("idea", 1, True, "admin", "idea"),
    ("gone", 1, False, "api", None), ("gone", 2, True, "admin", None),
    ("again", 1, False, "api", None), ("again", 2, False, "api", "again"),
]:
    skill = Skill.objects.get_or_create(name=owner)[0] if owner else None
    version = Version.objects.create(
        skill=skill, name=name, number=number, draft=draft, source=source,
        lost_links={"tools": [tool.pk, 99], "default_for": []} if name == "gone" else {},
    )
    if skill:
        skill.latest = version
        skill.current = skill.current if draft and skill.current else version
        skill.save()
call_command("migrate", verbosity=0)

from sotto_app import models
for s in models.Skill.with_deleted.order_by("name", "pk"):
    base = s.draft and s.draft.base
    facts = (s.live, s.draft, base, s.file_version, s.versions.count(), *s.tools.all())
    print(s.name, "deleted" if s.deleted_at else "kept", *facts)
"""


@pytest.mark.parametrize("vendor", ["sqlite", "postgresql"])
def test_released_skills_keep_their_drafts_history_and_links(site, request, vendor):
    if vendor == "postgresql":
        site.variables["DATABASE_URL"] = request.getfixturevalue("postgres").new_database()
    ran = site.run("shell", "--no-imports", "-c", UPGRADE)
    assert ran.stdout.splitlines() == [
        "again kept again@2 None None None 1",
        "again deleted again@1 None None None 1",
        "gone deleted gone@1 gone@2 gone@1 None 2 look",
        "idea kept None idea@1 None None 1",
        "poem kept poem@3 poem@4 poem@3 haiku@1 4",
    ], ran.stderr


EDITS = st.dictionaries(st.integers(0, 11), st.sampled_from(["change", "add", "drop"]), max_size=3)


@given(EDITS, EDITS)
def test_a_clean_merge_of_instructions_holds_both_edits(my_edits, their_edits):
    def apply(edits, author):
        lines = []
        for at in range(12):
            if edits.get(at) in ("change", "add"):
                lines.append(f"{author} {at}")
            if edits.get(at) in (None, "add"):
                lines.append(f"old {at}")
        return lines

    old, my, their = apply({}, ""), apply(my_edits, "my"), apply(their_edits, "their")
    merged = merge(*(SkillVersion(body="\n".join(lines)) for lines in (old, my, their)))
    lines = merged.version.body.split("\n")
    if merged.conflicts:
        assert any(abs(mine - theirs) < 2 for mine in my_edits for theirs in their_edits)
        assert lines == my
    else:
        assert set(lines) == ({*my, *their} - set(old)) | (set(my) & set(their))
        assert lines == sorted(lines, key=lambda line: int(line.split()[1]))
