import pytest

from sotto_app.models import Skill, SkillVersion
from sotto_app.services.skills import editing
from sotto_app.services.skills.transfer import import_skills_dir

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
        return {str(skill.live): skill.live.body for skill in Skill.objects.all()}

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
            {"haiku@3": "Two."},
        ),
        (lambda skill: editing.edit(skill, {"name": "poem"}, ANN), {"poem@4": "Two."}),
        (editing.delete, {}),
    ],
    ids=["edit", "draft", "rename", "deletion"],
)
def test_a_changed_file_never_undoes_what_was_done_in_the_admin(start, change, after):
    start("One.")
    change(Skill.objects.get())
    assert start("Two.") == after


def test_a_bad_file_is_logged_and_stops_nothing(start, tmp_path, caplog):
    (tmp_path / "bad").mkdir()
    (tmp_path / "bad/SKILL.md").write_text("No frontmatter.")
    assert start("One.") == {"haiku@1": "One."}
    assert "bad/SKILL.md:1: refused" in caplog.text


def test_an_added_example_and_a_changed_file_are_merged(start):
    start("One.")
    editing.edit(Skill.objects.get(), {"examples": ["Taught"]}, ANN)
    assert list(start("Two.").values()) == ["Two."]
    assert start("Three.") == start("Three.")
    skill = Skill.objects.get()
    assert (skill.live.body, skill.live.examples) == ("Three.", ["Taught"])


def test_a_file_that_goes_back_ends_its_clash(start):
    start("One.")
    editing.edit(Skill.objects.get(), {"body": "Mine."}, ANN)
    start("Two.")
    assert Skill.objects.get().file_conflict
    assert start("One.") == {"haiku@2": "Mine."}
    assert not Skill.objects.get().file_conflict


def test_a_new_file_never_replaces_a_skill_of_the_same_name(start):
    editing.create({"name": "haiku", "description": "Poems.", "body": "Mine."}, ANN)
    assert start("One.") == start("Two.") == {"haiku@1": "Mine."}
    assert Skill.objects.get().file_conflict
