"""Improvements: searches for a better text of a skill, with their cases and their runs.

These name runs by id and hold no reference to them, as evaluations do.
"""

from django.conf import settings
from django.db import models

from sotto_app.models.evaluations import CappedJob, Case
from sotto_app.models.fields import JSONTextField
from sotto_app.models.skills import Skill, SkillVersion
from sotto_app.models.teams import make_team_field


class Improvement(CappedJob):
    class Status(models.TextChoices):
        QUEUED = "queued"
        RUNNING = "running"
        COMPLETED = "completed"
        CAPPED = "capped", "Stopped at its cap"
        FAILED = "failed"
        CANCELLED = "cancelled"

    UNFINISHED = (Status.QUEUED, Status.RUNNING)
    DEFAULT_ROUNDS, MAX_ROUNDS = 3, 10
    DEFAULT_SPENDING_CAP = 2.0

    skill = models.ForeignKey(Skill, models.CASCADE, related_name="improvements")
    base = models.ForeignKey(SkillVersion, models.CASCADE, related_name="+")
    team = make_team_field()  # It reads only this team's runs and cases, and only they read it.
    started_by = models.ForeignKey(
        settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+"
    )
    author = models.CharField(max_length=200)  # of its draft
    created_at = models.DateTimeField(auto_now_add=True)
    status = models.CharField(max_length=10, choices=Status, default=Status.QUEUED, db_index=True)

    # Names of models.
    model = models.CharField(max_length=200)
    proposer = models.CharField(max_length=200)
    judge = models.CharField(max_length=200)
    rounds = models.PositiveSmallIntegerField()
    reads_runs = models.BooleanField()  # If so, only those who may read runs may read it.
    may_quote = models.BooleanField()  # False if other teams can read the skill
    loopback_only = models.BooleanField(default=False)  # as on a run

    # These two never hold text from a run, so they outlast erasure.
    finding = models.CharField(max_length=200, blank=True)  # while it runs, what it is doing
    evidence = models.TextField(blank=True)
    edits = JSONTextField(default=list)  # each `TestedEdit`
    body = models.TextField(blank=True)  # the best text that it found
    draft = models.ForeignKey(SkillVersion, models.SET_NULL, null=True, related_name="+")
    quotes = JSONTextField(default=list)  # the passages of the draft that are users' words
    is_erased = models.BooleanField(default=False)  # Its cases, edits, body and quotes are gone.

    lease_epoch = models.IntegerField(default=0)
    lease_expires_at = models.DateTimeField(null=True)

    class Meta:
        ordering = ["-id"]
        default_permissions = ()

    def __str__(self) -> str:
        return f"Improvement {self.pk} of {self.skill}"


class ImprovementCase(models.Model):
    """A copy of a request that the skill answered, with the check that an answer must pass."""

    class Source(models.TextChoices):
        REVIEWER = "reviewer", "Rated by a reviewer"
        APPLICATION = "application", "Rated by a user"
        JUDGE = "judge", "Scored by a model"
        TEST_CASE = "test_case", "Test case"

    improvement = models.ForeignKey(Improvement, models.CASCADE, related_name="cases")
    source = models.CharField(max_length=12, choices=Source)
    source_run_id = models.UUIDField(null=True, db_index=True)
    was_bad = models.BooleanField()
    is_held_out = models.BooleanField(default=False)
    is_masked = models.BooleanField(default=False)

    # As on a `Case`.
    messages = JSONTextField(default=list)
    check_kind = models.CharField(max_length=16, choices=Case.Check)
    expected = models.TextField()
    context = JSONTextField(default=dict)
    feedback = models.TextField(blank=True)  # the part of `expected` that users wrote

    # Of a held-out case: its `Result` under the skill as it was, and under the best text.
    before = JSONTextField(null=True)
    after = JSONTextField(null=True)

    class Meta:
        ordering = ["id"]
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.as_case())

    def as_case(self) -> Case:
        copied = ("messages", "check_kind", "expected", "context", "source_run_id")
        return Case(**{name: getattr(self, name) for name in copied})


class ImprovementRun(models.Model):
    """The run that answers one question of an improvement, so that it is asked only once."""

    pk = models.CompositePrimaryKey("improvement", "digest")
    improvement = models.ForeignKey(
        Improvement, models.CASCADE, db_index=False, related_name="runs"
    )
    digest = models.CharField(max_length=32)  # of the question
    run_id = models.UUIDField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.run_id)
