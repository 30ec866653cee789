"""Skills, and every version that they have had."""

import json
from hashlib import sha256
from typing import Any

from django.db import models

from sotto_app.models.fields import JSONTextField
from sotto_app.models.teams import make_team_field

INTERPRETERS = {"py": "python3", "sh": "bash", "bash": "bash"}  # by a script's file extension


class ExistingSkills(models.Manager["Skill"]):
    def get_queryset(self) -> models.QuerySet["Skill"]:
        return super().get_queryset().filter(deleted_at=None)


class Skill(models.Model):
    """What models and tools point at. It has a live version, a draft, or both.

    A deleted skill keeps its row. So the deletion can be undone, `SKILLS_DIR` can tell a deleted
    skill from a new one, and `name@number` means one text for ever.
    """

    cache_topic = "skills"

    name = models.CharField(max_length=255)  # the live version's, or else the draft's
    team = make_team_field()  # With none, it belongs to everyone.
    live = models.ForeignKey(
        "SkillVersion", models.SET_NULL, null=True, editable=False, related_name="+"
    )
    draft = models.ForeignKey(
        "SkillVersion", models.SET_NULL, null=True, editable=False, related_name="+"
    )
    deleted_at = models.DateTimeField(null=True, editable=False)
    source = models.ForeignKey(
        "SkillSource", models.SET_NULL, null=True, editable=False, related_name="skills"
    )
    # The skill's file, in its source or else in SKILLS_DIR, as it was last read, and whether that
    # could not be merged. A skill that has left its source has no path.
    file_version = models.ForeignKey(
        "SkillVersion", models.SET_NULL, null=True, editable=False, related_name="+"
    )
    file_path = models.TextField(blank=True, editable=False)
    file_conflict = models.BooleanField(default=False, editable=False)
    file_digest = models.CharField(max_length=64, blank=True, editable=False)  # of a source's file
    off_by_source = models.BooleanField(default=False, editable=False)  # because it left its source
    # The `files_digest` of each version whose scripts an administrator has allowed to run.
    approved_files = JSONTextField(default=list, editable=False)

    objects = ExistingSkills()
    with_deleted = models.Manager["Skill"]()

    class Meta:
        ordering = ["name"]
        constraints = [
            models.UniqueConstraint(
                fields=["name"], condition=models.Q(deleted_at=None), name="skill_name"
            )
        ]

    def __str__(self) -> str:
        return self.name

    @property
    def current(self) -> "SkillVersion":
        """Return the live version, or the draft of a skill that is not published."""
        version = self.live or self.draft
        assert version, "A skill is saved together with its first version."
        return version

    @property
    def needs_second_person(self) -> bool:
        return bool(self.team and self.team.second_person_publishes)

    @property
    def state(self) -> str:
        """Return a token that changes with the skill. An action names the state it was based on."""
        parts = (self.live_id, self.draft_id, self.file_version_id)
        flags = (self.file_conflict, bool(self.deleted_at))
        return "-".join(str(int(part or 0)) for part in (*parts, *flags))


class SkillVersion(models.Model):
    """One save. Its content never changes, and it is a draft until it is published."""

    class Source(models.TextChoices):
        ADMIN = "admin", "the admin"
        API = "api", "the API"
        IMPORT = "import", "an import"
        FOLDER = "folder", "SKILLS_DIR"
        GIT = "git", "git"
        IMPROVEMENT = "improve", "an improvement"

    CONTENT = (
        *("name", "description", "body", "keywords", "examples", "counter_examples"),
        *("enabled", "always_on", "by_name_only", "only_models", "only_keys", "public"),
        *("frontmatter", "files"),
    )

    skill = models.ForeignKey(Skill, models.CASCADE, related_name="versions")
    number = models.PositiveIntegerField()
    draft = models.BooleanField(default=False)
    author = models.CharField(max_length=200, blank=True)
    source = models.CharField(max_length=8, choices=Source)
    note = models.CharField(max_length=200, blank=True)
    commit = models.CharField(max_length=64, blank=True)  # of a version that a sync made
    created_at = models.DateTimeField(auto_now_add=True)
    # For a draft, the version that its changes are relative to. For a published copy, its draft.
    base = models.ForeignKey("self", models.SET_NULL, null=True, related_name="derived")

    name = models.CharField(max_length=255)
    description = models.TextField(blank=True)
    body = models.TextField(blank=True)
    keywords = JSONTextField(default=list)
    examples = JSONTextField(default=list)
    counter_examples = JSONTextField(default=list)
    enabled = models.BooleanField(default=True)
    always_on = models.BooleanField(default=False)
    by_name_only = models.BooleanField(default=False)
    only_models = JSONTextField(default=list)  # names, with * as a wildcard
    only_keys = JSONTextField(default=list)  # ids, not links: deleting a key must not lift a limit
    public = models.BooleanField(default=False)  # in the catalogue, for anyone without a key
    frontmatter = JSONTextField(default=dict)  # the keys that Sotto has no field for
    files = JSONTextField(default=dict)  # a SkillFile's digest, by path

    class Meta:
        default_permissions = ()
        ordering = ["-number"]
        constraints = [models.UniqueConstraint(fields=["name", "number"], name="skill_version")]

    def __str__(self) -> str:
        return f"{self.name}@{self.number}"

    @property
    def saved_by(self) -> str:
        return self.author or self.get_source_display()

    @property
    def content(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.CONTENT}

    @property
    def scripts(self) -> list[str]:
        named = (path for path in sorted(self.files) if "." in path)
        return [path for path in named if path.rpartition(".")[2].lower() in INTERPRETERS]

    @property
    def files_digest(self) -> str:
        return sha256(json.dumps(self.files, sort_keys=True).encode()).hexdigest()

    @property
    def scripts_enabled(self) -> bool:
        return not self.skill.deleted_at and self.files_digest in self.skill.approved_files

    def awaits_another(self, publisher: str) -> bool:
        """Return whether this is the publisher's own draft, and its team wants a second person."""
        return self.draft and self.author == publisher and self.skill.needs_second_person

    def changes_from(self, other: "SkillVersion") -> list[str]:
        return [name for name in self.CONTENT if getattr(self, name) != getattr(other, name)]


class SkillFile(models.Model):
    """An attached file's bytes, stored once however many versions and skills have them."""

    digest = models.CharField(max_length=64, primary_key=True)
    size = models.PositiveIntegerField()
    data = models.BinaryField()
    problem = models.TextField(null=True)  # noqa: DJ001  Why it is unreadable; None until examined.
    document_text = models.TextField(blank=True)  # what was extracted from a PDF or a Word file

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.digest


class SkillVector(models.Model):
    """What an embedding model made of a description or an example."""

    digest = models.CharField(max_length=64, primary_key=True)  # of the model's name and the text
    model = models.TextField()
    text = models.TextField()
    vector = models.BinaryField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.digest
