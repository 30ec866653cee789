import pytest

from sotto_app.models import Skill, SkillVersion
from sotto_app.services.skills import editing
from sotto_app.services.skills.importing import import_skills_dir

ANN = editing.Author("ann", SkillVersion.Source.ADMIN)


@pytest.fixture
def start(db, settings, tmp_path):
    """Writes the folder's one skill, imports it as a start would, and gives each skill's text."""
    settings.SKILLS_DIR = tmp_path
    (tmp_path / "haiku").mkdir()

    def with_text(body):
        (tmp_path / "haiku/SKILL.md").write_text(
            f"---\nname: haiku\ndescription: Poems.\n---\n{body}"
        )
        import_skills_dir()
        return {str(skill.in_force): skill.in_force.body for skill in Skill.objects.all()}

    return with_text


def test_a_skill_follows_its_file(start):
    assert start("One.") == start("One.") == {"haiku@1": "One."}
    assert start("Two.") == {"haiku@2": "Two."}


@pytest.mark.parametrize(
    ("change", "after"),
    [
        (lambda skill: editing.edit(skill, {"body": "Mine."}, ANN), {"haiku@2": "Mine."}),
        (
            lambda skill: editing.edit(skill, {"body": "Mine."}, ANN, draft=True),
            {"haiku@1": "One."},
        ),
        (lambda skill: editing.edit(skill, {"name": "poem"}, ANN), {"poem@2": "One."}),
        (lambda skill: skill.delete(), {}),
    ],
    ids=["edit", "draft", "rename", "deletion"],
)
def test_the_folder_never_undoes_what_was_done_in_the_admin(start, change, after):
    start("One.")
    change(Skill.objects.get())
    assert start("Two.") == after


def test_a_bad_file_is_logged_and_stops_nothing(start, tmp_path, caplog):
    (tmp_path / "bad").mkdir()
    (tmp_path / "bad/SKILL.md").write_text("No frontmatter.")
    assert start("One.") == {"haiku@1": "One."}
    assert "bad/SKILL.md:1: refused" in caplog.text
