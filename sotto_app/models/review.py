"""What people think of runs, and what lets them find and count runs quickly."""

from hashlib import sha256

from django.conf import settings
from django.db import models
from django.db.models import Q

from sotto_app.models.fields import JSONTextField
from sotto_app.models.runs import Run
from sotto_app.runtime import codec


class Rating(models.Model):
    """A reviewer's verdict on a run, or the feedback that an application passes on."""

    class Score(models.IntegerChoices):
        BAD = 1
        POOR = 2
        FAIR = 3
        GOOD = 4
        GREAT = 5

    class Source(models.TextChoices):
        REVIEWER = "reviewer"
        APPLICATION = "application"

    run = models.ForeignKey(Run, models.CASCADE, related_name="ratings")
    source = models.CharField(max_length=12, choices=Source, default=Source.REVIEWER)
    reviewer = models.ForeignKey(
        settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+"
    )
    author = models.CharField(max_length=256, blank=True)  # a reviewer's name, or an end user
    score = models.PositiveSmallIntegerField(choices=Score, null=True)
    note = models.TextField(blank=True)
    updated_at = models.DateTimeField(auto_now=True)

    class Meta:
        ordering = ["id"]
        default_permissions = ("add",)
        indexes = [models.Index(fields=["score", "run"], name="run_by_score")]
        constraints = [
            models.UniqueConstraint(fields=["run", "reviewer"], name="one_rating_each"),
            models.UniqueConstraint(
                fields=["run", "author"], condition=Q(source="application"), name="one_feedback"
            ),
        ]

    def __str__(self) -> str:
        return f"{self.score} from {self.author}"


class RunLabel(models.Model):
    """One pair of a run's metadata, as a digest, so that an index can find the run by it."""

    pk = models.CompositePrimaryKey("run", "digest")
    run = models.ForeignKey(Run, models.CASCADE, db_index=False, related_name="labels")
    digest = models.CharField(max_length=24)

    class Meta:
        default_permissions = ()
        indexes = [models.Index(fields=["digest", "run"], name="run_by_label")]

    def __str__(self) -> str:
        return self.digest

    @staticmethod
    def digest_of(name: str, value: object) -> str:
        return sha256(codec.dumps([name, str(value)])).hexdigest()[:24]


class UnindexedRun(models.Model):
    """A run that is not yet in the search index or the tallies. It joins them once it has ended."""

    run = models.OneToOneField(Run, models.CASCADE, primary_key=True, related_name="+")

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.pk)


class SearchEntry(models.Model):
    """A run's number in the full-text index, which the second migration makes."""

    run = models.OneToOneField(Run, models.CASCADE, related_name="search_entry")
    messages = models.IntegerField()  # how many of its last messages were new in this run

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.pk)


class Tally(models.Model):
    """Sums over the runs of one model or one skill, in one hour or one day. They outlive runs."""

    span = models.CharField(max_length=4)  # hour or day
    start = models.DateTimeField()
    subject = models.CharField(max_length=5)  # model or skill
    name = models.CharField(max_length=255)
    runs = models.BigIntegerField(default=0)
    failures = models.BigIntegerField(default=0)
    tokens = models.BigIntegerField(default=0)
    cost = models.FloatField(null=True)
    durations = JSONTextField(default=dict)  # a histogram: runs, by the number of their bucket

    class Meta:
        verbose_name = "traffic chart"
        default_permissions = ("view",)
        constraints = [
            models.UniqueConstraint(fields=["span", "start", "subject", "name"], name="one_tally")
        ]

    def __str__(self) -> str:
        return f"{self.name} at {self.start}"
