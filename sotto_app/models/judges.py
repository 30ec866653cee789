"""Judges, which are models that score live runs, and their scores. People's are `Rating`s."""

from typing import Any

from django.core.exceptions import ValidationError
from django.db import models
from django.db.models import Q
from django.utils import timezone

from sotto_app.models.fields import validate_dollars, validate_line, validate_patterns
from sotto_app.models.review import Rating
from sotto_app.models.runs import Run
from sotto_app.models.teams import make_team_field

MAX_RUBRIC_LENGTH = 10_000
MAX_METADATA_PAIRS = 16


def validate_percent(percent: float) -> None:
    if not 0 < percent <= 100:
        raise ValidationError("Enter more than 0, and at most 100.")


def validate_metadata(pairs: object) -> None:
    if not isinstance(pairs, dict) or len(pairs) > MAX_METADATA_PAIRS:
        raise ValidationError(f'Give up to {MAX_METADATA_PAIRS} pairs, such as {{"plan": "pro"}}.')
    if not all(type(each) is str and each.isprintable() for each in (*pairs, *pairs.values())):
        raise ValidationError("Each name and each value must be one line of text.")


def _make_names_field() -> "models.JSONField[Any, Any]":
    help_text = "Names, with * as a wildcard. Empty means any."
    return models.JSONField(
        default=list, blank=True, validators=[validate_patterns], help_text=help_text
    )


class Judge(models.Model):
    cache_topic = "judges"

    name = models.CharField(max_length=100, unique=True, validators=[validate_line])
    team = make_team_field("It sees only this team's runs, or else those of no team.")
    enabled = models.BooleanField(default=True, help_text="It scores runs that start from now on.")
    rubric = models.TextField(
        max_length=MAX_RUBRIC_LENGTH,
        help_text="What a good answer does. Scores go from 1 (bad) to 5.",
    )
    model = models.CharField(
        "judging model",
        max_length=200,
        validators=[validate_line],
        help_text="It is sent the runs' text. It needs a price, which may be 0.",
    )
    sample_percent = models.FloatField(
        "percent of runs",
        default=10,
        validators=[validate_percent],
        help_text="The share of the matching runs that it scores.",
    )
    monthly_budget = models.FloatField(
        default=5,
        validators=[validate_dollars],
        help_text="US dollars in a calendar month (UTC). It then skips runs.",
    )

    # Names, and not links, so that a filter outlasts the replacement of a key and fits in a file.
    only_models = _make_names_field()
    only_keys = _make_names_field()
    only_skills = _make_names_field()
    only_metadata = models.JSONField(
        default=dict,
        blank=True,
        validators=[validate_metadata],
        help_text='Pairs that a run must have, such as {"plan": "pro"}.',
    )

    # A new rubric or model starts a new version, since its scores do not compare with the old.
    version = models.PositiveIntegerField(default=1, editable=False)
    enabled_at = models.DateTimeField(default=timezone.now, editable=False)

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name

    def save(self, **options: Any) -> None:
        if before := Judge.objects.filter(pk=self.pk).first():
            self.version, self.enabled_at = before.version, before.enabled_at
            if (self.rubric.split(), self.model) != (before.rubric.split(), before.model):
                self.version += 1
            if self.enabled and not before.enabled:
                self.enabled_at = timezone.now()
        super().save(**options)


class JudgeScore(models.Model):
    """A judge's verdict on one run. It has a `score` only if its status is `scored`."""

    class Status(models.TextChoices):
        QUEUED = "queued"
        RUNNING = "running"
        SCORED = "scored"
        UNREADABLE = "unreadable"  # the reply had no score
        FAILED = "failed"  # there was no reply
        SKIPPED = "skipped"  # the model was not asked

    UNFINISHED = (Status.QUEUED, Status.RUNNING)

    judge = models.ForeignKey(Judge, models.CASCADE, db_index=False, related_name="scores")
    judge_version = models.PositiveIntegerField()
    run = models.ForeignKey(Run, models.CASCADE, db_index=False, related_name="judge_scores")
    status = models.CharField(max_length=10, choices=Status, default=Status.QUEUED)
    score = models.PositiveSmallIntegerField(choices=Rating.Score, null=True)
    reason = models.TextField(blank=True)  # for the score, or for having none
    judge_run_id = models.UUIDField(null=True)  # the judge's own run, which may have been pruned
    cost = models.FloatField(default=0)  # an estimate while the call is under way
    started_at = models.DateTimeField(null=True)  # of that call
    attempts = models.SmallIntegerField(default=0)

    lease_epoch = models.IntegerField(default=0)
    lease_expires_at = models.DateTimeField(null=True)

    class Meta:
        ordering = ["id"]
        default_permissions = ()
        constraints = [models.UniqueConstraint(fields=["run", "judge"], name="one_score_each")]
        indexes = [
            models.Index(fields=["judge", "status", "id"], name="score_by_judge"),
            models.Index(fields=["run", "judge"], name="low_by_run", condition=Q(score__lte=2)),
        ]

    def __str__(self) -> str:
        return f"{self.score or self.status} from {self.judge}"


class JudgeTally(models.Model):
    """How many runs of one skill version a judge gave one score. It outlives the runs."""

    pk = models.CompositePrimaryKey(
        "skill_name", "skill_version", "judge", "judge_version", "score"
    )
    skill_name = models.CharField(max_length=255)  # as in `RunSkill`
    skill_version = models.IntegerField()
    judge = models.ForeignKey(Judge, models.CASCADE, related_name="+")
    judge_version = models.PositiveIntegerField()
    score = models.PositiveSmallIntegerField()
    runs = models.BigIntegerField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.skill_name}@{self.skill_version}"


class JudgeUsage(models.Model):
    """What a judge has spent in one month, with the estimates of its calls under way."""

    pk = models.CompositePrimaryKey("judge", "month")
    judge = models.ForeignKey(Judge, models.CASCADE, db_index=False, related_name="usage")
    month = models.DateField()  # its first day
    cost = models.FloatField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.month:%B %Y}"
