"""Ratings of runs, and the tables that make runs quick to find and count."""

from hashlib import sha256
from uuid import UUID

from django.conf import settings
from django.contrib.auth.models import User
from django.db import models, transaction
from django.db.models import Q

from sotto_app.core import codec
from sotto_app.core.codec import make_storable
from sotto_app.core.messages import Json
from sotto_app.models.fields import JSONTextField
from sotto_app.models.runs import Run

MAX_NOTE_LENGTH = 10_000


class NoteChanged(Exception):
    """The reviewer has saved another note since the page was opened. It is the one argument."""


class RatingManager(models.Manager["Rating"]):
    """Each reviewer, and each end user of an application, has one rating of a run."""

    def rate(
        self, run: Run, reviewer: User, changes: Json, replaced_note: str | None = None
    ) -> None:
        """Change a reviewer's `score`, `note` or both. A rating with neither is deleted.

        Raise NoteChanged if the stored note is not the one that the reviewer means to replace.
        """
        with transaction.atomic():
            author = {"author": reviewer.get_username()}
            rating = self.select_for_update().get_or_create(author, run=run, reviewer=reviewer)[0]
            expected = ("", replaced_note, changes.get("note"))
            if "note" in changes and replaced_note is not None and rating.note not in expected:
                raise NoteChanged(rating.note)
            rating.score = changes.get("score", rating.score)
            rating.note = make_storable(changes.get("note", rating.note))
            if rating.score is None and not rating.note:
                rating.delete()
            else:
                rating.save()

    def record_feedback(
        self, run: Run, score: int | None, note: str, end_user: str | None
    ) -> "Rating":
        author = run.end_user if end_user is None else make_storable(end_user)
        given = {"score": score, "note": make_storable(note)}
        source = Rating.Source.APPLICATION
        return self.update_or_create(run=run, source=source, author=author, defaults=given)[0]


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

    objects = RatingManager()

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
    def compute_digest(name: str, value: object) -> str:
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
    team_id = models.BigIntegerField(default=0)  # 0 for none, since NULL is never a duplicate
    runs = models.BigIntegerField(default=0)
    failures = models.BigIntegerField(default=0)
    tokens = models.BigIntegerField(default=0)
    cost = models.FloatField(null=True)
    durations = JSONTextField(default=dict)  # a histogram: runs, by the number of their bucket

    class Meta:
        verbose_name = "traffic chart"
        default_permissions = ("view",)
        constraints = [
            models.UniqueConstraint(
                fields=["span", "start", "subject", "name", "team_id"], name="one_tally"
            )
        ]

    def __str__(self) -> str:
        return f"{self.name} at {self.start}"


class Session(models.Model):
    """The totals of a named session, or of a conversation that has several runs."""

    id = models.UUIDField(primary_key=True)  # see `compute_id`
    run = models.ForeignKey(Run, models.CASCADE, related_name="+")  # the run that gives its title
    last_active = models.DateTimeField()
    runs = models.IntegerField(default=0)
    duration_ms = models.BigIntegerField(default=0)
    tokens = models.BigIntegerField(default=0)
    prompt_tokens = models.BigIntegerField(default=0)
    cached_tokens = models.BigIntegerField(default=0)
    cache_percent = models.IntegerField(default=0)
    cost = models.FloatField(default=0)
    errors = models.IntegerField(default=0)
    failed_tools = models.IntegerField(default=0)
    repeated_calls = models.IntegerField(default=0)
    cut_off_answers = models.IntegerField(default=0)

    class Meta:
        default_permissions = ()
        indexes = [
            *(
                models.Index(fields=[name, "id"], name=f"session_by_{name}")
                for name in (
                    "last_active",
                    "runs",
                    "duration_ms",
                    "tokens",
                    "cache_percent",
                    "cost",
                    "errors",
                )
            ),
            *(
                models.Index(
                    fields=["last_active", "id"],
                    name=f"session_with_{name}",
                    condition=Q(**{f"{name}__gt": 0}),
                )
                for name in ("errors", "failed_tools", "repeated_calls", "cut_off_answers")
            ),
        ]

    def __str__(self) -> str:
        return str(self.id)

    @staticmethod
    def compute_id(key_id: int | None, name: str) -> UUID:
        """Return an id that depends on the key, so that two keys never share a session."""
        return UUID(bytes=sha256(codec.dumps([key_id, name])).digest()[:16])


class SessionRun(models.Model):
    """What an ended run adds to its session's totals, beside its own figures."""

    run = models.OneToOneField(Run, models.CASCADE, primary_key=True, related_name="in_session")
    is_counted = models.BooleanField(default=True)  # False for a run from before sessions
    has_tools = models.BooleanField(default=False)
    failed_tools = models.IntegerField(default=0)
    repeated_calls = models.IntegerField(default=0)
    cut_off_answers = models.IntegerField(default=0)

    class Meta:
        default_permissions = ()
        indexes = [models.Index(fields=["run"], name="run_to_count", condition=Q(is_counted=False))]

    def __str__(self) -> str:
        return str(self.pk)
