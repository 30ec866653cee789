"""Skills, and every version that they have had."""

from typing import Any

from django.db import models

from sotto_app.models.fields import JSONTextField


class Skill(models.Model):
    """What models and tools point at. All that an author edits is in its versions."""

    cache_topic = "skills"

    name = models.CharField(max_length=255, unique=True)
    # The newest published version, or the newest draft of a skill that was never published.
    current = models.ForeignKey(
        "SkillVersion", models.PROTECT, null=True, editable=False, related_name="+"
    )
    latest = models.ForeignKey(
        "SkillVersion", models.PROTECT, null=True, editable=False, related_name="+"
    )

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name

    @property
    def in_force(self) -> "SkillVersion":
        assert self.current, "A skill is saved together with its first version."
        return self.current

    @property
    def newest(self) -> "SkillVersion":
        """A draft, if one was saved after the version in force."""
        return self.latest or self.in_force


class SkillVersion(models.Model):
    """One save, never changed.

    Versions outlive their skill. So a deletion can be undone, `SKILLS_DIR` can tell a deleted
    skill from a new one, and `name@number` means one text for ever.
    """

    class Source(models.TextChoices):
        ADMIN = "admin", "the admin"
        API = "api", "the API"
        IMPORT = "import", "an import"
        FOLDER = "folder", "SKILLS_DIR"

    CONTENT = (
        *("name", "description", "body", "keywords", "examples", "counter_examples"),
        *("enabled", "always_on", "by_name_only", "only_models", "only_keys"),
        *("frontmatter", "files"),
    )

    skill = models.ForeignKey(Skill, models.SET_NULL, null=True, related_name="versions")
    number = models.PositiveIntegerField()
    draft = models.BooleanField(default=False)
    author = models.CharField(max_length=200, blank=True)
    source = models.CharField(max_length=8, choices=Source)
    note = models.CharField(max_length=200, blank=True)
    created_at = models.DateTimeField(auto_now_add=True)
    lost_links = JSONTextField(default=dict)  # the ids of a deleted skill's models and tools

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

    def changes_from(self, other: "SkillVersion") -> list[str]:
        return [name for name in self.CONTENT if getattr(self, name) != getattr(other, name)]


class SkillFile(models.Model):
    """An attached file's bytes, stored once however many versions and skills have them."""

    digest = models.CharField(max_length=64, primary_key=True)
    size = models.PositiveIntegerField()
    data = models.BinaryField()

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
